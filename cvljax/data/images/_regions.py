"""Images as sets of region vectors, in a memory-mapped store in the user's cache folder."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax.data._cache import cached


class Record(NamedTuple):
    """One image, on its way into a store."""

    key: str
    features: NDArray[Any]
    """Shape `(regions, width)`."""
    boxes: NDArray[np.float32]
    """Shape `(regions, 4)`: x1, y1, x2, y2 as fractions of the image."""
    identity: bytes
    """What the features were made from, for the fingerprint."""
    stem: str = ""
    """What stands for the key in the fingerprint, if its folders should not count."""


@dataclasses.dataclass(frozen=True)
class Regions:
    """The regions of all images end to end; image i has rows `offsets[i]` to `offsets[i + 1]`."""

    index: dict[str, int]
    offsets: NDArray[np.int64]
    features: NDArray[Any]
    boxes: NDArray[np.float32]
    fingerprint: str

    @property
    def width(self) -> int:
        return int(self.features.shape[1])

    @property
    def most(self) -> int:
        return int(np.diff(self.offsets).max())

    def rows(self, image: int) -> slice:
        return slice(self.offsets[image], self.offsets[image + 1])

    def gather(
        self, images: NDArray[np.int64], slots: int
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Features `(images, slots, width)`, padded with zeros, and the mask of real regions."""
        starts, counts = self.offsets[images], self.offsets[images + 1] - self.offsets[images]
        mask = np.arange(slots) < counts[:, None]
        features = np.take(self.features, starts[:, None] + np.arange(slots) * mask, axis=0)
        features[~mask] = 0
        return features, mask

    def moments(self, images: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each feature's mean and variance, over at most 2,000 of `images`, evenly spaced."""
        sums, squares, count = np.zeros(self.width), np.zeros(self.width), 0
        for image in images[:: -(-len(images) // 2000)]:
            rows = self.features[self.rows(image)].astype(np.float64)
            sums, squares, count = sums + rows.sum(0), squares + (rows**2).sum(0), count + len(rows)
        return sums / count, np.maximum(squares / count - (sums / count) ** 2, 0)


def in_memory(records: Iterable[Record]) -> Regions:
    """For images that are asked about once. They have no fingerprint."""
    keys, features, boxes, *_ = zip(*records, strict=True)
    index, offsets = {key: i for i, key in enumerate(keys)}, np.cumsum([0, *map(len, features)])
    return Regions(index, offsets, np.concatenate(features), np.concatenate(boxes), "")


def cached_regions(stamps: Sequence[str], records: Callable[[], Iterable[Record]]) -> Regions:
    """The store for sources with these stamps. `records` is called only if there is none."""
    return cached("regions", stamps, lambda folder: _write(folder, records()), _open)


def _write(folder: Path, records: Iterable[Record]) -> None:
    folder.mkdir()
    counts: dict[str, int] = {}
    digests = []
    with (folder / "features").open("wb") as features, (folder / "boxes").open("wb") as boxes:
        for record in records:
            features.write(np.ascontiguousarray(record.features).data)
            boxes.write(np.ascontiguousarray(record.boxes, "<f4").data)
            counts[record.key] = len(record.features)
            digests.append(
                (record.stem or record.key).encode() + hashlib.sha256(record.identity).digest()
            )
    index = {
        "counts": counts,
        "width": record.features.shape[1],
        "dtype": record.features.dtype.str,
        "fingerprint": hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
    }
    (folder / "index.json").write_text(json.dumps(index))


def _open(folder: Path) -> Regions:
    index = json.loads((folder / "index.json").read_bytes())
    offsets = np.cumsum([0, *index["counts"].values()], dtype=np.int64)

    def mapped(name: str, dtype: str, width: int) -> NDArray[Any]:
        return np.asarray(np.memmap(folder / name, dtype, "r", shape=(int(offsets[-1]), width)))

    return Regions(
        {key: row for row, key in enumerate(index["counts"])},
        offsets,
        mapped("features", index["dtype"], index["width"]),
        mapped("boxes", "<f4", 4),
        index["fingerprint"],
    )
