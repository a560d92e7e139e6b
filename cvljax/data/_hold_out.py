"""Choosing what to hold out."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


def shared_by(identify: Callable[[T], Hashable]) -> Callable[[list[T], list[T]], int]:
    def count(examples: list[T], train: list[T]) -> int:
        trained = set(map(identify, train))
        return sum(identify(example) in trained for example in examples)

    return count


def choose_share(names: set[str], share: float) -> set[str]:
    """At least one of two or more names, and not all. No seed and no order affects the choice."""
    ranked = sorted(names, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())
    return set(ranked[: min(max(round(share * len(ranked)), 1), len(ranked) - 1)])


def hold_out_by_label(labels: NDArray[Any], share: float) -> NDArray[np.bool_]:
    """A fixed share of each label's rows: one at least, if it has two, and not all."""
    order = np.random.default_rng(0).permutation(len(labels))
    _, kinds, counts = np.unique(labels, return_inverse=True, return_counts=True)
    order = order[np.argsort(kinds[order], kind="stable")]
    rank = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    wanted = np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)
    held = np.zeros(len(order), bool)
    held[order] = rank < np.repeat(wanted, counts)
    return held
