"""Images with one class each, in columns, so that a large set takes little memory."""

import dataclasses
import functools
import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._io.terminal import progress_bar
from cvljax.data._cache import cached
from cvljax.data._hold_out import hold_out_by_label
from cvljax.data._reading import NATURAL
from cvljax.data.images._decoding import Source, decode, identity

SPLITS = ("test", "train", "val", NATURAL)
"""Their order is that of the stored images, and so part of a run's fingerprint."""
_LISTED = 20

Rows = NDArray[np.intp]


@dataclasses.dataclass(frozen=True)
class Classed:
    splits: NDArray[np.int8]
    """Indices into `SPLITS`."""
    labels: NDArray[np.int32]
    """Indices into `classes`."""
    classes: list[str]
    source: Callable[[int], Source]
    stamps: Sequence[str]

    @functools.cached_property
    def order(self) -> NDArray[np.intp]:
        """By split and then class, so that it does not matter how the files were mixed."""
        ranks = np.unique(self.classes, return_inverse=True)[1]
        return np.lexsort((ranks[self.labels], self.splits))

    def columns(self) -> tuple[NDArray[np.str_], NDArray[np.str_]]:
        """Each image's split and class by name, in `order`."""
        splits, labels = self.splits[self.order], self.labels[self.order]
        return np.array(SPLITS)[splits], np.array(self.classes)[labels]


def one_spelling(names: Iterable[str]) -> dict[str, str]:
    """For each name, the same one of all that differ from it only in how accents are composed."""
    composed = {name: unicodedata.normalize("NFC", name) for name in sorted(set(names))}
    chosen = {form: name for name, form in composed.items()}
    return {name: chosen[form] for name, form in composed.items()}


def describe_classes(classes: Sequence[str], unit: str = "classes") -> str:
    listed = ", ".join(classes[:_LISTED]) + " and more" * (len(classes) > _LISTED)
    return f"There are {len(classes):,} {unit}: {listed}."


class Stored(NamedTuple):
    """The images in their `order`, mapped from the cache."""

    pixels: NDArray[np.uint8]
    digests: NDArray[np.uint64]
    """Equal for copies of one image."""
    fingerprint: str

    def copies(self, rows: Rows, digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return np.isin(self.digests[rows], digests)

    def hold_out(self, rows: Rows, labels: NDArray[Any], share: float) -> tuple[Rows, Rows]:
        """The rest of `rows`, and a share of each class. Copies of one image stay together."""
        last = np.unique(self.digests[rows[::-1]], return_index=True)[1]
        distinct = np.sort(rows[::-1][last])
        held = self.copies(rows, self.digests[distinct[hold_out_by_label(labels[distinct], share)]])
        return rows[~held], rows[held]


def store_pixels(images: Classed, size: int) -> Stored:
    order, count = images.order, len(images.labels)

    def decoded() -> Iterator[tuple[bytes, bytes]]:
        with progress_bar("Reading images", count) as show:
            for done, row in enumerate(order, 1):
                content = (source := images.source(int(row))).read()
                pixels = decode(source, content, size)
                yield pixels.tobytes(), identity(source, content, pixels)
                if done % 100 == 0 or done == count:
                    show(done, "")

    def write(folder: Path) -> None:
        folder.mkdir()
        digests, whole = np.zeros(count, "<u8"), hashlib.sha256()
        with (folder / "pixels").open("wb") as file:
            for row, (pixels, identified) in enumerate(decoded()):
                file.write(pixels)
                whole.update(own := hashlib.sha256(identified).digest())
                digests[row] = int.from_bytes(own[:8])
        (folder / "digests").write_bytes(whole.digest() + digests.tobytes())

    def read(folder: Path) -> Stored:
        content = (folder / "digests").read_bytes()
        pixels = np.memmap(folder / "pixels", np.uint8, "r", shape=(count, size, size, 3))
        return Stored(
            np.asarray(pixels), np.frombuffer(content, "<u8", count, 32), content[:32].hex()
        )

    stamps = [str(size), hashlib.sha256(order.tobytes()).hexdigest(), *images.stamps]
    return cached("pixels", stamps, write, read)
