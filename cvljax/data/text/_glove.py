"""Word vectors in GloVe's text format: a word and its numbers on each line."""

import codecs
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File, find_files, only
from cvljax.data.text._tokenizer import UNICODE, Tokenizer

Vectors = dict[str, NDArray[np.float32]]


def read_vectors(
    path: Path | str, words: Sequence[str], tokenizer: Tokenizer = UNICODE
) -> NDArray[np.float32]:
    """One row per word, which is in lower case; NaN for a word that the file lacks."""
    return stack_vectors(find_vectors(path, set(words), tokenizer), words)


def stack_vectors(found: Vectors, words: Sequence[str]) -> NDArray[np.float32]:
    missing = np.full_like(next(iter(found.values())), np.nan)
    return np.stack([found.get(word, missing) for word in words])


def find_vectors(
    path: Path | str, wanted: set[str], tokenizer: Tokenizer, first: int = 0
) -> Vectors:
    """The vectors of the `wanted` words, and of the file's `first`, which are the commonest."""
    found: Vectors = {}
    with find_files(Path(path).expanduser()) as files:
        texts = [f for f in files if f.name.endswith((".txt", ".vec")) and "readme" not in f.name]
        if not texts and len(files) != 1:
            raise InputError(f"{path} has no word vectors, such as glove.6B.300d.txt.")
        file = only(texts or files, "the word vectors")
        for number, written, cells in _rows(file):
            word = tokenizer.fold(written)
            if (word in wanted or len(found) < first) and (word not in found or written == word):
                found[word] = _numbers(f"{file}, line {number}", cells)
    if wanted.isdisjoint(found):
        raise InputError(f"{file} has a vector for none of the {len(wanted):,} words.")
    return found


def _rows(file: File) -> Iterator[tuple[int, str, list[bytes]]]:
    """Each line's number, word and numbers. Few lines are wanted, so the numbers stay bytes."""
    if file.name.endswith(".bin"):
        raise InputError(f"{file} is binary. Give the vectors as text, such as a .vec file.")
    width = 0
    for number, line in enumerate(file.lines(), 1):
        line = line.removeprefix(codecs.BOM_UTF8)
        # Splitting bytes keeps a no-break space inside its word.
        if not (cells := line.split()):
            continue
        # word2vec and fastText put the table's size on the first line.
        if not width and len(cells) == 2 and b"".join(cells).isdigit():
            width = int(cells[1])
            continue
        # No text has a word that is a space.
        if line[:1].isspace() and len(cells) == (width or len(cells)) and _is_number(cells[0]):
            width = len(cells)
            continue
        try:
            line.decode()
        except UnicodeDecodeError:
            raise InputError(f"{file}, line {number}: not UTF-8 text. Save it as UTF-8.") from None
        width = width or _count_numbers(cells)
        # A few of the 840B file's words hold spaces, but none ends in a number.
        if not 0 < width < len(cells) or (len(cells) > width + 1 and _is_number(cells[-width - 1])):
            raise InputError(
                f"{file}, line {number}: expected a word and {width or 'its'} numbers, with spaces "
                f"between them, but found {_count_numbers(cells)}."
            )
        yield number, b" ".join(cells[:-width]).decode(), cells[-width:]


def _is_number(cell: bytes) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _count_numbers(cells: list[bytes]) -> int:
    """How many follow the word."""
    return len(list(itertools.dropwhile(lambda cell: not _is_number(cell), cells[1:])))


def _numbers(place: str, cells: list[bytes]) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            values = np.array([float(cell) for cell in cells], np.float32)
    except ValueError:
        raise InputError(f"{place}: the word is not followed by numbers alone.") from None
    if not np.isfinite(values).all():
        raise InputError(f"{place}: the vector holds NaN or infinity.")
    return values
