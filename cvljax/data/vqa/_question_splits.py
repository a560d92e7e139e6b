"""From a folder of question files to the splits train, val and test."""

import re
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax.data._files import File, only
from cvljax.data._hold_out import choose_share
from cvljax.data.vqa._daquar import is_daquar, read_daquar
from cvljax.data.vqa._question import Question, image_key
from cvljax.data.vqa._question_table import COLUMNS, is_question_table, read_question_table
from cvljax.data.vqa._vqa_json import read_vqa_json

Splits = dict[str, list[Question]]

_SPLITS = ("train", "val", "test", "balanced")


def _split_of(file: File) -> str:
    return file.split or ("balanced" if "balanced" in re.findall(r"[a-z]+", file.name) else "train")


def _read_json(files: list[File]) -> Splits:
    # The official test questions come without answers.
    files = [f for f in files if f.name.endswith(".json") and not re.search(r"test.*2015", f.name)]
    splits = {}
    for split in _SPLITS:
        ours = [file for file in files if _split_of(file) == split]
        answers = [file for file in ours if "annotations" in file.name]
        questions = [file for file in ours if "questions" in file.name and file not in answers]
        if questions and answers:
            splits[split] = read_vqa_json(
                only(questions, f"the {split} questions"), only(answers, f"the {split} annotations")
            )
        elif questions or answers:
            found, missing = (questions, "annotations") if questions else (answers, "questions")
            raise InputError(f"{found[0]} needs the {split} {missing} file, which is missing.")
    return splits


def _read_tables(files: list[File]) -> Splits:
    tables = [file for file in files if is_question_table(file)]
    # DAQUAR's two tables belong together: without one, its split would silently shrink.
    pair = {"data_train.csv", "data_eval.csv"}
    if _image_lists(files) and (present := pair & {file.name for file in files}):
        tables += [file for file in files if file.name in pair and file not in tables]
        for name in pair - present:
            raise InputError(f"{tables[0]} needs {name}, which is missing.")
    by_split = {s: [t for t in tables if _split_of(t) == s] for s in _SPLITS}
    return {
        split: read_question_table(only(group, f"the {split} questions"))
        for split, group in by_split.items()
        if group
    }


def _read_daquar(files: list[File]) -> Splits:
    groups = {s: [f for f in files if is_daquar(f) and f.split == s] for s in _SPLITS}
    return {s: read_daquar(only(own, f"the {s} questions")) for s, own in groups.items() if own}


def _image_lists(files: list[File]) -> dict[str, File]:
    lists = {s: [f for f in files if f.name == f"{s}_images_list.txt"] for s in ("train", "test")}
    return {split: only(group, f"the {split} images") for split, group in lists.items() if group}


def _split_by_lists(questions: list[Question], lists: dict[str, File]) -> Splits:
    for split in {"train", "test"} - set(lists):
        raise InputError(f"{next(iter(lists.values()))} needs {split}_images_list.txt beside it.")
    sides: dict[str, str] = {}
    for split, file in lists.items():
        for number, line in enumerate(file.text().splitlines(), 1):
            if line.strip() and sides.setdefault(image_key(line), split) != split:
                raise InputError(
                    f"{file}, line {number}: {line.strip()} is in {lists['train']} too."
                )
    for question in questions:
        if question.image not in sides:
            raise InputError(
                f"The image {question.image} has questions, but is in neither {lists['train']} "
                f"nor {lists['test']}."
            )
    splits = {split: [q for q in questions if sides[q.image] == split] for split in lists}
    for split in splits:
        if not splits[split]:
            raise InputError(f"No question is about an image in {lists[split]}.")
    return splits


def hold_out(questions: list[Question], share: float) -> tuple[list[Question], list[Question]]:
    """Split by image. The choice depends on the images' names alone, not on their order."""
    if len(images := {question.image for question in questions}) < 2:
        raise InputError("The questions are about too few images to hold any out.")
    held = choose_share(images, share)
    return [q for q in questions if q.image not in held], [q for q in questions if q.image in held]


def _read_given(root: Path, files: list[File]) -> Splits:
    """The splits as the files' names give them."""
    if splits := _read_json(files) or _read_tables(files) or _read_daquar(files):
        return splits
    raise InputError(
        f"{root} has no questions. Expected VQA's JSON files, with 'questions' or "
        "'annotations' and the split in their names, or CSV files with a header of "
        f"{','.join(COLUMNS)}."
    )


def read_listed(root: Path, files: list[File]) -> tuple[Splits, list[str]]:
    """The splits that the files' names or DAQUAR's lists of images give, and notes."""
    splits, notes = _read_given(root, files), []
    if lists := _image_lists(files):
        pooled = [question for questions in splits.values() for question in questions]
        splits = _split_by_lists(pooled, lists)
        sizes = " and ".join(f"{len(each):,} {name}" for name, each in splits.items())
        notes.append(f"The image lists split the questions into {sizes}.")
        listed = {image_key(line) for file in lists.values() for line in file.text().splitlines()}
        if unused := len(listed - {""} - {question.image for question in pooled}):
            notes.append(f"{unused:,} listed images have no question.")
    return splits, notes


def complete_questions(
    root: Path, splits: Splits, *, share: float, regroup: bool, for_training: bool
) -> tuple[Splits, list[str]]:
    """The splits with those that were missing, and notes on how they were made.

    Args:
        root: The folder, for messages.
        splits: The given splits.
        share: The share of the images that go to each split that we make.
        regroup: Whether to ignore the given splits and make all three by image.
        for_training: Whether a train split is required.
    """
    splits, notes = dict(splits), list[str]()
    if "balanced" in splits and not {"train", "test"} & set(splits):
        splits["train"] = splits.pop("balanced")
    if regroup:
        splits = {"train": [question for questions in splits.values() for question in questions]}
    if "train" not in splits:
        if for_training:
            raise InputError(f"{root} has {' and '.join(splits)} questions, but no train file.")
        return splits, notes
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
        notes.append("With no test answers, the given validation split serves as test.")
    for split in ("test", "val"):
        if split not in splits:
            splits["train"], splits[split] = hold_out(splits["train"], share)
            notes.append(
                f"{split} is {share:.0%} of the training images, with all their questions."
            )
    seen = {question.image for question in splits["train"]}
    for split in ("val", "test"):
        if shared := sum(question.image in seen for question in splits[split]):
            notes.append(
                f"{shared:,} of {len(splits[split]):,} {split} questions are about a training "
                "image, as the files give them. --regroup splits by image instead."
            )
    return {split: splits[split] for split in _SPLITS if split in splits}, notes
