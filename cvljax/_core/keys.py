"""Random keys that belong to examples."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cvljax._core.arrays import is_key
from cvljax._core.loops import flat_batch


def as_key(key: ArrayLike) -> Array:
    key = jnp.asarray(key)
    if is_key(key):
        return key
    if key.dtype != jnp.uint32:
        raise ValueError(f"key must come from jax.random.key, not be {key.dtype}.")
    return jnp.asarray(jax.random.wrap_key_data(key))


def example_keys(key: ArrayLike, batch: tuple[int, ...]) -> Array:
    """One key per example, from one for all of them or from their own."""
    key = as_key(key)
    if key.shape == batch:
        return key
    if key.shape:
        raise ValueError(f"key must be one key or one per example {batch}, not {key.shape}.")
    return jax.random.split(key, batch)


def noise(draw: Callable[..., Array], keys: Array, like: Array) -> Array:
    """A draw for each entry of `like`, from its example's key."""
    one = functools.partial(draw, shape=like.shape[keys.ndim :], dtype=like.dtype)
    drawn: Array = flat_batch(jax.vmap(one), keys, keys.shape)
    return drawn
