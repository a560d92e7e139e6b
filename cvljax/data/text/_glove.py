"""Word vectors in GloVe's text format: a word and its numbers on each line."""

import codecs
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File, find_files, only

Vectors = dict[str, NDArray[np.float32]]


def read_vectors(path: Path, words: Sequence[str]) -> NDArray[np.float32]:
    """One row per word, which is in lower case; NaN for a word that the file lacks."""
    return stack_vectors(find_vectors(path, set(words)), words)


def stack_vectors(found: Vectors, words: Sequence[str]) -> NDArray[np.float32]:
    missing = np.full_like(next(iter(found.values())), np.nan)
    return np.stack([found.get(word, missing) for word in words])


def find_vectors(path: Path, wanted: set[str], first: int = 0) -> Vectors:
    """The vectors of the `wanted` words, and of the file's `first`, which are the commonest."""
    with find_files(path) as files:
        texts = [f for f in files if f.name.endswith((".txt", ".vec")) and "readme" not in f.name]
        if not texts and len(files) != 1:
            raise InputError(f"{path} has no word vectors, such as glove.6B.300d.txt.")
        file = only(texts or files, "the word vectors")
        found = _read(file, wanted, first)
    if wanted.isdisjoint(found):
        raise InputError(f"{file} has a vector for none of the {len(wanted):,} words.")
    return found


def _read(file: File, wanted: set[str], first: int) -> Vectors:
    found: Vectors = {}
    width = 0
    for number, line in enumerate(file.lines(), 1):
        # Splitting bytes keeps a no-break space inside its word.
        cells = line.removeprefix(codecs.BOM_UTF8).split()
        # word2vec and fastText put the table's size on the first line.
        if not cells or (not width and len(cells) == 2 and b"".join(cells).isdigit()):
            continue
        width = width or len(cells) - 1
        if len(cells) <= max(width, 1):
            raise InputError(
                f"{file}, line {number}: expected a word and {width or 'its'} numbers, "
                f"but found {len(cells) - 1}."
            )
        # A few of the 840B file's words hold spaces.
        spelling = b" ".join(cells[:-width]).decode(errors="replace")
        word = spelling.lower()
        if (word in wanted or len(found) < first) and (word not in found or spelling == word):
            found[word] = _numbers(f"{file}, line {number}", cells[-width:])
        elif len(cells) > width + 1 and _are_numbers(cells[1:-width]):
            raise InputError(f"{file}, line {number}: {len(cells) - 1} numbers, not {width}.")
    return found


def _are_numbers(cells: list[bytes]) -> bool:
    return all(b"." in cell and cell.lstrip(b"-").replace(b".", b"", 1).isdigit() for cell in cells)


def _numbers(place: str, cells: list[bytes]) -> NDArray[np.float32]:
    try:
        values = np.array([float(cell) for cell in cells], np.float32)
    except ValueError:
        raise InputError(f"{place}: the word is not followed by numbers alone.") from None
    if not np.isfinite(values).all():
        raise InputError(f"{place}: the vector holds NaN or infinity.")
    return values
