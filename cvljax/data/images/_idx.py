"""MNIST's IDX files."""

import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._reading import Reading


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


def _find(reading: Reading, split: str, ending: str) -> File:
    """The file with the official name, or else any that ends so and whose path gives the split."""
    official = f"{'train' if split == 'train' else 't10k'}-{ending}"
    names = {file: re.sub(r"[._]", "-", file.name) for file in reading.files}
    groups = reading.by_split(file for file, name in names.items() if name.endswith(ending))
    matches = [file for file, name in names.items() if name == official] or groups.get(split)
    if not (matches := matches or (groups.get("val") if split == "test" else None)):
        raise InputError(
            f"{reading.root} has no {official}, plain or compressed. MNIST is the four files "
            "{train,t10k}-images-idx3-ubyte and {train,t10k}-labels-idx1-ubyte."
        )
    return reading.only(matches, official, split)


def read_mnist(reading: Reading, classes: int) -> dict[str, Images]:
    """The `train` and `test` sets of MNIST, or of a set in its format."""
    sets: dict[str, Images] = {}
    for split in ("train", "test"):
        pictures = _find(reading, split, "images-idx3-ubyte")
        names = _find(reading, split, "labels-idx1-ubyte")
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
