"""Plain images in folders and zips, as grids of regions."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.terminal import progress_bar
from cvljax.data.images._decoding import Source, decode, identity
from cvljax.data.images._regions import Record, Regions, cached_regions, in_memory

Encoder = Callable[[NDArray[np.uint8]], NDArray[Any]]
"""From pixels `(batch, size, size, 3)` to a square grid of features `(batch, cells, width)`.

One cell more than a square has, the last, stands for the whole image.
"""

_BATCH, _FEW = 16, 64


def grid_boxes(cells: int) -> NDArray[np.float32]:
    side = math.isqrt(cells)
    y, x = np.divmod(np.arange(side**2), side)
    grid = np.stack([x, y, x + 1, y + 1], axis=1) / side
    return np.array([*grid, *[(0, 0, 1, 1)] * (cells - side**2)], np.float32)


def read_images(
    images: Mapping[str, Source],
    size: int,
    encoder_name: str,
    make_encoder: Callable[[], Encoder],
    keep: bool = True,
) -> Regions:
    """The store of the images' grids. The encoder is made only if the cache lacks them.

    Unless they are to be kept, a few images pass the cache by.
    """
    few = not keep and len(images) <= _FEW

    def records() -> Iterator[Record]:
        encode, keys, batch = make_encoder(), list(images), 1 if few or len(images) == 1 else _BATCH
        with progress_bar("Encoding images", len(keys), show=not few) as show:
            for start in range(0, len(keys), batch):
                contents = {key: images[key].read() for key in keys[start : start + batch]}
                pixels = np.stack([decode(images[key], c, size) for key, c in contents.items()])
                # A full batch every time, so that the encoder compiles once.
                grids = encode(np.resize(pixels, (batch, *pixels.shape[1:])))
                for (key, content), own, grid in zip(contents.items(), pixels, grids, strict=False):
                    made_from = encoder_name.encode() + identity(images[key], content, own)
                    yield Record(key, grid, grid_boxes(len(grid)), made_from)
                show(start + len(contents), "")

    if few:
        return in_memory(records())
    stamps = [f"{key} {file.stamp}" for key, file in images.items()]
    return cached_regions([encoder_name, str(size), *stamps], records)


def to_patches(pixels: NDArray[np.uint8], patch: int) -> NDArray[np.uint8]:
    """An `Encoder` that only cuts the image up, for a model that learns from pixels."""
    batch, side = len(pixels), pixels.shape[1] // patch
    blocks = pixels.reshape(batch, side, patch, side, patch, 3).swapaxes(2, 3)
    return blocks.reshape(batch, side * side, patch * patch * 3)
