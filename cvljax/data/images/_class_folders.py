"""Images with one class each: CIFAR's files, or one folder per class."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data.features._labelled import parts_below, split_in, split_named
from cvljax.data.images._cifar import find_cifar, read_cifar, read_class_names
from cvljax.data.images._classed import SPLITS, Classed
from cvljax.data.images._decoding import Pixels, is_image


def find_classed(files: Sequence[File], root: Path, *, named: bool = False) -> Classed | None:
    """CIFAR's classes are numbers, unless `named` and its list of names is there."""
    if not (cifar := find_cifar(files)):
        images = list(filter(is_image, files))
        return _in_class_folders(images, root) if images else None
    parts = [(split, part) for split, own in read_cifar(cifar).items() for part in own]
    sizes = [len(part.labels) for _, part in parts]
    starts = [0, *itertools.accumulate(sizes)]

    def source(row: int) -> Pixels:
        index = bisect.bisect_right(starts, row) - 1
        return Pixels(parts[index][1].pixels[row - starts[index]])

    splits = np.repeat(np.array([SPLITS.index(split) for split, _ in parts], np.int8), sizes)
    labels = np.concatenate([part.labels for _, part in parts])
    names = (named and read_class_names(files)) or list(map(str, range(labels.max() + 1)))
    return Classed(splits, labels, names, source, [file.stamp for file in cifar])


def _in_class_folders(files: Sequence[File], root: Path) -> Classed:
    copies: dict[tuple[str, str, str], list[File]] = {}
    divided = any(map(split_in, {name for f in files for name in parts_below(f, root)[:-2]}))
    for file in files:
        *folders, _ = parts_below(file, root)
        if not folders:
            raise InputError(f"{file} is in no folder. Put each class's images in their own.")
        if divided and split_in(folders[-1]) and not any(map(split_in, folders[:-1])):
            raise InputError(
                f"{file} is in a split's folder, but in no class's. Put each class's images in "
                "their own folder, or move unlabelled ones away."
            )
        key = split_named(folders[:-1]), folders[-1].lower(), file.name
        copies.setdefault(key, []).append(file)
    classes = sorted({label for _, label, _ in copies})
    columns, kept = [], list[File]()
    for (split, label, _), found in sorted(copies.items()):
        # A zip beside its unpacked form must not put one image on both sides of a held-out split.
        distinct = found if len(found) == 1 else {file.digest(): file for file in found}.values()
        columns += [(SPLITS.index(split), bisect.bisect_left(classes, label))] * len(distinct)
        kept += distinct
    splits, labels = np.array(columns, np.int32).T
    return Classed(
        splits.astype(np.int8), labels, classes, kept.__getitem__, [f.stamp for f in kept]
    )
