"""The likelihood of pixels that are each a softmax over grey levels, made from a few numbers.

An image has pixels x levels logits, which is far more than any other activation. Its gradient
is small, so it is taken in the same pass and the logits are never kept.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

# The label's logit is exact, so with rounded logits here the probabilities would not sum to 1.
_product = functools.partial(jnp.matmul, precision="highest")


def _normaliser_and_gradients(x: Array, table: Array) -> tuple[Array, Array, Array]:
    peak = jnp.max(_product(x, table), axis=-1, keepdims=True)
    # A row of ones lets the products subtract the peak and take the sum, which saves two passes.
    longer = jnp.concatenate([table, jnp.ones_like(table[:1])])
    weights = jnp.exp(_product(jnp.concatenate([x, -peak], -1), longer))
    moments = _product(weights, longer.T)
    total = moments[:, -1:]
    d_x, d_table = moments[:, :-1] / total, _product((x / total).T, weights)
    return jnp.sum(jnp.log(total) + peak), d_x, d_table


def _normaliser_alone(x: Array, table: Array) -> Array:
    return _normaliser_and_gradients(x, table)[0]


def _by_image(fn: Callable[[Array, Array], Any], x: Array, table: Array) -> Any:
    # On a CPU one image at a time stays in the cache, which is several times faster.
    return lax.platform_dependent(x, table, cpu=sequential_vmap(fn), default=fn)


@jax.custom_jvp
def _log_normaliser(x: Array, table: Array) -> Array:
    """The sum over the pixels of logsumexp(x @ table)."""
    value: Array = _by_image(_normaliser_alone, x, table)
    return value


@_log_normaliser.defjvp
def _jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    value, d_x, d_table = _by_image(_normaliser_and_gradients, *primals)
    return value, jnp.sum(d_x * tangents[0]) + jnp.sum(d_table * tangents[1])


def pixel_loss(codes: Array, kernel: Array, bias: Array, levels: Array) -> Array:
    """One image's cross-entropy, where the pixels' logits are `codes @ kernel + bias`."""
    x = jnp.concatenate([codes, jnp.ones_like(codes[:, :1])], axis=-1)
    table = jnp.concatenate([kernel, bias[None]])
    return _log_normaliser(x, table) - jnp.sum(x * table.T[levels])
