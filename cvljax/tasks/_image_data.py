"""The image task's examples, from a memory-mapped cache."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._errors import InputError
from cvljax.data._files import find_files
from cvljax.data._hold_out import complete_splits, hold_out_by_label
from cvljax.data._images import read_images
from cvljax.data._sources import read_classed
from cvljax.train import Data

_SPLITS: tuple[str, ...] = ("train", "val", "test")
_WANTED = "CIFAR's .bin files, or images in one folder per class"


@dataclasses.dataclass(frozen=True)
class _Images:
    pixels: NDArray[np.uint8]
    """Those of all the splits."""
    rows: NDArray[np.int64]
    labels: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        return {"pixels": self.pixels[self.rows[rows]], "label": self.labels[self.rows[rows]]}


def load_images(path: Path | None, info: dict[str, Any] | None, size: int, held_out: float) -> Data:
    if path is None:
        raise InputError(f"image needs --data, a folder with {_WANTED}.")
    notes: list[str] = []
    with find_files(path) as files:
        if not (images := read_classed(files, path, notes, named=True)):
            raise InputError(f"{path} has no usable file. Expected {_WANTED}.")
        named = {"/".join(key): images[key] for key in sorted(images)}
        store = read_images(named, size, "pixels", lambda: lambda x: x.reshape(len(x), 1, -1))
    given, labels, _ = np.array(sorted(images)).T
    digests = [hashlib.blake2b(row.data, digest_size=8).hexdigest() for row in store.features]
    rows = {name: np.flatnonzero(given == name).tolist() for name in _SPLITS if name in given}
    if info is None and "train" not in rows:
        raise InputError(f"{path} has no training images, only {' and '.join(rows)} ones.")
    if info is not None and list(rows) == ["train"] and info["data"] != store.fingerprint:
        trained = set(info["trained_on"])
        rows = {"test": [row for row in rows["train"] if digests[row] not in trained]}
        if lost := len(digests) - len(rows["test"]):
            notes.append(f"{lost:,} images are left out, since the run was trained on them.")

    def hold_out(train: list[int]) -> tuple[list[int], list[int]]:
        # Copies of one image stay together.
        distinct = np.array(sorted({digests[row]: row for row in train}.values()))
        held = {digests[row] for row in distinct[hold_out_by_label(labels[distinct], held_out)]}
        if not held:
            raise InputError(f"{path} has too few different images per class to hold any out.")
        rest = [row for row in train if digests[row] not in held]
        return rest, [row for row in train if digests[row] in held]

    classes = np.unique(labels[rows["train"]]).tolist() if info is None else info["labels"]
    if len(classes) < 2:
        raise InputError(f"{path} has one class, {classes[0]}. Expected {_WANTED}.")
    if unknown := sorted(set(labels.tolist()) - set(classes)):
        raise InputError(f"{path} has the class {unknown[0]!r}, which the training split lacks.")
    notes += complete_splits(rows, hold_out, digests.__getitem__)
    if info is None:
        trained_on = [digests[row] for row in rows["train"]]
        info = {"labels": classes, "data": store.fingerprint, "trained_on": trained_on}
    pixels = store.features.reshape(-1, size, size, 3)
    ids = np.array(np.searchsorted(classes, labels), np.int32)
    splits = {name: _Images(pixels, np.array(own, int), ids) for name, own in rows.items()}
    sizes = ", ".join(f"{len(split):,} for {name}" for name, split in splits.items())
    listed = ", ".join(classes[:10]) + " and more" * (len(classes) > 10)
    notes.append(f"There are {len(classes):,} classes: {listed}. Images: {sizes}.")
    return Data(splits, info, store.fingerprint, notes)
