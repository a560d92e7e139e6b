"""Binary trees over a sentence's words."""

import bisect
import itertools
from collections.abc import Iterable, Sequence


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
