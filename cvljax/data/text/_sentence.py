"""Sentences, their words and their trees."""

import bisect
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._limits import FIELD_CHARACTERS, require_within
from cvljax.data.text._tokenizer import UNICODE, Tokenizer

MAX_WORDS = 256
"""The longest sentence that gets arc scores, whose memory grows with the square of the length."""


class Sentence(NamedTuple):
    words: tuple[str, ...]
    place: str
    """Where it is from, for messages."""
    heads: tuple[int, ...] | None = None
    """From 0. A word whose head is itself hangs from the root."""
    relations: tuple[str, ...] | None = None
    source: str = ""
    """The text that the words are from, if the file has it."""
    tokenizer: Tokenizer = UNICODE

    @property
    def written(self) -> str:
        return self.source or " ".join(self.words)

    @property
    def spellings(self) -> list[str]:
        """The words as a vocabulary lists them."""
        return list(map(self.tokenizer.spelling, self.words))

    def part(self, start: int, stop: int) -> "Sentence":
        """Some of the words. Those whose head is not among them hang from the root."""
        heads = self.heads and tuple(
            head - start if start <= head < stop else word
            for word, head in enumerate(self.heads[start:stop])
        )
        return Sentence(self.words[start:stop], self.place, heads, tokenizer=self.tokenizer)


class Example(NamedTuple):
    sentences: tuple[Sentence, ...]
    label: str = ""
    phrases: tuple[tuple[int, int, str], ...] = ()
    """The start, the stop and the label of parts of the first sentence, the whole among them.

    Each comes after its own parts. One whose label is empty only gives the tree's shape.
    """
    more: Mapping[str, str] = {}
    """A table's further columns."""

    @property
    def length(self) -> int:
        return max(len(sentence.words) for sentence in self.sentences)

    @property
    def place(self) -> str:
        return self.sentences[0].place

    @property
    def text(self) -> str:
        """The same for examples that a model cannot tell apart."""
        return "\t".join(" ".join(each.spellings) for each in self.sentences)


def tokenize(text: str, place: str, tokenizer: Tokenizer = UNICODE) -> Sentence:
    require_within(len(text), FIELD_CHARACTERS, "characters", f"{place}: the text")
    if not (words := tuple(tokenizer.split(text))):
        raise InputError(f"{place}: the sentence is empty.")
    return Sentence(words, place, source=text, tokenizer=tokenizer)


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


def binary_tree(length: int, spans: Iterable[tuple[int, int]] = ()) -> list[tuple[int, int, int]]:
    """The start, the middle and the stop of each phrase, after those of its two parts.

    The tree holds the `spans`, which are nested and in that order too. Otherwise it is balanced.
    """
    starts, merges = list(range(length + 1)), list[tuple[int, int, int]]()
    for start, stop in (*spans, (0, length)):
        first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, stop)
        edges = starts[first : last + 1]
        while len(edges) > 2:
            merges += zip(edges[::2], edges[1::2], edges[2::2], strict=False)
            edges = [*edges[:-1:2], stop]
        starts[first : last + 1] = edges
    return merges


def sentence_spans(words: Sequence[str]) -> list[tuple[int, int]]:
    ends = (place for place, word in enumerate(words[:-1], 1) if word in (".", "!", "?"))
    return list(itertools.pairwise([0, *ends, len(words)]))
