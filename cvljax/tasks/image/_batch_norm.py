"""Batch normalisation whose caller says where the statistics come from."""

from collections.abc import Callable, Hashable

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

Moments = Callable[["BatchNorm", Array], tuple[Array, Array]]
"""The mean and variance by which a layer normalises its input `(batch, rows, columns, width)`."""

_MOMENTUM = 0.9


class BatchNorm(nnx.Module):
    def __init__(self, width: int, scale: float = 1.0) -> None:
        self.scale = nnx.Param(jnp.full(width, scale, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.mean = nnx.BatchStat(jnp.zeros(width, jnp.float32))
        self.variance = nnx.BatchStat(jnp.ones(width, jnp.float32))

    def __call__(self, x: Array, moments: Moments) -> Array:
        mean, variance = moments(self, x)
        normal: Array = (x - mean) * (self.scale[...] * lax.rsqrt(variance + 1e-5))
        return normal + self.bias[...]


def running(layer: BatchNorm, x: Array) -> tuple[Array, Array]:
    return layer.mean[...], layer.variance[...]


class BatchMoments:
    """The `Moments` of the global batch's real rows. They update the running ones."""

    def __init__(self, real: Array, axis_name: Hashable) -> None:
        self._real, self._axis_name = real, axis_name
        self._seen: dict[int, tuple[Array, Array]] = {}

    def __call__(self, layer: BatchNorm, x: Array) -> tuple[Array, Array]:
        # Sums, not means, are shared: the devices may hold unequal numbers of real rows.
        weights = self._real / lax.psum(jnp.sum(self._real), self._axis_name)

        def mean_of(values: Array) -> Array:
            total: Array = lax.psum(
                jnp.sum(weights[:, None] * values.mean((1, 2)), axis=0), self._axis_name
            )
            return total

        mean = mean_of(x)
        variance = mean_of((x - mean) ** 2)
        # With their gradient: a loss under these statistics must see that the weights move them.
        self._seen[id(layer)] = mean, variance
        for stored, new in ((layer.mean, mean), (layer.variance, variance)):
            stored[...] = _MOMENTUM * stored[...] + (1 - _MOMENTUM) * lax.stop_gradient(new)
        return mean, variance

    def frozen(self, layer: BatchNorm, x: Array) -> tuple[Array, Array]:
        """The `Moments` that this object last measured for the layer, whatever its input is now."""
        return self._seen[id(layer)]
