"""The image task's examples, from a memory-mapped cache."""

import base64
import dataclasses
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data import Reading, open_data
from cvljax.data.images import (
    CLASSED,
    Classed,
    Stored,
    describe_classes,
    read_classed,
    read_natural,
    store_pixels,
)
from cvljax.tasks._data_settings import selection
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.image._task import ImageClassification

Rows = NDArray[np.int64]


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
        raise InputError(f"image needs --data, a folder with {CLASSED}.")
    with open_data(path, selection(task)) as reading:
        if (images := read_classed(reading, named=True)) is None:
            raise reading.nothing(CLASSED)
        natural = read_natural(reading, named=True)
        reading.check()
        store = store_pixels(images, task.image_size)
        further = natural and store_pixels(natural, task.image_size)
    given, names = images.columns()
    rows = {str(split): np.flatnonzero(given == split) for split in np.unique(given)}
    if info is None and "train" not in rows:
        raise reading.no_training(rows, "images")
    if info is not None and list(rows) == ["train"] and info["data"] != store.fingerprint:
        rows = {"test": _unseen(reading, store, rows["train"], info)}
    classes = np.unique(names[rows["train"]]).tolist() if info is None else info["labels"]
    if len(classes) < 2:
        unused = "".join(f"\n{note}" for note in (*reading.notes, *reading.unused()))
        raise InputError(f"{path} has one class, {classes[0]}. Expected {CLASSED}.{unused}")
    labels = _numbered(names, classes, path)

    def hold_out(train: Rows) -> tuple[Rows, Rows]:
        rest, held = store.hold_out(train, labels, task.held_out)
        if not len(held):
            raise InputError(f"{path} has too few different images per class to hold any out.")
        return rest, held

    reading.complete(rows, hold_out, lambda x, y: int(store.copies(x, store.digests[y]).sum()))
    if task.fraction < 1 and "train" in rows:
        # A class with a single image keeps it.
        rest, kept = store.hold_out(rows["train"], labels, task.fraction)
        rows["train"] = np.union1d(kept, rest[~np.isin(labels[rest], labels[kept])])
        reading.notes.append(f"--fraction keeps {task.fraction:.1%} of the training images.")
    if info is not None and info["data"] != store.fingerprint:
        for name in sorted(rows.keys() - {"train"}):
            if count := store.copies(rows[name], _trained_on(info)).sum():
                reading.notes.append(f"Warning: the run was trained on {count:,} {name} images.")
    if info is None:
        trained_on = base64.b64encode(store.digests[rows["train"]].data).decode()
        info = {"labels": classes, "data": store.fingerprint, "trained_on": trained_on}
    splits = {name: _Images(store.pixels, own, labels) for name, own in rows.items()}
    fingerprint = _fingerprint(images, store, labels)
    if natural and further:
        labels = _numbered(natural.columns()[1], classes, task.natural)
        kept = _unseen(reading, further, np.arange(len(labels)), info)
        splits["natural"] = _Images(further.pixels, kept, labels)
        fingerprint += _fingerprint(natural, further, labels)
    reading.notes.append(describe_classes(classes))
    sizes = {name: len(split) for name, split in splits.items()}
    return Data(splits, info, fingerprint, reading.finish(sizes, "images"))


def _trained_on(info: dict[str, Any]) -> NDArray[np.uint64]:
    return np.frombuffer(base64.b64decode(info["trained_on"]), "<u8")


def _unseen(reading: Reading, store: Stored, rows: Rows, info: dict[str, Any]) -> Rows:
    trained = store.copies(rows, _trained_on(info))
    if trained.any():
        reading.notes.append(f"{trained.sum():,} images are left out: the run was trained on them.")
    return rows[~trained]


def _numbered(names: NDArray[np.str_], classes: list[str], place: object) -> NDArray[np.int32]:
    if unknown := sorted(set(np.unique(names).tolist()) - set(classes)):
        raise InputError(
            f"{place} has the class {unknown[0]!r}, which the training split lacks. An image's "
            "class is the folder that holds it, so move any unlabelled images out."
        )
    return np.searchsorted(classes, names).astype(np.int32)


def _fingerprint(images: Classed, store: Stored, labels: NDArray[np.int32]) -> str:
    placed = images.splits[images.order].tobytes() + labels.astype("<i4").tobytes()
    return store.fingerprint + hashlib.sha256(placed).hexdigest()
