"""The elimination of `matrix_tree` on the weights themselves, with a proof that none mattered.

It never subtracts, so only underflow can spoil it. With each word's weights summing to 1, all the
trees together lose at most n^3 times the least normal number, while their total is the product of
the pivots. So the result is right to rounding whenever that product is far above that number.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.loops import at, gather, indices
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
    order = jnp.where(word == 0, last, jnp.where(word == last, 0, word))

    def swapped(x: Array) -> Array:
        return gather(gather(x, order).T, order).T

    given = jnp.column_stack([gather(jnp.exp(root), order), swapped(arcs)])
    pivots, slopes = _eliminate(given, math.ceil(size / _STAGES), single_root)
    usage = jnp.maximum(slopes * given, 0)
    marginals = swapped(jnp.where(own, usage[:, :1], usage[:, 1:]))
    logs, least = jnp.log(pivots), math.log(np.finfo(table.dtype).tiny / np.finfo(table.dtype).eps)
    holds = jnp.sum(jnp.minimum(logs, 0)) > least + 3 * math.log(size) + 1
    return logs.sum() + scales.sum() + root_scale, marginals, holds


def _eliminate(arcs: Array, stride: int, single_root: bool) -> tuple[Array, Array]:
    """The pivots, and the gradient of the sum of their logs. The root is the first head."""
    size, kept = len(arcs), max(len(arcs) - stride, 0)
    row, node = indices(size), indices(size + 1)

    def counted(word: Array) -> Array:
        return (node <= word) & ((node > 0) | (word == 0) | (not single_root))

    def remove(arcs: Array, word: Array) -> tuple[Array, Any]:
        heads = jnp.where(node <= word, at(arcs, word), 0)
        pivot = jnp.sum(jnp.where(counted(word), heads, 0))
        below = jnp.where(row < word, lax.dynamic_index_in_dim(arcs, word + 1, 1, False), 0)
        shares = heads / pivot
        return arcs + below[:, None] * shares[None], (word, pivot, below, shares)

    def restore(slopes: Array, step: Any) -> tuple[Array, None]:
        word, pivot, below, shares = step
        by_head = jnp.sum(slopes * below[:, None], axis=0)
        by_modifier = jnp.sum(slopes * shares[None], axis=1)
        heads = (by_head + counted(word) * (1 - jnp.sum(by_head * shares))) / pivot
        slopes = jnp.where(node[None] == word + 1, by_modifier[:, None], slopes)
        return jnp.where(row[:, None] == word, heads[None], slopes), None

    arcs, steps = lax.scan(remove, arcs, row[kept:][::-1])
    pivots, slopes = steps[1], jnp.zeros_like(arcs)
    if kept:
        more, inner = _eliminate(arcs[:kept, : kept + 1], stride, single_root)
        pivots, slopes = jnp.concatenate([pivots, more]), jnp.pad(inner, (0, size - kept))
    return pivots, lax.scan(restore, slopes, steps, reverse=True)[0]
