"""Scores with one axis: classes and bits."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cvljax._arrays import as_float, as_lengths


def real_entries(scores: Array, lengths: ArrayLike | None) -> Array:
    size = scores.shape[-1]
    return jnp.arange(size) < as_lengths(lengths, scores.shape[:-1], size)[..., None]


def mask_vector(scores: ArrayLike, lengths: ArrayLike | None) -> Array:
    """The scores with -inf for padding, and NaN throughout any row that has a bad score."""
    scores = as_float(scores, "scores")
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"scores must have shape (*batch, K) with K >= 1, not {scores.shape}.")
    if lengths is not None:
        scores = jnp.where(real_entries(scores, lengths), scores, -jnp.inf)
    return jnp.where(jnp.all(scores < jnp.inf, axis=-1, keepdims=True), scores, jnp.nan)
