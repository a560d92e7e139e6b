"""Questions and their images, from a TFDS folder or else from their own files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._files import File, only
from cvljax.data._reading import Reading, Selection, open_data
from cvljax.data._table import TableRow, read_records, renamed, to_row
from cvljax.data._table_splits import find_tables, read_without_labels
from cvljax.data._tfds.prepared import open_prepared
from cvljax.data.images import FileIndex, ImageIndex, Regions, Source
from cvljax.data.vqa._features import find_features
from cvljax.data.vqa._images import Images, find_images, name_images, with_keys
from cvljax.data.vqa._prepared import PreparedQuestions
from cvljax.data.vqa._question import Question, Splits, answered
from cvljax.data.vqa._splits import read_files
from cvljax.data.vqa._table import COLUMNS
from cvljax.data.vqa._vqa_json import is_vqa_json, read_unanswered

Found = Regions | Mapping[str, Source]
"""The regions of the questions' images, or the pictures, by their keys."""


def _prepared(reading: Reading) -> PreparedQuestions | None:
    return PreparedQuestions(prepared) if (prepared := open_prepared(reading)) else None


def _given(reading: Reading, prepared: PreparedQuestions | None) -> Splits:
    reading.skip(find_features(reading), "its region features are not needed")
    return read_files(reading, prepared.questions(reading) if prepared else {})


def _images(reading: Reading, prepared: PreparedQuestions | None, features: bool) -> Images:
    return prepared.images() if prepared else find_images(reading, features=features)


def read_questions(reading: Reading) -> Splits:
    """The splits that the data gives, with the images' keys, for those who need no images."""
    splits, holder = _given(reading, prepared := _prepared(reading)), reading.images or reading
    holder.skip(
        filter(holder.is_open, holder.files) if reading.images else (), "the model reads no images"
    )
    pictures = Images(FileIndex(holder.files, holder.root))
    keys = prepared.keys if prepared else ()
    return name_images(reading, splits, pictures, needed=False, keys=keys)[0]


def read_about_images(reading: Reading, *, features: bool = True) -> tuple[Splits, Found]:
    """The splits that the data gives, and every question's image.

    Region features win over pictures beside them, or without `features` the reverse.
    """
    splits = _given(reading, prepared := _prepared(reading))
    holder = reading.images or reading
    images = _images(holder, _prepared(holder) if reading.images else prepared, features)
    splits, found = name_images(reading, splits, images, keys=prepared.keys if prepared else ())
    return splits, with_keys(images, found)


def look_up(
    reading: Reading, questions: list[Question], *, features: bool = True
) -> tuple[list[Question], Found]:
    """As `read_about_images`, for questions from elsewhere."""
    images = _images(reading, _prepared(reading), features)
    splits, found = name_images(reading, {"": questions}, images, moved=len(questions) > 1)
    return splits[""], with_keys(images, found)


def look_up_pictures(reading: Reading, names: Sequence[str]) -> dict[str, Source]:
    """Those of the images that are there as pictures."""
    prepared = _prepared(reading)
    index = ImageIndex(prepared.pictures()) if prepared else FileIndex(reading.files, reading.root)
    return dict(index.match(names).by_name())


def _unanswered(row: TableRow) -> Question:
    (text, image), kind = row.fields, row.more.get("question_type", "")
    return answered(text, image, (), question_type=kind)._replace(more=row.more)


def read_unlabelled(reading: Reading) -> tuple[Splits, Found] | None:
    """As `read_about_images`, if the data is tables of which none has an answer column."""
    if any(is_vqa_json(file) for file in reading.files if file.name.endswith(".json")):
        return None
    if not (tables := read_without_labels(reading, COLUMNS)):
        return None
    splits = {name: list(map(_unanswered, rows)) for name, rows in tables.items()}
    images = find_images(reading.images or reading, features=False)
    splits, found = name_images(reading, splits, images)
    return splits, with_keys(images, found)


class Asked(NamedTuple):
    questions: list[Question]
    records: list[dict[str, Any]] | None
    """A table's rows as they are written; `None` for VQA's JSON."""
    file: File


def read_asked(path: Path, columns: Sequence[str] = ()) -> Asked:
    """Questions without answers, from VQA's JSON or a table."""
    wanted = {name: COLUMNS[name] for name in ("question", "image")}
    with open_data(path, Selection(columns=columns)) as reading:
        files = reading.files
        named = [f for f in files if "questions" in f.name and f.name.endswith(".json")]
        tables = files if len(files) == 1 else named or find_tables(reading, wanted)
        if not tables:
            raise reading.nothing("a table with question and image, or VQA's JSON of questions")
        if is_vqa_json(file := only(tables, "the questions")):
            return Asked(read_unanswered(file), None, file)
        records, own = list(read_records(file, wanted, reading)), renamed(reading)
        rows = [to_row(file, place, cells, wanted, own) for place, cells, _ in records]
    if not rows:
        raise InputError(f"{file} has no questions.")
    return Asked(list(map(_unanswered, rows)), [each for *_, each in records], file)
