"""From a folder of question files to the splits train, val and test."""

import re
from collections.abc import Sequence

from cvljax._io.errors import InputError
from cvljax.data._files import File, only
from cvljax.data._hold_out import choose_share, shared_by
from cvljax.data._reading import NATURAL, Reading
from cvljax.data._split_names import split_in_path
from cvljax.data._table_splits import find_tables
from cvljax.data.images import is_image
from cvljax.data.vqa._daquar import find_image_lists, is_daquar, read_daquar, split_by_lists
from cvljax.data.vqa._question import Question, Splits
from cvljax.data.vqa._table import COLUMNS, OTHER_SPLITS, read_question_tables
from cvljax.data.vqa._vqa_json import read_vqa_json

ORDER = ("train", "val", "test", *OTHER_SPLITS, NATURAL)
_WANTED = (
    "VQA's JSON files, with 'questions' or 'annotations' and the split in their names, or a table "
    "(CSV, TSV or JSON) with question, image and answer"
)
_COCO = re.compile(r"(captions|instances|person_keypoints|image_info|stuff|panoptic)_.*\.json")


def _read_official(reading: Reading, tables: Sequence[File]) -> Splits:
    """The splits that have a file of questions and one of annotations."""
    files = [f for f in reading.files if re.search(r"(questions|annotations).*\.json$", f.name)]
    withheld = [file for file in files if re.search(r"test.*2015", file.name)]
    reading.skip(withheld, "its answers are not published")
    groups = reading.by_split([f for f in files if f not in withheld], others=OTHER_SPLITS)
    if unnamed := groups.pop(None, None):
        groups.setdefault("train", unnamed)
    splits = {}
    for split in filter(groups.__contains__, ORDER):
        answers = [file for file in groups[split] if "annotations" in file.name]
        questions = [file for file in groups[split] if file not in answers]
        if questions and answers:
            splits[split] = read_vqa_json(
                only(questions, f"the {split} questions"), only(answers, f"the {split} annotations")
            )
            reading.use(groups[split], split)
        elif alone := [file for file in groups[split] if file not in tables]:
            if not (questions and split == "test" and "val" in groups):
                missing = "annotations" if questions else "questions"
                raise InputError(
                    f"{alone[0]} needs the {split} {missing} file, which is missing. If it has "
                    "both questions and answers, as GQA's and CLEVR's do, save its records as a "
                    "table with question, image and answer."
                )
            reading.skip(alone, "it has no annotations file")
    return splits


def _not_given(reading: Reading, files: Sequence[File], splits: Splits) -> list[File]:
    """Those of the files whose split has not been read in another format."""
    left = []
    for split, own in reading.by_split(filter(reading.is_open, files), others=OTHER_SPLITS).items():
        if (split or "train") in splits:
            reading.skip(own, f"other files give the {split or 'train'} questions")
        else:
            left += own
    return left


def _joined(reading: Reading, splits: Splits, more: Splits) -> Splits:
    for name in splits.keys() & more.keys():
        raise InputError(f"{reading.root} has {name} questions in two formats. Keep one.")
    return {name: each for name in ORDER if (each := splits.get(name) or more.get(name))}


def read_files(reading: Reading, given: Splits) -> Splits:
    """`given`, and the splits of the files that are not accounted for."""
    reading.skip([f for f in reading.files if _COCO.fullmatch(f.name)], "it is COCO's own")
    lists, daquar = find_image_lists(reading), list(filter(is_daquar, reading.files))
    tables = find_tables(reading, COLUMNS)
    splits = _joined(reading, given, _read_official(reading, tables))
    more = read_question_tables(reading, _not_given(reading, tables, splits))
    splits = _joined(reading, splits, more)
    for split, own in reading.choose(_not_given(reading, daquar, splits)).items():
        splits = _joined(reading, splits, {split: [q for f in own for q in read_daquar(f)]})
    if not splits.keys() - {NATURAL}:
        raise reading.nothing(_WANTED)
    reading.check()
    if lists:
        natural = {name: splits.pop(name) for name in [NATURAL] if name in splits}
        return split_by_lists(reading, pooled(splits), lists) | natural
    return splits


def pooled(splits: Splits) -> list[Question]:
    return [question for questions in splits.values() for question in questions]


def hold_out(questions: list[Question], share: float) -> tuple[list[Question], list[Question]]:
    """Split by image. The choice depends on the images' names alone, not on their order."""
    if len(images := {question.image for question in questions}) < 2:
        raise InputError("The questions are about too few images to hold any out.")
    held = choose_share(images, share)
    return [q for q in questions if q.image not in held], [q for q in questions if q.image in held]


def _note_image_folders(reading: Reading) -> None:
    """One table may list the images of both a train and a test folder."""
    holder = reading.images or reading
    pictures = (file for file in holder.files if is_image(file) and holder.is_used(file))
    found = {split_in_path(holder.path_of(file)[:-1]) for file in pictures}
    if "train" in found and (held := sorted(map(str, found - {"train", None}))):
        reading.notes.append(
            f"Warning: images in {' and '.join(held)} folders are trained on, since the questions "
            "give no split. Add a split column to keep them apart."
        )


def complete_questions(
    reading: Reading, splits: Splits, *, share: float, regroup: bool, for_training: bool
) -> Splits:
    """The splits with those that were missing.

    Args:
        reading: It gets notes on how they were made.
        splits: The given splits.
        share: The share of the images that go to each split that we make.
        regroup: Whether to ignore the given splits and make all three by image.
        for_training: Whether a train split is required.
    """
    splits = dict(splits)
    if "balanced" in splits and not {"train", "test"} & set(splits):
        splits["train"] = splits.pop("balanced")
    if not reading.named and not regroup:
        _note_image_folders(reading)
    if regroup:
        natural = {name: splits.pop(name) for name in [NATURAL] if name in splits}
        reading.sources["train"] = f"the given {', '.join(splits)}, pooled"
        splits = {"train": pooled(splits), **natural}
    if "train" not in splits and for_training:
        raise reading.no_training(splits, "questions")
    reading.complete(
        splits,
        lambda train: hold_out(train, share),
        shared_by(lambda question: question.image),
        "questions are about a training image, as the files give them. --regroup splits by image",
    )
    return splits
