"""What the two VAEs share: flat grey images, and pictures of their reconstructions."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._sources import read_grey
from cvljax.data.images._digits import generate_digits
from cvljax.data.images._idx import Images
from cvljax.train import Split

_SHOWN = 12


def flat_images(
    path: Path | None, info: dict[str, Any] | None, generated: int, classes: int
) -> tuple[Images, Images]:
    """The training and test images at `path`, or generated digits."""
    if path is None:
        train, test = generate_digits(generated, 0), generate_digits(-(-generated // 6), 1)
    else:
        train, test = read_grey(path, classes)
    train, test = (Images(x.reshape(len(x), -1), y) for x, y in (train, test))
    pixels = train.pixels.shape[1]
    if info is not None and info["pixels"] != pixels:
        raise InputError(f"{path} has {pixels} pixels per image, but the run had {info['pixels']}.")
    return train, test


def reconstructions(model: Any, split: Split, **options: Any) -> dict[str, NDArray[np.uint8]]:
    """A row of the split's first images, over a row of what `model.reconstruct` makes of them."""
    images = split[np.arange(min(_SHOWN, len(split)))]["image"]
    count, side = len(images), math.isqrt(images.shape[1])
    if side**2 != images.shape[1]:
        return {}
    made = nnx.jit(lambda model, x: model.reconstruct(x, **options))(
        model, np.float32(images / 255)
    )
    rows = np.stack([images, np.round(255 * np.asarray(made)).astype(np.uint8)])
    grid = rows.reshape(2, count, side, side).swapaxes(1, 2).reshape(2 * side, count * side)
    return {"Validation images over their reconstructions": grid}
