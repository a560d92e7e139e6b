"""Each kind of data, from a TFDS folder or else from its own files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cvljax.data._files import File, find_files
from cvljax.data._tfds.prepared import find_prepared
from cvljax.data.episodes import _prepared as _prepared_episodes
from cvljax.data.episodes._episodes import Tables, read_episode_files
from cvljax.data.features import _prepared as _prepared_arrays
from cvljax.data.features._labelled import Labelled
from cvljax.data.images import FileIndex, Source
from cvljax.data.images import _prepared as _prepared_images
from cvljax.data.images._class_folders import find_classed
from cvljax.data.images._classed import Classed
from cvljax.data.images._idx import Images, read_mnist
from cvljax.data.images._regions import Regions
from cvljax.data.vqa import _prepared as _prepared_questions
from cvljax.data.vqa._bottom_up import find_bottom_up, read_bottom_up
from cvljax.data.vqa._question_splits import Splits, read_listed


def read_grey(root: Path, classes: int) -> Sequence[Images]:
    """The training images and the test images."""
    with find_files(root) as files:
        if prepared := find_prepared(files):
            return _prepared_images.read_grey(prepared, classes)
        return list(read_mnist(files, root, classes).values())


def read_episodes(root: Path, size: int) -> tuple[Tables, Regions]:
    with find_files(root) as files:
        if prepared := find_prepared(files):
            return _prepared_episodes.read(prepared, size)
        return read_episode_files(files, root, size)


def read_classed(
    files: Sequence[File], root: Path, notes: list[str], *, named: bool
) -> Classed | None:
    if prepared := find_prepared(files):
        return _prepared_images.read_classed(prepared, notes, named=named)
    return find_classed(files, root, named=named)


def read_labelled_features(files: list[File], root: Path, notes: list[str]) -> dict[str, Labelled]:
    """Empty if there are none."""
    if prepared := find_prepared(files):
        vectors = _prepared_arrays.find_vectors(prepared)
        return _prepared_arrays.read(prepared, vectors, notes) if vectors else {}
    return _prepared_arrays.read_feature_files(files, root)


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
