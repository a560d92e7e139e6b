"""Giving sentences the trees that files hold for them."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from cvljax._io.errors import InputError
from cvljax.data._files import File, find_files
from cvljax.data._reading import open_data
from cvljax.data.text._conllu import is_conllu, is_unreleased, read_blocks
from cvljax.data.text._sentence import Sentence, depths, read_heads
from cvljax.data.text._tokenizer import UNICODE

PARSE_FILES = (".conllu", ".conll", ".toks", ".parents")


def _letters(word: str) -> str:
    return "".join(UNICODE.spelling(word).split())


def _key(sentence: Sentence) -> str:
    """The same however the words are split."""
    return "".join(map(_letters, sentence.words))


def _read_parents(parents: File, files: Sequence[File]) -> Iterator[Sentence]:
    """SICK's parses: NAME.toks has a sentence per line, and NAME.parents its heads."""

    def stem(file: File) -> tuple[PurePath, str]:
        return PurePath(file.path, file.member or "").parent, file.name.rpartition(".")[0]

    tokens = [f for f in files if f.name.endswith(".toks") and stem(f) == stem(parents)]
    if not tokens:
        raise InputError(f"{parents} needs {stem(parents)[1]}.toks beside it.")
    sentences, parses = list(tokens[0].placed_lines()), list(parents.placed_lines())
    if len(sentences) != len(parses):
        raise InputError(
            f"{parents} has {len(parses):,} lines, but {tokens[0]} {len(sentences):,}."
        )
    for (_, text), (place, numbers) in zip(sentences, parses, strict=True):
        words, heads = text.split(), numbers.split()
        if len(words) != len(heads):
            raise InputError(f"{place}: {len(heads)} heads for {len(words)} words.")
        yield Sentence(tuple(words), place, read_heads(heads, place))


def _holds_parses(file: File) -> bool:
    return is_conllu(file) or file.name.endswith(".parents")


def has_parses(root: Path) -> bool:
    with find_files(root) as files:
        return any(map(_holds_parses, files))


def read_trees(root: Path, sentences: Sequence[Sentence]) -> list[tuple[int, ...]]:
    """Each sentence's heads, from the files under `root`."""
    parses: list[Sentence] = []
    with open_data(root) as reading:
        files = list(filter(_holds_parses, reading.files))
        for file in [f for f in files if not is_unreleased(reading.path_of(f))] or files:
            if is_conllu(file):
                parses += [block.parsed for block in read_blocks(file)]
            else:
                parses += _read_parents(file, reading.files)
    return match_parses(sentences, parses, root)


def match_parses(
    sentences: Sequence[Sentence], parses: Sequence[Sentence], source: object
) -> list[tuple[int, ...]]:
    """Each sentence's heads. The parses may be in any order, and may split words differently."""
    by_key = {_key(parse): parse for parse in reversed(parses)}
    if missing := [sentence for sentence in sentences if _key(sentence) not in by_key]:
        raise InputError(
            f"{source} has no parse of {len(missing):,} of the {len(sentences):,} sentences. The "
            f"first is {missing[0].place}: {' '.join(missing[0].words)}"
        )
    return [_carry_over(by_key[_key(sentence)], sentence) for sentence in sentences]


def _carry_over(parse: Sentence, sentence: Sentence) -> tuple[int, ...]:
    """A word takes the head of the highest parsed word that it overlaps, so no cycle can form."""
    assert parse.heads is not None
    theirs, ours = (
        [i for i, w in enumerate(s.words) for _ in _letters(w)] for s in (parse, sentence)
    )
    depth = [each or 0 for each in depths(parse.heads)]
    highest: dict[int, int] = {}
    holder: dict[int, int] = {}
    for their, our in zip(theirs, ours, strict=True):
        holder.setdefault(their, our)
        if our not in highest or depth[their] < depth[highest[our]]:
            highest[our] = their
    heads = list(range(len(sentence.words)))
    for our, their in highest.items():
        # The later pieces of a parsed word hang from its first.
        heads[our] = holder[parse.heads[their] if holder[their] == our else their]
    return tuple(heads)
