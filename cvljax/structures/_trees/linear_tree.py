"""The elimination of `matrix_tree` on the weights themselves, with a proof that none mattered.

It never subtracts, so only underflow can spoil it. With each word's weights summing to 1, all the
trees together lose at most n^3 times the least normal number, while their total is the product of
the pivots. So the result is right to rounding whenever that product is far above that number.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.loops import at, indices, put
from cvljax.structures._log_space import finite_or_zero, rescale

# The words go in so many stages, each on a smaller table.
_STAGES = 3


def solve(table: Array, single_root: bool) -> tuple[Array, Array, Array]:
    """The log-partition and the marginals of `table[modifier, head]`, and whether they hold."""
    size, word = len(table), indices(len(table))
    own = word[:, None] == word[None]
    counted = jnp.where(own & single_root, -jnp.inf, table)
    peaks = finite_or_zero(counted.max(axis=1))
    weights = jnp.exp(counted - peaks[:, None])
    sums = weights.sum(axis=1)
    sums = jnp.where(sums > 0, sums, 1)
    scales = peaks + jnp.log(sums)
    arcs, root = jnp.where(own, 0, weights / sums[:, None]), jnp.diagonal(table) - scales
    # With one root arc in every tree, those have a scale of their own.
    root, root_scale = rescale(root) if single_root else (root, jnp.zeros_like(root[0]))
    # The likeliest root goes last, or all the words under it would have tiny pivots.
    last = lax.argmax(root, 0, jnp.int32)

    def swapped(x: Array, axes: tuple[int, ...] = (0, 1)) -> Array:
        for axis in axes:
            place = lax.broadcasted_iota(jnp.int32, x.shape, axis)
            first, other = (lax.dynamic_index_in_dim(x, i, axis) for i in (0, last))
            x = jnp.where(place == 0, other, jnp.where(place == last, first, x))
        return x

    given = jnp.column_stack([swapped(jnp.exp(root), (0,)), swapped(arcs)])
    pivots, slopes = (x[..., 0] for x in _over_last_axis(single_root)(given[..., None]))
    usage = jnp.maximum(slopes * given, 0)
    marginals = swapped(jnp.where(own, usage[:, :1], usage[:, 1:]))
    logs, least = jnp.log(pivots), math.log(np.finfo(table.dtype).tiny / np.finfo(table.dtype).eps)
    holds = jnp.sum(jnp.minimum(logs, 0)) > least + 3 * math.log(size) + 1
    return logs.sum() + scales.sum() + root_scale, marginals, holds


@functools.cache
def _over_last_axis(single_root: bool) -> Callable[[Array], tuple[Array, Array]]:
    """`_eliminate`, with any `vmap`'s axis put last too, where a CPU's vectors run along it."""

    @jax.custom_batching.custom_vmap
    def eliminate(arcs: Array) -> tuple[Array, Array]:
        return _eliminate(arcs, math.ceil(len(arcs) / _STAGES), single_root)

    @eliminate.def_vmap
    def _(size: int, batched: Any, arcs: Array) -> Any:
        found = eliminate(lax.collapse(jnp.moveaxis(arcs, 0, 2), 2))
        apart = (x.reshape(*x.shape[:-1], size, arcs.shape[-1]) for x in found)
        return tuple(jnp.moveaxis(x, -2, 0) for x in apart), (True, True)

    return eliminate


def _weighted_sum(table: Array, weights: Array, axis: int, count: Array) -> Array:
    """Along an axis of `table`, for weights of which only the first `count` are not zero."""

    def add(i: Array, total: Array) -> Array:
        return jnp.add(
            total, lax.dynamic_index_in_dim(table, i, axis, False) * at(weights, i)[None]
        )

    # On a CPU the loop is several times as fast as the reduction.
    return jnp.asarray(
        lax.platform_dependent(
            cpu=lambda: lax.fori_loop(0, count, add, jnp.zeros_like(table.take(0, axis))),
            default=lambda: jnp.sum(table * jnp.expand_dims(weights, 1 - axis), axis),
        )
    )


def _eliminate(arcs: Array, stride: int, single_root: bool) -> tuple[Array, Array]:
    """The pivots, and the gradient of the sum of their logs, for `arcs[modifier, head, example]`.

    The root is the first head.
    """
    size, kept = len(arcs), max(len(arcs) - stride, 0)
    row, node = indices(size)[:, None], indices(size + 1)[:, None]

    def counted(word: Array) -> Array:
        return (node <= word) & ((node > 0) | (word == 0) | (not single_root))

    def remove(arcs: Array, word: Array) -> tuple[Array, Any]:
        heads = jnp.where(node <= word, at(arcs, word), 0)
        pivot = jnp.sum(jnp.where(counted(word), heads, 0), axis=0, keepdims=True)
        below = jnp.where(row < word, lax.dynamic_index_in_dim(arcs, word + 1, 1, False), 0)
        shares = heads / pivot
        return arcs + below[:, None] * shares[None], (word, pivot, below, shares)

    def restore(slopes: Array, step: Any) -> tuple[Array, None]:
        word, pivot, below, shares = step
        by_head = _weighted_sum(slopes, below, 0, word)
        by_modifier = _weighted_sum(slopes, shares, 1, word + 1)
        heads = (by_head + counted(word) * (1 - jnp.sum(by_head * shares, 0)[None])) / pivot
        return put(put(slopes, by_modifier[:, None], 0, word + 1), heads, word), None

    arcs, steps = lax.scan(remove, arcs, indices(size)[kept:][::-1])
    pivots, slopes = steps[1][:, 0], jnp.zeros_like(arcs)
    if kept:
        more, inner = _eliminate(arcs[:kept, : kept + 1], stride, single_root)
        pivots, slopes = jnp.concatenate([pivots, more]), put(slopes, inner, 0)
    return pivots, lax.scan(restore, slopes, steps, reverse=True)[0]
