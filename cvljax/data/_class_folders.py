"""Images with one class each: CIFAR's files, or one folder per class."""

from collections.abc import Sequence
from pathlib import Path

from cvljax._errors import InputError
from cvljax.data._cifar import find_cifar, read_cifar, read_class_names
from cvljax.data._files import File
from cvljax.data._images import Pixels, Source, is_image
from cvljax.data._labelled import parts_below, split_in, split_named

Classed = dict[tuple[str, str, str], Source]
"""Images by their split, their class and a name."""


def find_classed(files: Sequence[File], root: Path, *, named: bool = False) -> Classed:
    """CIFAR's classes are numbers, unless `named` and its list of names is there."""
    if not (cifar := find_cifar(files)):
        return _in_class_folders(list(filter(is_image, files)), root)
    images: Classed = {}
    names = read_class_names(files) if named else []
    for split, parts in read_cifar(cifar).items():
        for row, (pixels, label) in enumerate(x for part in parts for x in zip(*part, strict=True)):
            images[split, names[label] if names else str(label), f"{row:09}"] = Pixels(pixels)
    return images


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
    images: Classed = {}
    for (split, label, name), found in copies.items():
        # A zip beside its unpacked form must not put one image on both sides of a held-out split.
        distinct = found if len(found) == 1 else {file.digest(): file for file in found}.values()
        images |= {(split, label, f"{name}/{i}"): file for i, file in enumerate(distinct)}
    return images
