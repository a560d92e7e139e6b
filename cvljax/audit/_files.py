"""An audit's examples from the files under --data."""

from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from cvljax._io.errors import InputError
from cvljax.audit._cases import Cases, Shown, choose_splits, columns_of, question_groups
from cvljax.data import Reading, plain_name, vqa
from cvljax.data._table import ITEMS, plain_label
from cvljax.data._table_splits import find_tables, read_tables, read_without_labels
from cvljax.data.images import Regions, open_image

_ANSWERS = ("answers", "label", "gold_label", "labels", "target")
_NO_LABELS = "The data has no answer column. If it has another name, pass --columns answer=NAME."

Present = Callable[..., Sequence[list[Any]]]
"""From a batch of the cases' inputs to the lists that the user's function takes."""


def _notes(reading: Reading, splits: dict[str, Any], chosen: list[str], unit: str) -> list[str]:
    if list(splits) == ["train"] and not reading.named:
        return reading.finish({"train": len(splits["train"])}, unit)[1:]
    notes = reading.finish({name: len(each) for name, each in splits.items()}, unit)
    return [*notes, f"The audit is of {' and '.join(chosen)}; --split chooses others."]


def read_questions(
    reading: Reading, split: Sequence[str], group_by: Sequence[str]
) -> tuple[Cases, Present]:
    splits, found = vqa.read_unlabelled(reading) or vqa.read_about_images(reading, features=False)
    if isinstance(found, Regions):
        raise InputError(f"{reading.root} has region features, but a function is given pictures.")
    sources, chosen = found, choose_splits(splits, split)
    notes = _notes(reading, splits, chosen, "questions")
    questions = [question for name in chosen for question in splits[name]]
    # A stamp changes with the file, so a saved answer is never taken for another picture's.
    stamps = {key: f"{key} {sources[key].stamp}" for key in {q.image for q in questions}}
    by_stamp = {stamp: sources[key] for key, stamp in stamps.items()}
    inputs = {
        "question": [q.text for q in questions],
        "image": [stamps[q.image] for q in questions],
    }

    def picture(stamp: str) -> Image.Image:
        opened: Any = open_image(source := by_stamp[stamp], source.read())
        opened.filename = str(source)
        return opened  # type: ignore[no-any-return]

    def show(name: str, rows: Sequence[int]) -> list[Shown]:
        return [
            picture(inputs[name][row]) if name == "image" else inputs[name][row] for row in rows
        ]

    labelled = bool(questions[0].answers)
    cases = Cases(
        inputs,
        [q.answers for q in questions] if labelled else None,
        question_groups(questions, group_by),
        show,
        notes + [_NO_LABELS] * (not labelled),
        questions if labelled else (),
        () if "train" in chosen else splits.get("train", ()),
    )
    return cases, lambda texts, images: (texts, list(map(picture, images)))


def read_texts(
    reading: Reading, names: Sequence[str], split: Sequence[str], group_by: Sequence[str]
) -> tuple[Cases, Present]:
    """A table's named columns, as text."""
    names = list(map(plain_name, names))
    if len({*names, "answer"}) != len(names) + 1 or len(names) < 2:
        raise InputError("--inputs takes two or more different columns, and not the answer's.")
    columns = {**dict.fromkeys(names, ()), "answer": [x for x in _ANSWERS if x not in names]}
    unlabelled = read_without_labels(reading, columns)
    tables = [] if unlabelled else find_tables(reading, columns)
    splits = unlabelled or read_tables(
        reading, tables, columns, lists=["answer"], drop_unlabelled=True
    )
    if not splits:
        raise reading.nothing(f"a table (CSV, TSV or JSON) with {', '.join(columns)}")
    chosen = choose_splits(splits, split)
    rows = [row for name in chosen for row in splits[name]]
    inputs = {name: [row.fields[place] for row in rows] for place, name in enumerate(names)}
    answers = [
        [plain_label(x, row.place, "answer") for x in row.fields[-1].split(ITEMS)]
        for row in ([] if unlabelled else rows)
    ]
    cases = Cases(
        inputs,
        answers or None,
        columns_of([row.more for row in rows], group_by),
        lambda name, places: [inputs[name][place] for place in places],
        _notes(reading, splits, chosen, "examples") + [_NO_LABELS] * bool(unlabelled),
    )
    return cases, lambda *lists: lists
