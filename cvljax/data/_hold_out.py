"""Choosing what to hold out."""

import hashlib
from collections.abc import Callable, Hashable, Sized
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
S = TypeVar("S", bound=Sized)

OVERLAP = "examples are in the training split too"


def shared_by(identify: Callable[[T], Hashable]) -> Callable[[list[T], list[T]], int]:
    def count(examples: list[T], train: list[T]) -> int:
        trained = set(map(identify, train))
        return sum(identify(example) in trained for example in examples)

    return count


def complete_splits(
    splits: dict[str, S],
    hold_out: Callable[[S], tuple[S, S]],
    count_shared: Callable[[S, S], int],
    overlap: str = OVERLAP,
    *,
    keep_val: bool = False,
) -> list[str]:
    """Add val and test where they are missing, and put the splits in order. Returns notes.

    `hold_out` gives the rest and the held-out part. `overlap` describes the examples of a given
    split that `count_shared` finds in the training split. Without test data a given val split
    serves as test, unless `keep_val`.
    """
    notes: list[str] = []
    if "train" not in splits:
        return notes
    if "test" not in splits and "val" in splits and not keep_val:
        splits["test"] = splits.pop("val")
        notes.append("With no test data, the given validation split serves as test.")
    train = splits["train"]
    for name in ("test", "val"):
        if name not in splits:
            splits["train"], splits[name] = hold_out(splits["train"])
            notes.append(f"{name} is {len(splits[name]):,} examples of the training split.")
        elif shared := count_shared(splits[name], train):
            notes.append(f"{shared:,} {name} {overlap}.")
    for name in [name for name in splits if name not in ("train", "val", "test")]:
        if shared := count_shared(splits[name], splits["train"]):
            notes.append(f"{shared:,} {name} {overlap}.")
    for name in dict.fromkeys(("train", "val", "test", *splits)):
        splits[name] = splits.pop(name)
    return notes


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
