"""Sentences, their words and their trees."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._limits import FIELD_CHARACTERS, require_within
from cvljax.data.text._tokenizer import TOKENIZERS

MAX_WORDS = 256
"""The longest sentence that gets arc scores, whose memory grows with the square of the length."""


class Sentence(NamedTuple):
    words: tuple[str, ...]
    place: str
    """Where it is from, for messages."""
    heads: tuple[int, ...] | None = None
    """From 0. A word whose head is itself hangs from the root."""
    relations: tuple[str, ...] | None = None

    def part(self, start: int, stop: int) -> "Sentence":
        """Some of the words. Those whose head is not among them hang from the root."""
        heads = self.heads and tuple(
            head - start if start <= head < stop else word
            for word, head in enumerate(self.heads[start:stop])
        )
        return Sentence(self.words[start:stop], self.place, heads)


class Example(NamedTuple):
    sentences: tuple[Sentence, ...]
    label: str = ""
    phrases: tuple[tuple[int, int, str], ...] = ()
    """The start, the stop and the label of parts of the first sentence, the whole among them.

    Each comes after its own parts. One whose label is empty only gives the tree's shape.
    """

    @property
    def length(self) -> int:
        return max(len(sentence.words) for sentence in self.sentences)

    @property
    def place(self) -> str:
        return self.sentences[0].place

    @property
    def text(self) -> str:
        return "\t".join(" ".join(map(spelling, each.words)) for each in self.sentences)


def tokenize(text: str, place: str) -> Sentence:
    """Words and punctuation, split much as the Penn Treebank and GloVe split them."""
    require_within(len(text), FIELD_CHARACTERS, "characters", f"{place}: the text")
    if not (words := tuple(TOKENIZERS["legacy"].split(text))):
        raise InputError(f"{place}: the sentence is empty.")
    return Sentence(words, place)


spelling = TOKENIZERS["legacy"].spelling


def require_short(examples: Sequence[Example], limit: int) -> None:
    if long := [example for example in examples if example.length > limit]:
        raise InputError(
            f"{long[0].place}: a sentence has {long[0].length:,} words, and the limit is "
            f"{limit:,}. Split or remove each such sentence; there are {len(long):,}."
        )


def depths(heads: Sequence[int]) -> list[int | None]:
    """The arcs from each word up to a child of the root; `None` in or below a cycle."""
    children: list[list[int]] = [[] for _ in heads]
    found: list[int | None] = [0 if head == word else None for word, head in enumerate(heads)]
    for word, head in enumerate(heads):
        if head != word:
            children[head].append(word)
    queue = [(word, 0) for word, depth in enumerate(found) if depth == 0]
    for word, depth in queue:
        found[word] = depth
        queue += [(child, depth + 1) for child in children[word]]
    return found


def read_heads(numbers: Sequence[str], place: str) -> tuple[int, ...]:
    """A tree from heads that count from 1, where 0 is the root."""
    heads = []
    for word, number in enumerate(numbers):
        if not re.fullmatch(r"[0-9]{1,9}", number) or int(number) > len(numbers):
            raise InputError(
                f"{place}: the head of word {word + 1} is {number!r}, not a number from 0 to "
                f"{len(numbers)}."
            )
        if int(number) == word + 1:
            raise InputError(f"{place}: the parse has a cycle: word {number} is its own head.")
        heads.append(int(number) - 1 if int(number) else word)
    if None in (found := depths(heads)):
        word = found.index(None)
        for _ in heads:
            word = heads[word]
        raise InputError(f"{place}: the parse has a cycle, through word {word + 1}.")
    return tuple(heads)


def head_numbers(heads: Sequence[int]) -> list[int]:
    """The inverse of `read_heads`."""
    return [0 if head == word else head + 1 for word, head in enumerate(heads)]
