"""MNIST's IDX files."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File, only


class Images(NamedTuple):
    pixels: NDArray[np.uint8]
    labels: NDArray[np.int32]


def read_idx(file: File, dimensions: int) -> NDArray[np.uint8]:
    """An array of unsigned bytes: a magic number, big-endian sizes, then the values."""
    content, magic = file.read(), bytes([0, 0, 8, dimensions])
    start = 4 + 4 * dimensions
    if len(content) < start:
        raise InputError(f"{file} is cut short: it has {len(content)} bytes, less than a header.")
    if content[:4] != magic:
        raise InputError(
            f"{file} is not an IDX file of {dimensions}-dimensional bytes: its header starts with "
            f"0x{content[:4].hex()}, not 0x{magic.hex()}."
        )
    shape = tuple(np.frombuffer(content, ">u4", dimensions, offset=4).tolist())
    if 0 in shape:
        raise InputError(f"{file} is empty: its header gives the shape {shape}.")
    surplus = len(content) - start - math.prod(shape)
    if surplus < 0:
        record = (len(content) - start) // math.prod(shape[1:]) + 1
        raise InputError(f"{file} is cut short in record {record} of {shape[0]}.")
    if surplus > 0:
        raise InputError(f"{file} has {surplus} bytes after the {shape[0]} records of its header.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_mnist(files: list[File], root: Path, classes: int = 10) -> dict[str, Images]:
    """The official `train` and `test` sets of MNIST, or of a set in its format."""

    def find(name: str) -> File:
        matches = [file for file in files if re.sub(r"[._]", "-", file.name) == name]
        if not matches:
            raise InputError(
                f"{root} has no {name}, plain or compressed. MNIST is the four files "
                "{train,t10k}-images-idx3-ubyte and {train,t10k}-labels-idx1-ubyte."
            )
        return only(matches, name)

    sets: dict[str, Images] = {}
    for split, prefix in {"train": "train", "test": "t10k"}.items():
        pictures, names = (
            find(f"{prefix}-images-idx3-ubyte"),
            find(f"{prefix}-labels-idx1-ubyte"),
        )
        pixels, labels = read_idx(pictures, 3), read_idx(names, 1)
        if len(pixels) != len(labels):
            raise InputError(
                f"{pictures} has {len(pixels)} images, but {names} has {len(labels)} labels."
            )
        if labels.max() >= classes:
            bad = int(np.argmax(labels >= classes))
            raise InputError(
                f"{names}, record {bad + 1}: label {labels[bad]} is not in 0 to {classes - 1}."
            )
        if sets and pixels.shape[1:] != sets["train"].pixels.shape[1:]:
            raise InputError(
                f"{pictures} has images of shape {pixels.shape[1:]}, but the training images' "
                f"is {sets['train'].pixels.shape[1:]}."
            )
        sets[split] = Images(pixels, labels.astype(np.int32))
    return sets
