"""The Tsallis entropy and its relatives, in forms that stay accurate as alpha nears 1."""

import math

import jax.numpy as jnp
from jax import Array

from cvljax.simplex._rows import row_sum

# Within this radius the closed forms cancel, and 14 terms reach float64 accuracy.
_RADIUS = 0.5
_EXPREL = [1 / math.factorial(k + 1) for k in range(14)]
_BEND = [-(k + 1) / math.factorial(k + 2) for k in range(14)]


def _series(coefficients: list[float], y: Array) -> Array:
    total = jnp.zeros_like(y)
    for coefficient in reversed(coefficients):
        total = total * y + coefficient
    return total


def _split(y: Array) -> tuple[Array, Array, Array]:
    """Whether `y` is near zero, and a safe argument for the series and for the closed form."""
    near = jnp.abs(y) < _RADIUS
    return near, jnp.where(near, y, 0), jnp.where(near, -1, y)


def exprel(y: Array) -> Array:
    """(exp(y) - 1) / y."""
    near, small, large = _split(y)
    return jnp.where(near, _series(_EXPREL, small), jnp.expm1(large) / large)


def bend(y: Array) -> Array:
    """(exp(y) - 1 - y exp(y)) / y^2."""
    near, small, large = _split(y)
    return jnp.where(near, _series(_BEND, small), (jnp.exp(large) * (1 - large) - 1) / large**2)


def log_on_support(probs: Array) -> Array:
    return jnp.log(jnp.where(probs == 0, 1, probs))


def tsallis_entropy(probs: Array, alpha: Array | float) -> Array:
    """(1 - sum p^alpha) / (alpha (alpha - 1)) per row, and Shannon's entropy at alpha = 1."""
    if isinstance(alpha, float) and alpha == 2:
        return row_sum(probs * (1 - probs)) / 2
    log_p = log_on_support(probs)
    return -row_sum(probs * log_p * exprel((alpha - 1) * log_p)) / alpha
