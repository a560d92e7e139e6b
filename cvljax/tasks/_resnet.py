"""The pretrained ResNet-18, as the tasks' reader of plain images."""

from pathlib import Path

import numpy as np
from flax import nnx

from cvljax._io.errors import InputError
from cvljax.data import File
from cvljax.data.images import Encoder
from cvljax.nn._resnet import PRETRAINED, ResNet18


def resnet_name(weights: Path | None) -> str:
    """What identifies these weights in the cache."""
    return PRETRAINED if weights is None else File(Path(weights)).digest()


def resnet_encoder(weights: Path | None, otherwise: str) -> Encoder:
    """`otherwise` tells users how to do without the weights."""
    try:
        model = ResNet18.pretrained(weights)
    except InputError as error:
        raise InputError(f"{error}\nGive a copy with --weights FILE, or {otherwise}.") from None
    run = nnx.jit(lambda model, pixels: model(pixels))
    return lambda pixels: np.asarray(run(model, pixels)).reshape(len(pixels), -1, 512)
