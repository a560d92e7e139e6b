"""CIFAR-10 and CIFAR-100 in their binary format."""

import bisect
import itertools
import re
from collections.abc import Sequence

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._reading import NATURAL, Reading
from cvljax.data.images._classed import SPLITS, Classed
from cvljax.data.images._decoding import Pixels
from cvljax.data.images._idx import Images

_PIXELS = 3 * 32 * 32
# Each file's name, split, label bytes and classes. The last label byte is the fine one.
_KINDS = (
    (r"train\.bin", "train", 2, 100),
    (r"test\.bin", "test", 2, 100),
    (r"data_batch_\d+\.bin", "train", 1, 10),
    (r"test_batch\.bin", "test", 1, 10),
)
_NAMES = {10: "batches.meta.txt", 100: "fine_label_names.txt"}


def read_cifar(reading: Reading, files: Sequence[File], *, named: bool) -> Classed | None:
    """`None` without its files. The classes are numbers, unless `named` and their list is there."""
    parts: list[tuple[str, Images]] = []
    first_of: dict[int, File] = {}
    stamps = []
    for pattern, split, label_bytes, classes in _KINDS:
        for name in sorted({f.name for f in files if re.fullmatch(pattern, f.name)}):
            file = reading.only([f for f in files if f.name == name], name)
            reading.use([file], own := NATURAL if file in reading.natural else split)
            first_of.setdefault(classes, file)
            parts.append((own, _read(file, label_bytes, classes)))
            stamps.append(file.stamp)
    if not parts:
        return None
    if len(first_of) > 1:
        raise InputError(
            f"{first_of[10]} is CIFAR-10 and {first_of[100]} is CIFAR-100. Give a folder with one."
        )
    sizes = [len(part.labels) for _, part in parts]
    starts = [0, *itertools.accumulate(sizes)]

    def source(row: int) -> Pixels:
        index = bisect.bisect_right(starts, row) - 1
        return Pixels(parts[index][1].pixels[row - starts[index]])

    splits = np.repeat(np.array([SPLITS.index(split) for split, _ in parts], np.int8), sizes)
    labels = np.concatenate([part.labels for _, part in parts])
    names = _class_names(reading, *first_of) if named else []
    unread = (file for file in files if file.name in (*_NAMES.values(), "coarse_label_names.txt"))
    reading.skip(filter(reading.is_open, unread), "this task needs no such names")
    return Classed(splits, labels, names or list(map(str, range(labels.max() + 1))), source, stamps)


def _class_names(reading: Reading, classes: int) -> list[str]:
    """Empty without their list."""
    if not (lists := [file for file in reading.files if file.name == _NAMES[classes]]):
        return []
    file = reading.only(lists, _NAMES[classes])
    names = [line.strip().lower() for _, line in file.placed_lines()]
    if not len(names) == len(set(names)) == classes:
        raise InputError(f"{file} must name {classes} different classes, one per line.")
    return names


def _read(file: File, label_bytes: int, classes: int) -> Images:
    content, size = file.mapped(), label_bytes + _PIXELS
    if not content or len(content) % size:
        raise InputError(
            f"{file} is cut short in record {len(content) // size + 1}, or is not CIFAR-{classes} "
            f"in the binary format: its {len(content):,} bytes are not whole records of {size:,}."
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    labels = records[:, label_bytes - 1].astype(np.int32)
    if labels.max() >= classes:
        bad = int(np.argmax(labels >= classes))
        raise InputError(f"{file}, record {bad + 1}: label {labels[bad]} is not below {classes}.")
    return Images(records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels)
