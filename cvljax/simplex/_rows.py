"""Rows of scores: checking, masking and reducing along the last axis."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cvljax._arrays import as_mask, widen

# Up to this width, combining whole columns vectorises across rows and beats a reduction.
_UNROLL_WIDTH = 16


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


def row_peak(x: Array) -> Array:
    """Each row's maximum, or zero if it is fully masked, so that subtracting it is safe."""
    if x.shape[-1] <= _UNROLL_WIDTH:
        peak = _fold_columns(jnp.maximum, x)
    else:
        peak = jnp.max(x, axis=-1, keepdims=True)
    return jnp.where(peak == -jnp.inf, 0, peak)


def nan_if_bad(values: Array, rows: Array, peak: Array) -> Array:
    """`values`, with NaN for each of `rows` that holds NaN or +inf."""
    # On large arrays, XLA's CPU kernels drop a NaN from a maximum. They keep it in a sum.
    return jnp.where(jnp.isnan(row_sum(jnp.abs(rows))) | (peak == jnp.inf), jnp.nan, values)


def normalise(weights: Array, total: Array) -> Array:
    """Divide by each row's total; an empty row stays zero."""
    return weights / jnp.where(total == 0, 1, total)
