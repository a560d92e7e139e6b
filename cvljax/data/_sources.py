"""Each kind of data, from a TFDS folder or else from its own files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cvljax.data._files import File
from cvljax.data._tfds.prepared import find_prepared
from cvljax.data.images import FileIndex, Source
from cvljax.data.images._regions import Regions
from cvljax.data.vqa import _prepared as _prepared_questions
from cvljax.data.vqa._bottom_up import find_bottom_up, read_bottom_up
from cvljax.data.vqa._question_splits import Splits, read_listed


def read_questions(files: list[File], root: Path) -> tuple[Splits, list[str]]:
    """The splits that the data gives, and notes."""
    if prepared := find_prepared(files):
        notes: list[str] = []
        return _prepared_questions.PreparedQuestions(prepared).questions(notes), notes
    return read_listed(root, files)


def read_region_features(files: Sequence[File]) -> Regions | None:
    if prepared := find_prepared(files):
        return _prepared_questions.PreparedQuestions(prepared).regions()
    return read_bottom_up(tables) if (tables := find_bottom_up(files)) else None


def find_images(files: Sequence[File], keys: Sequence[str]) -> Mapping[str, Source]:
    """Those of the questions' images that there are."""
    if prepared := find_prepared(files):
        return _prepared_questions.PreparedQuestions(prepared).images(keys)
    return FileIndex(files, Path()).match(keys).by_name()
