"""Sums of probabilities held as logs, where a zero (-inf) never makes a gradient NaN."""

import jax.numpy as jnp
from jax import Array, lax

CERTAIN = 1e20
"""Acts as an infinite score, but keeps derivatives finite."""


def finite_or_zero(x: Array) -> Array:
    return jnp.where(x == -jnp.inf, 0, x)


def log_sum(x: Array, axis: int = 0) -> Array:
    peak = lax.stop_gradient(jnp.max(x, axis=axis))
    total = jnp.sum(jnp.exp(x - jnp.expand_dims(finite_or_zero(peak), axis)), axis=axis)
    return peak + jnp.log(jnp.where(peak == -jnp.inf, 1, total))


def log_add(a: Array, b: Array) -> Array:
    peak = lax.stop_gradient(jnp.maximum(a, b))
    total = jnp.exp(a - finite_or_zero(peak)) + jnp.exp(b - finite_or_zero(peak))
    return peak + jnp.log(jnp.where(peak == -jnp.inf, 1, total))


def rescale(x: Array) -> tuple[Array, Array]:
    """`x` less its maximum, and that maximum. It keeps a long recursion's numbers small."""
    peak = lax.stop_gradient(finite_or_zero(jnp.max(x)))
    return x - peak, peak


def with_gradient(found: Array, again: Array) -> Array:
    """A search's own scores, which are in order, with the gradient of the same sums made again."""
    return found + (again - lax.stop_gradient(again))
