"""The words that a text model knows."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cvljax.data.text._sentence import Example, spelling


def count_words(examples: Iterable[Example]) -> collections.Counter[str]:
    return collections.Counter(
        spelling(word) for example in examples for each in example.sentences for word in each.words
    )


def list_words(
    counts: Mapping[str, int], min_count: int, pretrained: Sequence[str]
) -> dict[str, Any]:
    """The `words`, of which the first `tuned` occur in training. Index 0 is the unknown word."""
    vectors = set(pretrained)
    trained = sorted(word for word, n in counts.items() if n >= min_count or word in vectors)
    # No spelling is empty, so none can be mistaken for the unknown word.
    return {"words": ["", *trained, *sorted(vectors - set(counts))], "tuned": 1 + len(trained)}
