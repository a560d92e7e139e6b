"""Telling a run's own data from new data, of which nothing is held back."""

from collections.abc import Sequence
from typing import Any

from cvljax.data import Reading, Seen, vqa
from cvljax.data.vqa import Question, Splits


def _texts(questions: Sequence[Question]) -> list[str]:
    return [f"{q.text}\0{q.image}\0{q.consensus}".lower() for q in questions]


def remember(training: Sequence[Question]) -> str:
    """For `info["trained_on"]`."""
    return Seen.of(_texts(training)).stored


def holds_training(given: Splits, info: dict[str, Any]) -> bool:
    return Seen(info["trained_on"]).is_within(_texts(vqa.pooled(given)))


def all_held_out(reading: Reading, given: Splits) -> Splits:
    """The given splits, of which none is train."""
    if "train" not in given:
        return given
    name = "new_train" if "test" in given else "test"
    reading.rename("train", name)
    return {name if split == "train" else split: each for split, each in given.items()}


def overlap_notes(splits: Splits, info: dict[str, Any]) -> list[str]:
    if "trained_on" not in info:
        unknown = "This run does not record its training questions, so some may be among these."
        return [] if "train" in splits else [unknown]
    held_out = {name: each for name, each in splits.items() if name != "train"}
    counts = {name: Seen(info["trained_on"]).among(_texts(x)) for name, x in held_out.items()}
    return [
        f"Warning: {count:,} of the {len(splits[name]):,} {name} questions have the wording, the "
        "image's name and the answer of one that the run was trained on."
        for name, count in counts.items()
        if count
    ]
