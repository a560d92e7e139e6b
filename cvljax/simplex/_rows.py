"""Rows of scores: checking, masking and reducing along the last axis."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._core.arrays import as_mask, widen

T = TypeVar("T")

# Up to this width, combining whole columns vectorises across rows and beats a reduction.
_UNROLL_WIDTH = 16
# Rows this narrow are solved faster side by side than one after another.
_TRANSPOSE_TO = 32
_COARSEN_FROM = 128
_GROUP = 8


def to_rows(scores: Array, axis: int, where: ArrayLike | None) -> Array:
    """The scores in working precision, with the classes last and -inf where masked."""
    if not isinstance(axis, int | np.integer) or not -scores.ndim <= axis < scores.ndim:
        raise ValueError(f"axis={axis!r} is not one axis of scores with shape {scores.shape}.")
    if scores.shape[axis] == 0:
        raise ValueError(f"scores has shape {scores.shape}, with no classes along axis {axis}.")
    rows = widen(scores)
    if where is not None:
        rows = jnp.where(as_mask(where, scores.shape, "where"), rows, -jnp.inf)
    return jnp.moveaxis(rows, axis, -1)


def _fold_columns(op: Callable[[Array, Array], Array], x: Array) -> Array:
    return functools.reduce(op, jnp.split(x, x.shape[-1], axis=-1))


def row_sum(x: Array) -> Array:
    if x.shape[-1] <= _UNROLL_WIDTH:
        return _fold_columns(jnp.add, x)
    return jnp.sum(x, axis=-1, keepdims=True)


def spread_sum(x: Array, scale: Array | None = None) -> Array:
    """Each row's sum times `scale`, to combine with `x`, written so that its transpose is quick."""
    total = jnp.sum(x, axis=-1, keepdims=True)
    total, width = total if scale is None else total * scale, x.shape[-1]
    # Transposed, the copies become a sum of whole columns.
    return jnp.concatenate([total] * width, -1) if width <= _UNROLL_WIDTH else total


def by_width(solve: Callable[..., T], rows: Array, *per_row: Any) -> T:
    """`solve(add, rows, *per_row)`, where `add` sums each row, in the layout that is quickest."""
    if rows.shape[-1] > _TRANSPOSE_TO:
        return solve(row_sum, rows, *per_row)
    rows, per_row = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0) if x.ndim else x, (rows, per_row))
    # Fused with the transpose, the first pass would be scalar code.
    rows = lax.optimization_barrier(rows)
    found = solve(lambda x: functools.reduce(jnp.add, jnp.split(x, len(x))), rows, *per_row)
    result: T = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), found)
    return result


def row_peak(x: Array) -> Array:
    """Each row's maximum, or zero if it is fully masked, so that subtracting it is safe."""
    if x.shape[-1] <= _UNROLL_WIDTH:
        peak = _fold_columns(jnp.maximum, x)
    else:
        peak = jnp.max(x, axis=-1, keepdims=True)
    return jnp.where(peak == -jnp.inf, 0, peak)


def coarsened(x: Array) -> Array | None:
    """The maxima of groups of scores, if the rows are wide enough to gain from solving those first.

    A subset's threshold is a lower bound on the row's, and exact if the subset holds the support.
    """
    if x.shape[-1] < _COARSEN_FROM:
        return None
    width = x.shape[-1] // _GROUP
    # Strided groups reduce as whole vectors, and split up runs of similar neighbours.
    maxima = x[..., : _GROUP * width].reshape(*x.shape[:-1], _GROUP, width).max(axis=-2)
    return jnp.concatenate([maxima, x[..., _GROUP * width :]], axis=-1)


def nan_if_bad(values: Array, rows: Array, peak: Array) -> Array:
    """`values`, with NaN for each of `rows` that holds NaN or +inf."""
    # On large arrays, XLA's CPU kernels drop a NaN from a maximum. They keep it in a sum.
    return jnp.where(jnp.isnan(row_sum(jnp.abs(rows))) | (peak == jnp.inf), jnp.nan, values)


def normalise(weights: Array, total: Array) -> Array:
    """Divide by each row's total; an empty row stays zero."""
    return weights / jnp.where(total == 0, 1, total)
