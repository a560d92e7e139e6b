"""Feature vectors with one label each, and the split that a file's path names."""

import collections
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._split_names import split_of

split_in = split_of


class Labelled(NamedTuple):
    features: NDArray[np.float32]
    labels: NDArray[Any]


def parts_below(file: File, root: Path) -> list[str]:
    """The folders between `root` and the file, and then its name."""
    inside = file.path.relative_to(root if root.is_dir() else root.parent).parts
    return [*inside, *(file.member.split("/") if file.member else ())]


def split_named(parts: Iterable[str]) -> str:
    """The last split that these names mention; `train` if they mention none."""
    return ["train", *filter(None, map(split_in, parts))][-1]


def by_split(files: Iterable[File], root: Path) -> dict[str, list[File]]:
    found = collections.defaultdict(list)
    for file in files:
        found[split_named(parts_below(file, root))].append(file)
    return dict(found)


def pair(features: NDArray[Any], source: object, labels: NDArray[Any], names: object) -> Labelled:
    """Check one file's features against another's labels."""
    if features.ndim != 2 or not features.size or features.dtype.kind not in "fiub":
        raise InputError(
            f"{source} must hold numbers of shape (images, width), not {features.dtype} of shape "
            f"{features.shape}."
        )
    if len(features) != len(labels):
        hint = " If its first line is a header, name it 'label'."
        raise InputError(
            f"{source} has {len(features):,} rows, but {names} has {len(labels):,} labels."
            + hint * (len(labels) == len(features) + 1 and ".npy" not in str(names))
        )
    with np.errstate(over="ignore"):
        features = features.astype(np.float32, copy=False)
    if not (finite := np.isfinite(features).all(axis=1)).all():
        raise InputError(f"{source}, row {finite.argmin() + 1}: a value is not a finite float32.")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise InputError(f"{names}, row {np.isnan(labels).argmax() + 1}: the label is NaN.")
    if labels.dtype.kind == "U":
        codes = np.frombuffer(labels.tobytes(), f"{labels.dtype.byteorder}u4")
        if codes.max(initial=0) > sys.maxunicode:
            raise InputError(f"{names} is damaged: its labels are not Unicode text.")
    if labels.dtype.kind not in "SUfiub":
        raise InputError(f"{names} must hold text or numbers, not {labels.dtype}.")
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "latin-1")
    return Labelled(features, np.char.lower(np.char.strip(labels.astype(str))))
