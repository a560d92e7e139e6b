"""Scores with one axis: classes and bits."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cvljax._core.arrays import as_float, as_lengths, below
from cvljax._core.sharding import over_shards
from cvljax.structures._distribution import Batch, Distribution
from cvljax.structures._examples import layout
from cvljax.structures._polytopes.indicators import Padded
from cvljax.structures._polytopes.polytope import Described


def real_entries(scores: Array, lengths: ArrayLike | None) -> Array:
    size = scores.shape[-1]
    return below(as_lengths(lengths, scores.shape[:-1], size), size)


def _checked(scores: ArrayLike, lengths: ArrayLike | None) -> tuple[Array, Array | None]:
    scores = as_float(scores, "scores")
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"scores must have shape (*batch, K) with K >= 1, not {scores.shape}.")
    *batch, size = scores.shape
    return scores, None if lengths is None else as_lengths(lengths, tuple(batch), size)


def mask_vector(scores: ArrayLike, lengths: ArrayLike | None) -> Array:
    """The scores with -inf for padding, and NaN throughout any row that has a bad score."""
    scores, lengths = _checked(scores, lengths)
    if lengths is not None:
        scores = jnp.where(real_entries(scores, lengths), scores, -jnp.inf)
    return jnp.where(jnp.all(scores < jnp.inf, axis=-1, keepdims=True), scores, jnp.nan)


def per_row(fn: Callable[[Array], Any], scores: Array) -> Any:
    """`fn(scores)`, on each device's own rows."""
    return over_shards(fn, scores, scores.shape[:-1])


class Vector(Distribution):
    def _batched(self, scores: Any, lengths: Any) -> Batch:
        scores, lengths = _checked(scores, lengths)
        return Batch(scores, lengths, scores.shape[:-1])

    def _cleaned(self, scores: Any, lengths: Any) -> tuple[Array, Array]:
        scores = mask_vector(scores, lengths)
        return jnp.where(jnp.isnan(scores), 0, scores), jnp.isnan(scores[..., 0])

    def _real_parts(self, scores: Array, lengths: Any) -> Array:
        return real_entries(scores, lengths)


def describe_vector(kind: type[Padded], structure: Any, scores: Any, lengths: Any) -> Described:
    scores, lengths = _checked(scores, lengths)
    return Described(kind(*layout(scores, scores.shape[:-1]), (1.0,), structure), scores, lengths)
