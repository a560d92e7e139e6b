"""The words that a text model knows."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cvljax.data.text._sentence import Example


def count_words(examples: Iterable[Example]) -> collections.Counter[str]:
    return collections.Counter(
        word for example in examples for each in example.sentences for word in each.spellings
    )


def list_words(
    counts: Mapping[str, int], min_count: int, pretrained: Sequence[str]
) -> dict[str, Any]:
    """The `words`, of which the first `tuned` occur in training. Index 0 is the unknown word."""
    vectors = set(pretrained)
    trained = sorted(word for word, n in counts.items() if n >= min_count or word in vectors)
    # No spelling is empty, so none can be mistaken for the unknown word.
    return {"words": ["", *trained, *sorted(vectors - set(counts))], "tuned": 1 + len(trained)}


def vocabulary_notes(splits: Mapping[str, Iterable[str]], known: Iterable[str]) -> list[str]:
    """The share of each split's words that is not `known`, and a warning if it is most of them."""
    vocabulary, shares = set(known), {}
    for name, words in splits.items():
        counts = collections.Counter(words)
        met = sum(count for word, count in counts.items() if word in vocabulary)
        shares[name] = 1 - met / max(counts.total(), 1)
    listed = ", ".join(f"{share:.1%} of {name}" for name, share in shares.items())
    notes = [f"Unknown words are {listed}."]
    if shares.get("train", 0) > 0.5:
        notes.append(
            "Warning: the vocabulary is empty or nearly so, as few training words recur, and the "
            "model can read little of the text. Check the text's column, lower --min-word-count, "
            "or give word vectors with --glove."
        )
    return notes
