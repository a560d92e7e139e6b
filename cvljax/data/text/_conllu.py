"""CoNLL-U: one word per line in ten columns, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._files import File, split_lines
from cvljax.data.text._sentence import Sentence, head_numbers, read_heads

_FORM, _HEAD, _RELATION, _COLUMNS = 1, 6, 7, 10


class Block(NamedTuple):
    """One sentence's lines. Comments, multiword tokens and empty nodes are kept, as text."""

    place: str
    lines: list[str | list[str]]
    """A word's line is split into its columns."""

    def _column(self, index: int) -> tuple[str, ...]:
        return tuple(line[index].strip() for line in self.lines if isinstance(line, list))

    @property
    def sentence(self) -> Sentence:
        return Sentence(self._column(_FORM), self.place)

    @property
    def has_heads(self) -> bool:
        return "_" not in self._column(_HEAD)

    @property
    def parsed(self) -> Sentence:
        heads = read_heads(self._column(_HEAD), self.place)
        relations = tuple(relation.lower() for relation in self._column(_RELATION))
        return self.sentence._replace(heads=heads, relations=relations)

    def with_parse(self, heads: Sequence[int], relations: Sequence[str]) -> str:
        """The block's text, with new HEAD and DEPREL columns."""
        arcs = zip(map(str, head_numbers(heads)), relations, strict=True)
        lines = [
            line
            if isinstance(line, str)
            else "\t".join([*line[:_HEAD], *next(arcs), *line[_RELATION + 1 :]])
            for line in self.lines
        ]
        return "\n".join(lines) + "\n\n"


def new_block(text: str, sentence: Sentence) -> Block:
    """A raw sentence's block. It notes which words have no space after them."""
    text, end = re.sub(r"[ \t\r\n]+", " ", text.strip()), 0
    lines: list[str | list[str]] = [f"# text = {text}"]
    for number, word in enumerate(sentence.words, 1):
        end = text.index(word, end) + len(word)
        joined = text[end : end + 1].strip()
        lines.append([str(number), word, *"_______", "SpaceAfter=No" if joined else "_"])
    return Block(sentence.place, lines)


def is_conllu(file: File) -> bool:
    return file.name.endswith((".conllu", ".conll"))


def read_blocks(file: File) -> Iterator[Block]:
    lines: list[str | list[str]] = []
    words, place = 0, ""
    for number, line in enumerate([*split_lines(file.text()), ""], 1):
        cells = line.split("\t")
        if not line.strip():
            # Comments with no sentence under them join the next one.
            if words:
                yield Block(place, lines)
                lines, words = [], 0
        elif line.startswith("#"):
            lines.append(line)
        elif len(cells) < _COLUMNS or any(map(str.strip, cells[_COLUMNS:])):
            raise InputError(
                f"{file}, line {number}: {len(cells)} columns, but CoNLL-U has {_COLUMNS}, with "
                "tabs between them."
            )
        elif re.fullmatch(r"\d+[-.]\d+", cells[0].strip()):
            lines.append(line)
        elif cells[0].strip() != str(words + 1):
            raise InputError(f"{file}, line {number}: the ID is {cells[0]!r}, not {words + 1}.")
        elif not cells[_FORM].strip():
            raise InputError(f"{file}, line {number}: the word is empty.")
        else:
            place = place if words else f"{file}, the sentence at line {number}"
            lines.append(cells[:_COLUMNS])
            words += 1
