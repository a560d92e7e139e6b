"""ResNet-18 as a grid of features, with weights pretrained on ImageNet."""

import os
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8
from safetensors import SafetensorError
from safetensors.numpy import load_file

from cvljax._io.errors import InputError
from cvljax.nn._pretrained.files import WEIGHTS, fetch

PRETRAINED = "timm/resnet18.a1_in1k"
# Cached features are known by the name alone, so the name must always mean the same weights.
REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# Attributes carry PyTorch's names, so that a variable's path is its name in the weights file.
_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def _conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


def _norm(width: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(width, momentum=0.9, rngs=rngs)


class _Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride, rngs), _norm(outputs, rngs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3, 1, rngs), _norm(outputs, rngs)
        self.downsample: list[Any] = nnx.data(
            [_conv(inputs, outputs, 1, stride, rngs), _norm(outputs, rngs)] if stride > 1 else []
        )

    def __call__(self, x: Array) -> Array:
        change = self.bn2(self.conv2(jax.nn.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return jax.nn.relu(x + change)


class ResNet18(nnx.Module):
    """ResNet-18 without its classifier: 512 features for each 32 by 32 pixels.

    References:
        He et al. (2016), Deep Residual Learning for Image Recognition, arXiv:1512.03385. The
        weights are from Wightman, Touvron and Jégou (2021), arXiv:2110.00476.
    """

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        def stage(inputs: int, outputs: int) -> list[_Block]:
            return nnx.data([_Block(inputs, outputs, rngs), _Block(outputs, outputs, rngs)])

        self.conv1, self.bn1 = _conv(3, 64, 7, 2, rngs), _norm(64, rngs)
        self.layer1, self.layer2 = stage(64, 64), stage(64, 128)
        self.layer3, self.layer4 = stage(128, 256), stage(256, 512)

    def __call__(
        self, pixels: UInt8[Array, "batch height width 3"]
    ) -> Float[Array, "batch rows columns 512"]:
        """The features of RGB pixels from 0 to 255."""
        x = (pixels / 255 - jnp.array(_MEAN, jnp.float32)) / jnp.array(_STD, jnp.float32)
        x = nnx.max_pool(jax.nn.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return x

    @classmethod
    def pretrained(cls, weights: str | os.PathLike[str] | None = None) -> Self:
        """The network in evaluation mode, from a safetensors file in PyTorch's layout.

        By default the file is that of timm/resnet18.a1_in1k (47 MB), which is fetched from the
        Hugging Face Hub on first use.
        """
        path = _download() if weights is None else Path(weights)
        try:
            tensors = load_file(path)
        except (OSError, SafetensorError, TypeError) as error:
            raise InputError(f"{path} is not a readable safetensors file: {error}.") from None
        graph, state = nnx.split(nnx.eval_shape(lambda: cls(rngs=nnx.Rngs(0))))

        def fill(keys: tuple[Any, ...], blank: jax.ShapeDtypeStruct) -> Array:
            *parents, leaf = (str(key.key) for key in keys if hasattr(key, "key"))
            name = ".".join([*parents, _LEAF_NAMES.get(leaf, leaf)])
            value = tensors.get(name)
            if value is not None and value.ndim == 4:
                value = value.transpose(2, 3, 1, 0)
            if value is None or value.shape != blank.shape:
                raise InputError(f"{path} is not a ResNet-18: {name} is missing or misshapen.")
            return jnp.asarray(value, blank.dtype)

        model = nnx.merge(graph, jax.tree_util.tree_map_with_path(fill, state))
        model.eval()  # type: ignore[no-untyped-call]
        return model


def _download() -> Path:
    try:
        return fetch(PRETRAINED, WEIGHTS, REVISION)
    except OSError as error:
        raise InputError(
            f"The ResNet-18 weights (model.safetensors of {PRETRAINED}) could not be fetched from "
            f"the Hugging Face Hub: {error}."
        ) from None
