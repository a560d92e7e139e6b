"""The image task's examples, from a memory-mapped cache."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._errors import InputError
from cvljax.data._class_folders import find_classed
from cvljax.data._files import find_files
from cvljax.data._hold_out import hold_out_by_label
from cvljax.data._images import read_images
from cvljax.train import Data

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
    with find_files(path) as files:
        if not (images := find_classed(files, path, named=True)):
            raise InputError(f"{path} has no usable file. Expected {_WANTED}.")
        named = {"/".join(key): images[key] for key in sorted(images)}
        store = read_images(named, size, "pixels", lambda: lambda x: x.reshape(len(x), 1, -1))
    given, labels, _ = np.array(sorted(images)).T
    rows = {name: np.flatnonzero(given == name) for name in ("train", "val", "test")}
    rows = {name: each for name, each in rows.items() if len(each)}
    notes = []
    if info is None:
        if "train" not in rows:
            raise InputError(f"{path} has no training images, only {' and '.join(rows)} ones.")
        info = {"labels": np.unique(labels[rows["train"]]).tolist(), "data": store.fingerprint}
        if len(info["labels"]) < 2:
            raise InputError(f"{path} has one class, {info['labels'][0]}. Expected {_WANTED}.")
    elif list(rows) == ["train"] and info["data"] != store.fingerprint:
        rows = {"test": rows["train"]}
    if unknown := sorted(set(labels.tolist()) - set(info["labels"])):
        raise InputError(f"{path} has the class {unknown[0]!r}, which the training split lacks.")
    if set(rows) == {"train", "val"}:
        rows["test"] = rows.pop("val")
        notes.append("With no test folder, the given validation split serves as test.")
    for name in ("test", "val") if "train" in rows else ():
        if name not in rows:
            held = hold_out_by_label(labels[rows["train"]], held_out)
            if not held.any():
                raise InputError(f"{path} has too few images per class to hold any out as {name}.")
            rows["train"], rows[name] = rows["train"][~held], rows["train"][held]
    pixels = store.features.reshape(-1, size, size, 3)
    ids = np.searchsorted(info["labels"], labels).astype(np.int32)
    splits = {n: _Images(pixels, rows[n], ids) for n in ("train", "val", "test") if n in rows}
    sizes = ", ".join(f"{len(split):,} for {name}" for name, split in splits.items())
    notes.append(f"Images of {len(info['labels']):,} classes: {sizes}.")
    return Data(splits, info, store.fingerprint, notes)
