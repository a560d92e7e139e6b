"""The pretrained ResNet-18, as the tasks' reader of plain images."""

import functools
from pathlib import Path

import numpy as np
from flax import nnx

from cvljax._io.errors import InputError
from cvljax.data import File
from cvljax.data.images import Encoder
from cvljax.nn._resnet import PRETRAINED, ResNet18


@functools.lru_cache(maxsize=16)
def _digest(file: File, stamp: str) -> str:
    return file.digest()


def known_digest(path: Path) -> str:
    """Of a file of weights, which is read again only if it has changed."""
    file = File(path)
    return _digest(file, file.stamp) if path.is_file() else file.digest()


def resnet_name(weights: Path | None) -> str:
    """What identifies these weights in the cache."""
    return PRETRAINED if weights is None else known_digest(Path(weights))


def resnet_encoder(weights: Path | None, otherwise: str) -> Encoder:
    """`otherwise` tells users how to do without the weights."""
    return _encoder(weights, resnet_name(weights), otherwise)


@functools.lru_cache(maxsize=1)
def _encoder(weights: Path | None, name: str, otherwise: str) -> Encoder:
    try:
        model = ResNet18.pretrained(weights)
    except InputError as error:
        raise InputError(f"{error}\nGive a copy with --weights FILE, or {otherwise}.") from None
    run = nnx.jit(lambda model, pixels: model(pixels))
    return lambda pixels: np.asarray(run(model, pixels)).reshape(len(pixels), -1, 512)
