"""CoNLL-U: one word per line in ten columns, and a blank line after each sentence."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._files import File, split_lines
from cvljax.data.text._sentence import Sentence, head_numbers, read_heads
from cvljax.data.text._tokenizer import UNICODE, Tokenizer, without_breaks

_FORM, _HEAD, _RELATION, _COLUMNS = 1, 6, 7, 10
_TEXT = re.compile(r"#\s*text\s*= ?(.*)")


class Block(NamedTuple):
    """One sentence's lines. Comments, multiword tokens and empty nodes are kept, as text."""

    sentence: Sentence
    """Without its tree."""
    lines: list[str | list[str]]
    """A word's line is split into its columns."""

    def _column(self, index: int) -> tuple[str, ...]:
        return tuple(line[index] for line in self.lines if isinstance(line, list))

    @property
    def has_heads(self) -> bool:
        return "_" not in self._column(_HEAD)

    @property
    def parsed(self) -> Sentence:
        heads = read_heads(self._column(_HEAD), self.sentence.place)
        return self.sentence._replace(heads=heads, relations=self._column(_RELATION))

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


def new_block(sentence: Sentence, number: int) -> Block:
    """A raw sentence's block, from which its text can be put together again."""
    # The format asks for composed accents, and a comment has one line.
    compose = functools.partial(unicodedata.normalize, "NFC")
    text, end = without_breaks(sentence.written).strip(), 0
    one_line = " ".join(text.replace("\t", " ").splitlines())
    lines: list[str | list[str]] = [f"# sent_id = {number}", f"# text = {compose(one_line)}"]
    for index, word in enumerate(sentence.words, 1):
        end = text.index(word, end) + len(word)
        misc = "SpaceAfter=No" if text[end : end + 1].strip() else "_"
        lines.append([str(index), compose(word), *"_______", misc])
    return Block(sentence, lines)


def is_conllu(file: File) -> bool:
    return file.name.endswith((".conllu", ".conll"))


def is_unreleased(path: Sequence[str]) -> bool:
    """A clone of a Universal Dependencies treebank keeps its working copies in this folder."""
    return "not-to-release" in path


def _block(place: str, lines: list[str | list[str]], tokenizer: Tokenizer) -> Block:
    words = tuple(line[_FORM] for line in lines if isinstance(line, list))
    comments = (_TEXT.match(line) for line in lines if isinstance(line, str))
    text = next((found[1] for found in comments if found), "")
    return Block(Sentence(words, place, source=text, tokenizer=tokenizer), lines)


def read_blocks(file: File, tokenizer: Tokenizer = UNICODE) -> Iterator[Block]:
    lines: list[str | list[str]] = []
    words, place = 0, ""
    for number, line in enumerate([*split_lines(file.text()), ""], 1):
        # The format has no empty field, and no space around one.
        cells = [cell.strip() for cell in line.split("\t")]
        fields = [cell or "_" for cell in cells[:_COLUMNS]]
        if not line.strip():
            # Comments with no sentence under them join the next one.
            if words:
                yield _block(place, lines, tokenizer)
                lines, words = [], 0
        elif line.startswith("#"):
            lines.append(line)
        elif len(cells) < _COLUMNS or any(cells[_COLUMNS:]):
            raise InputError(
                f"{file}, line {number}: {len(cells)} columns, but CoNLL-U has {_COLUMNS}, with "
                "tabs between them."
            )
        elif re.fullmatch(r"\d+[-.]\d+", cells[0]):
            lines.append("\t".join(fields))
        elif cells[0] != str(words + 1):
            raise InputError(f"{file}, line {number}: the ID is {cells[0]!r}, not {words + 1}.")
        elif not cells[_FORM]:
            raise InputError(f"{file}, line {number}: the word is empty.")
        else:
            place = place if words else f"{file}, the sentence at line {number}"
            lines.append(fields)
            words += 1
