"""The digits of a threshold that one floating-point number cannot hold.

A million classes just above the threshold multiply its rounding error by a million, and
normalising would pass that on to the likely ones. So the rest of it is found separately.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax.simplex._rows import row_sum

REFINE_FROM = 65
"""In narrower rows the rounding errors cannot add up to much."""

# The rest is a few rounding steps, so this bracket is generous, and 40 halvings exhaust it.
_REACH = 1024
_MAX_STEPS = 40


def is_rough(total: Array) -> Array:
    """Whether a row's weights miss 1 by more than their sum's own rounding."""
    return (total > 0) & (jnp.abs(total - 1) > 16 * epsilon(total.dtype))


def weights_above(margins: Array, shift: Array, power: Array | float) -> Array:
    return jnp.maximum(margins - shift, 0) ** power


def remainder(
    margins: Array, power: Array | float, total: Array, rough: Array
) -> tuple[Array, Array]:
    """The shift at which `weights_above` sum to 1, and their sum there.

    Args:
        margins: The scores less the rounded threshold.
        power: At least 1.
        total: The weights' sum at a shift of zero.
        rough: The rows to refine. The others keep a shift of zero.
    """

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        steps, active, shift, total, low, high = carry
        low, high = jnp.where(total > 1, shift, low), jnp.where(total > 1, high, shift)
        above = margins - shift
        slope = power * row_sum(jnp.where(above > 0, jnp.abs(above) ** (power - 1), 0))
        newton = shift + (total - 1) / slope
        # From beyond a crowd of classes, Newton's method does not see them and leaps too far.
        proposal = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        shift = jnp.where(active, proposal, shift)
        total = jnp.where(active, row_sum(weights_above(margins, shift, power)), total)
        return steps + 1, active & is_rough(total), shift, total, low, high

    zero = jnp.zeros_like(total)
    reach = zero + _REACH * epsilon(total.dtype)
    start = (0, rough, zero, total, -reach, reach)
    _, _, shift, total, _, _ = lax.while_loop(
        lambda carry: (carry[0] < _MAX_STEPS) & jnp.any(carry[1]), step, start
    )
    return shift, total
