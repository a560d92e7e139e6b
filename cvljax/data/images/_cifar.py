"""CIFAR-10 and CIFAR-100 in their binary format."""

import re
from collections.abc import Sequence

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._files import File, only
from cvljax.data.images._idx import Images

_PIXELS = 3 * 32 * 32
# Each file's name, split, label bytes and classes. The last label byte is the fine one.
_KINDS = (
    (r"train\.bin", "train", 2, 100),
    (r"test\.bin", "test", 2, 100),
    (r"data_batch_\d+\.bin", "train", 1, 10),
    (r"test_batch\.bin", "test", 1, 10),
)


def find_cifar(files: Sequence[File]) -> list[File]:
    return [f for f in files if any(re.fullmatch(kind[0], f.name) for kind in _KINDS)]


def read_cifar(files: Sequence[File]) -> dict[str, list[Images]]:
    """Each file's images by split, with pixels of shape `(images, 32, 32, 3)`."""
    parts: dict[str, list[Images]] = {}
    first_of: dict[int, File] = {}
    for pattern, split, label_bytes, classes in _KINDS:
        for name in sorted({f.name for f in files if re.fullmatch(pattern, f.name)}):
            file = only([f for f in files if f.name == name], name)
            first_of.setdefault(classes, file)
            parts.setdefault(split, []).append(_read(file, label_bytes, classes))
    if len(first_of) > 1:
        raise InputError(
            f"{first_of[10]} is CIFAR-10 and {first_of[100]} is CIFAR-100. Give a folder with one."
        )
    return parts


def read_class_names(files: Sequence[File]) -> list[str]:
    """The names of the classes of the CIFAR files among these; none without their list."""
    fine = any(file.name in ("train.bin", "test.bin") for file in files)
    name, classes = ("fine_label_names.txt", 100) if fine else ("batches.meta.txt", 10)
    if not (lists := [file for file in files if file.name == name]):
        return []
    file = only(lists, name)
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
