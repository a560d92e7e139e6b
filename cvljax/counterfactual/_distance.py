"""Euclidean distances between examples."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import batch_size, is_float, widen


def as_rows(tree: Any, name: str) -> Array:
    """Each example's floating-point values in one row."""
    leaves = [x for x in map(jnp.asarray, jax.tree.leaves(tree)) if is_float(x)]
    if not leaves:
        raise ValueError(f"{name} has no floating-point values. Pass embeddings.")
    size = batch_size(leaves, name)
    return jnp.concatenate([widen(x).reshape(size, -1) for x in leaves], axis=1)


def squared_distances(ours: Array, theirs: Array) -> Array:
    """Between all pairs, roughly. Values that are not finite count as zero."""
    ours, theirs = (jnp.where(jnp.isfinite(x), x, 0) for x in (ours, theirs))
    # Centred, so that a common offset costs no digits.
    ours, theirs = ours - theirs[:1], theirs - theirs[:1]
    products = jnp.matmul(ours, theirs.T, precision=lax.Precision.HIGHEST)
    norms = jnp.sum(ours**2, 1)[:, None] + jnp.sum(theirs**2, 1)[None]
    return jnp.maximum(norms - 2 * products, 0)
