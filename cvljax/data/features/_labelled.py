"""Feature vectors with one label each."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data.images import one_spelling


@dataclasses.dataclass(frozen=True)
class Labelled:
    features: NDArray[np.float32]
    labels: NDArray[Any]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[Any]) -> "Labelled":
        return Labelled(self.features[rows], self.labels[rows])


def join(parts: Sequence[Labelled], place: object) -> Labelled:
    if len(widths := {part.features.shape[1] for part in parts}) > 1:
        raise InputError(f"{place} has features of different widths: {sorted(widths)}.")
    if len(parts) == 1:
        return parts[0]
    features = np.concatenate([part.features for part in parts])
    return _merged(features, np.concatenate([part.labels for part in parts]))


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
    return _merged(features, np.char.lower(np.char.strip(labels.astype(str))))


def _merged(features: NDArray[np.float32], labels: NDArray[np.str_]) -> Labelled:
    names, places = np.unique(labels, return_inverse=True)
    spelling = one_spelling(names.tolist())
    return Labelled(features, np.array([spelling[name] for name in names], np.str_)[places])
