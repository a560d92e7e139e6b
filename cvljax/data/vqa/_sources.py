"""Questions and their images, from a TFDS folder or else from their own files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax.data._files import only
from cvljax.data._reading import Reading, Selection, open_data
from cvljax.data._table import read_rows
from cvljax.data._tfds.prepared import open_prepared
from cvljax.data.images import FileIndex, ImageIndex, Regions, Source
from cvljax.data.vqa._features import find_features
from cvljax.data.vqa._images import Images, find_images, name_images, with_keys
from cvljax.data.vqa._prepared import PreparedQuestions
from cvljax.data.vqa._question import Question, Splits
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


def read_asked(path: Path, columns: Sequence[str] = ()) -> list[Question]:
    """Questions without answers, from VQA's JSON or a table."""
    with open_data(path, Selection(columns=columns)) as reading:
        files = reading.files
        named = [f for f in files if "questions" in f.name and f.name.endswith(".json")]
        if not named and len(files) != 1:
            raise InputError(f"{path} has no JSON file with 'questions' in its name.")
        if is_vqa_json(file := only(named or files, "the questions")):
            return read_unanswered(file)
        rows = read_rows(
            file, {name: COLUMNS[name] for name in ("question", "image")}, reading=reading
        )
        asked = [
            Question(row.fields[0], row.fields[1], (), "", "other", "", None, row.more)
            for row in rows
        ]
    if not asked:
        raise InputError(f"{file} has no questions.")
    return asked
