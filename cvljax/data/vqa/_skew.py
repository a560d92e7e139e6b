"""A split by image, whose training side favours some answers and whose test side the others."""

import collections
import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax._io.storage import write_text
from cvljax.data.text import TOKENIZERS
from cvljax.data.vqa._answers import normalize
from cvljax.data.vqa._changing_priors import group_of
from cvljax.data.vqa._question import Question, Splits
from cvljax.data.vqa._table import COLUMNS, SKEWED

KINDS: dict[str, Callable[[Question], str]] = {
    "wording": lambda question: " ".join(TOKENIZERS["unicode"].words(question.text)),
    "question_type": lambda question: question.question_type,
    "answer_type": lambda question: question.answer_type,
}
"""What the questions that share their favoured answers have in common."""


def _chance(*names: object) -> float:
    """A number in [0, 1) that depends on the names alone, in every release."""
    digest = hashlib.sha256(json.dumps(names).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _answer(question: Question) -> str:
    return group_of(question)[1]


def skew(
    questions: Sequence[Question],
    *,
    prior: float,
    share: float,
    by: str,
    favour: Collection[str],
    seed: int,
) -> tuple[Splits, list[str]]:
    """The splits train, test and natural, and notes. The questions' order affects only theirs."""
    images = sorted({q.image for q in questions}, key=lambda name: (_chance(seed, name), name))
    if len(images) < 4:
        raise InputError("The questions are about too few images to hold any out.")
    held = min(max(round(share * len(images) / 2), 1), (len(images) - 2) // 2)
    side = dict(zip(images, ["test"] * held + ["natural"] * held, strict=False))
    kinds = list(map(KINDS[by], questions))
    groups: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for row, question in enumerate(questions):
        groups[side.get(question.image, "train"), kinds[row]].append(row)

    answers = list(map(_answer, questions))
    seen = {k: {answers[row] for row in rows} for (s, k), rows in groups.items() if s == "train"}
    named = {normalize(answer) or answer.lower(): answer for answer in favour}
    for answer in sorted(named.keys() - set().union(*seen.values())):
        raise InputError(f"--favour {named[answer]}: no training question has that answer.")
    favoured = {
        kind: own & named.keys()
        or set(sorted(own, key=lambda answer: _chance(seed, kind, answer))[: len(own) // 2])
        for kind, own in seen.items()
        if len(own) > 1
    }
    if not favoured:
        raise InputError(f"No {by} has two answers among the training images. Try another --by.")

    def order(row: int) -> float:
        return _chance(seed, questions[row].image, questions[row].text, answers[row])

    dropped: set[int] = set()
    for (split, kind), rows in groups.items():
        if split == "natural" or kind not in favoured:
            continue
        rare = [row for row in rows if (answers[row] in favoured[kind]) == (split == "test")]
        # Rounding at random gives the prior on average, however small the groups are.
        wanted = (len(rows) - len(rare)) * (1 - prior) / prior + _chance(seed, split, kind)
        dropped.update(sorted(rare, key=order)[int(wanted) :])

    splits: Splits = {name: [] for name in SKEWED}
    counts: dict[str, list[bool]] = {name: [] for name in SKEWED}
    for row, question in enumerate(questions):
        if row not in dropped:
            splits[split := side.get(question.image, "train")].append(question)
            if kinds[row] in favoured:
                counts[split].append(answers[row] in favoured[kinds[row]])
    if not counts["test"]:
        raise InputError(
            f"No test question would be left whose {by} is skewed. Try a larger --share, or "
            "another --by or --seed."
        )
    notes = [
        f"{name}: {len(own):,} of {len(splits[name]):,} questions have a skewed {by}, and "
        f"{sum(own) / max(len(own), 1):.1%} of those a favoured answer."
        for name, own in counts.items()
    ]
    return splits, notes


def write_skewed(folder: Path, splits: Splits) -> None:
    """One table for each split, with the further columns of the table that was read."""
    taken = {"split", "image", "question", "answer", *COLUMNS["question"], *COLUMNS["answer"]}

    def record(question: Question) -> dict[str, object]:
        return {
            "question": question.text,
            "image": question.image,
            "answer": question.answers if len(question.answers) > 1 else question.answers[0],
            **{name: x for name, x in question.more.items() if name not in taken},
            "question_type": question.question_type,
        }

    for name, questions in splits.items():
        lines = ",\n".join(json.dumps(record(q), ensure_ascii=False) for q in questions)
        write_text(folder / SKEWED[name], f"[\n{lines}\n]\n")
