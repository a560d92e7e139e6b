"""The image task's examples, from a memory-mapped cache."""

import base64
import dataclasses
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import find_files
from cvljax.data._hold_out import complete_splits, hold_out_by_label
from cvljax.data._sources import read_classed
from cvljax.data.images._classed import SPLITS, store_pixels
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.image._task import ImageClassification

Rows = NDArray[np.int64]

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


def load_images(
    task: "ImageClassification", path: Path | None, info: dict[str, Any] | None
) -> Data:
    if path is None:
        raise InputError(f"image needs --data, a folder with {_WANTED}.")
    notes: list[str] = []
    with find_files(path) as files:
        if (images := read_classed(files, path, notes, named=True)) is None:
            raise InputError(f"{path} has no usable file. Expected {_WANTED}.")
        pixels, digests, fingerprint = store_pixels(images, task.image_size)
    names, ranks = np.unique(images.classes, return_inverse=True)
    given, labels = images.splits[images.order], ranks[images.labels[images.order]]
    rows = {SPLITS[i]: np.flatnonzero(given == i) for i in np.unique(given)}
    if info is None and "train" not in rows:
        raise InputError(f"{path} has no training images, only {' and '.join(rows)} ones.")
    if info is not None and list(rows) == ["train"] and info["data"] != fingerprint:
        trained = np.isin(digests, np.frombuffer(base64.b64decode(info["trained_on"]), "<u8"))
        rows = {"test": np.flatnonzero(~trained)}
        if trained.any():
            notes.append(f"{trained.sum():,} images are left out: the run was trained on them.")

    def hold_out(train: Rows) -> tuple[Rows, Rows]:
        # Copies of one image stay together.
        distinct = np.sort(train[::-1][np.unique(digests[train[::-1]], return_index=True)[1]])
        chosen = distinct[hold_out_by_label(labels[distinct], task.held_out)]
        if not len(chosen):
            raise InputError(f"{path} has too few different images per class to hold any out.")
        held = np.isin(digests[train], digests[chosen])
        return train[~held], train[held]

    classes = names[np.unique(labels[rows["train"]])].tolist() if info is None else info["labels"]
    if len(classes) < 2:
        raise InputError(f"{path} has one class, {classes[0]}. Expected {_WANTED}.")
    if unknown := sorted(set(names[np.unique(labels)].tolist()) - set(classes)):
        raise InputError(f"{path} has the class {unknown[0]!r}, which the training split lacks.")
    notes += complete_splits(rows, hold_out, lambda x, y: np.isin(digests[x], digests[y]).sum())
    if info is None:
        trained_on = base64.b64encode(digests[rows["train"]].data).decode()
        info = {"labels": classes, "data": fingerprint, "trained_on": trained_on}
    ids = np.searchsorted(classes, names).astype(np.int32)[labels]
    splits = {name: _Images(pixels, own, ids) for name, own in rows.items()}
    sizes = ", ".join(f"{len(split):,} for {name}" for name, split in splits.items())
    listed = ", ".join(classes[:10]) + " and more" * (len(classes) > 10)
    notes.append(f"There are {len(classes):,} classes: {listed}. Images: {sizes}.")
    placed = hashlib.sha256(given.tobytes() + ids.astype("<i4").tobytes()).hexdigest()
    return Data(splits, info, fingerprint + placed, notes)
