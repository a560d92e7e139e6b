"""Convolutional classifiers, in the forms that are usual for CIFAR's 32 by 32 pixels.

They have a 3 by 3 stem with no pooling, and one linear layer after a global mean. See Simonyan and
Zisserman (2015) for VGG, He et al. (2016) for ResNet, and Huang et al. (2017) for DenseNet.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cvljax.tasks.image._batch_norm import BatchNorm, Moments, running
from cvljax.tasks.image._convolution import keeping_size

Layers = Iterator[tuple[Any, int]]
"""Each stage, which takes `(x, moments)`, and its output's width."""


def _conv(
    inputs: int, outputs: int, size: int, rngs: nnx.Rngs, stride: int = 1, *, bias: bool = False
) -> nnx.Conv:
    return nnx.Conv(
        inputs,
        outputs,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=bias,
        conv_general_dilated=keeping_size if stride == 1 else lax.conv_general_dilated,
        rngs=rngs,
    )


def _halve(x: Array, join: Callable[[Array, Array], Array]) -> Array:
    # On a CPU, this has a much quicker gradient than a pooling window.
    batch, rows, columns, width = x.shape
    blocks = x[:, : rows // 2 * 2, : columns // 2 * 2].reshape(batch, rows // 2, 2, -1, 2, width)
    pairs = join(*jnp.unstack(blocks, axis=2))
    return join(*jnp.unstack(pairs, axis=3))


def _larger(a: Array, b: Array) -> Array:
    # The gradient of `max` looks for the maximum again. If XLA recomputes the input with other
    # rounding, it finds none, and gives NaN.
    return jnp.where(a > b, a, b)


class _Plain(nnx.Module):
    def __init__(self, conv: nnx.Conv, *, pool: bool = False) -> None:
        self.conv, self.norm, self.pool = conv, BatchNorm(conv.out_features), pool

    def __call__(self, x: Array, moments: Moments) -> Array:
        x = self.norm(self.conv(x), moments)
        return jax.nn.relu(_halve(x, _larger) if self.pool else x)


class _Residual(nnx.Module):
    def __init__(self, convs: Sequence[nnx.Conv], stride: int, rngs: nnx.Rngs) -> None:
        inputs, outputs = convs[0].in_features, convs[-1].out_features
        self.inner = nnx.data([_Plain(conv) for conv in convs[:-1]])
        # With a scale of zero a block starts as the identity, so any depth trains at one rate.
        self.conv, self.norm = convs[-1], BatchNorm(outputs, scale=0.0)
        same = inputs == outputs and stride == 1
        self.skip: list[Any] = nnx.data(
            [] if same else [_conv(inputs, outputs, 1, rngs, stride), BatchNorm(outputs)]
        )

    def __call__(self, x: Array, moments: Moments) -> Array:
        change = x
        for layer in self.inner:
            change = layer(change, moments)
        if self.skip:
            x = self.skip[1](self.skip[0](x), moments)
        return jax.nn.relu(x + self.norm(self.conv(change), moments))


class _Preactivated(nnx.Module):
    """Normalisation, a ReLU, and then any convolution and pooling."""

    def __init__(self, width: int, conv: nnx.Conv | None = None, *, pool: bool = False) -> None:
        self.norm, self.conv, self.pool = BatchNorm(width), conv, pool

    def __call__(self, x: Array, moments: Moments) -> Array:
        x = jax.nn.relu(self.norm(x, moments))
        x = x if self.conv is None else self.conv(x)
        return _halve(x, jnp.add) / 4 if self.pool else x


class _Dense(nnx.Module):
    def __init__(self, inputs: int, growth: int, rngs: nnx.Rngs) -> None:
        self.squeeze = _Preactivated(inputs, _conv(inputs, 4 * growth, 1, rngs))
        self.grow = _Preactivated(4 * growth, _conv(4 * growth, growth, 3, rngs))

    def __call__(self, x: Array, moments: Moments) -> Array:
        return jnp.concatenate([x, self.grow(self.squeeze(x, moments), moments)], axis=-1)


class _Stem(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv = _conv(3, width, 3, rngs)

    def __call__(self, x: Array, moments: Moments) -> Array:
        return self.conv(x)


def _vgg(groups: Sequence[Sequence[int]], rngs: nnx.Rngs, *, bias: bool) -> Layers:
    inputs = 3
    for group in groups:
        for place, width in enumerate(group, 1):
            yield _Plain(_conv(inputs, width, 3, rngs, bias=bias), pool=place == len(group)), width
            inputs = width


def _resnet(depths: Sequence[int], rngs: nnx.Rngs, *, bottleneck: bool) -> Layers:
    inputs = 64
    yield _Plain(_conv(3, inputs, 3, rngs)), inputs
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                shapes = [(width, 3, stride), (width, 3, 1)]
            pairs = itertools.pairwise([(inputs, 0, 0), *shapes])
            convs = [_conv(a, b, size, rngs, step) for (a, _, _), (b, size, step) in pairs]
            inputs = convs[-1].out_features
            yield _Residual(convs, stride, rngs), inputs


def _densenet(depths: Sequence[int], growth: int, rngs: nnx.Rngs) -> Layers:
    width = 2 * growth
    yield _Stem(width, rngs), width
    for stage, depth in enumerate(depths):
        if stage:
            yield _Preactivated(width, _conv(width, width // 2, 1, rngs), pool=True), width // 2
            width //= 2
        for _ in range(depth):
            yield _Dense(width, growth, rngs), width + growth
            width += growth
    yield _Preactivated(width), width


_VGG_19 = [[64] * 2, [128] * 2, [256] * 4, [512] * 4, [512] * 4]
NETWORKS: dict[str, Callable[[nnx.Rngs], Layers]] = {
    "narrow": lambda rngs: _vgg([[16], [32], [64, 64], [128]], rngs, bias=False),
    "vgg-19": lambda rngs: _vgg(_VGG_19, rngs, bias=True),
    "resnet-18": lambda rngs: _resnet([2, 2, 2, 2], rngs, bottleneck=False),
    "resnet-101": lambda rngs: _resnet([3, 4, 23, 3], rngs, bottleneck=True),
    "densenet-121": lambda rngs: _densenet([6, 12, 24, 16], 32, rngs),
}


class Classifier(nnx.Module):
    """One of `NETWORKS`, from RGB values in [0, 1] to the scores of the classes."""

    def __init__(self, network: str, classes: int, *, rngs: nnx.Rngs) -> None:
        layers, widths = zip(*NETWORKS[network](rngs), strict=True)
        self.layers = nnx.data(list(layers))
        self.head = nnx.Linear(widths[-1], classes, rngs=rngs)

    def __call__(self, pixels: Array, moments: Moments = running) -> Array:
        x = 4 * (pixels - 0.5)
        for layer in self.layers:
            x = layer(x, moments)
        return self.head(x.mean((1, 2)))
