"""Labelled images in whichever form the data has them."""

from collections.abc import Sequence

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._reading import NATURAL, Reading
from cvljax.data._tfds.prepared import Content, open_prepared
from cvljax.data.images import _prepared
from cvljax.data.images._cifar import read_cifar
from cvljax.data.images._class_folders import read_class_folders
from cvljax.data.images._classed import Classed
from cvljax.data.images._idx import Images, read_mnist

CLASSED = "CIFAR's binary version (.bin files), or images in one folder per class"


def _from_files(reading: Reading, files: Sequence[File], named: bool) -> Classed | None:
    return read_cifar(reading, files, named=named) or read_class_folders(reading, files)


def read_classed(reading: Reading, *, named: bool) -> Classed | None:
    """All but --natural. CIFAR's classes are numbers, unless `named` and their list is there."""
    if prepared := open_prepared(reading):
        return _prepared.read_classed(prepared, reading.notes, named=named)
    return _from_files(reading, [f for f in reading.files if f not in reading.natural], named)


def read_natural(reading: Reading, *, named: bool) -> Classed | None:
    """The images of --natural. They are kept apart, so that they change no other split."""
    files = [file for file in reading.files if file in reading.natural]
    found = _from_files(reading, files, named)
    if found is None and reading.selection.natural is not None:
        raise InputError(f"--{NATURAL} {reading.selection.natural} must hold {CLASSED}.")
    return found


def read_grey(reading: Reading, classes: int) -> Sequence[Images]:
    """The training images and the test images."""
    if prepared := open_prepared(reading):
        return _prepared.read_grey(prepared, classes)
    return list(read_mnist(reading, classes).values())


def _convert_classed(reading: Reading) -> Content:
    if (images := _from_files(reading, reading.files, named=True)) is None:
        raise reading.nothing(CLASSED)
    return _prepared.classed_content(images)


CONVERTERS = {
    "images": _convert_classed,
    "idx": lambda reading: _prepared.grey_content(read_mnist(reading, 256)),
}
