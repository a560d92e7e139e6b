"""Sparsemax and 1.5-entmax by Newton's method on the threshold, with no sort.

Their weights are the margins above a threshold, to the power 1 or 2. Every pass over the scores is
plain arithmetic and a sum, which XLA's CPU backend runs as one vector loop; a `where` would make it
write the whole array first.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax.simplex._rows import by_width, coarsened, nan_if_bad, normalise, row_peak

# Newton's method needs about ten steps; the cap only guards against creeping by rounding.
_MAX_STEPS = 100


class _Threshold(NamedTuple):
    """The sum of two numbers. With one, a million classes would multiply its rounding error."""

    base: Array
    rest: Array

    def moved(self, step: Array) -> "_Threshold":
        rest = self.rest + step
        base = self.base + rest
        taken = base - self.base
        return _Threshold(base, (self.base - (base - taken)) + (rest - taken))

    def margins(self, x: Array) -> Array:
        return jnp.maximum(x - self.base, self.rest) - self.rest


Solution = tuple[Array, _Threshold]
"""Each row's peak and threshold."""


def find_threshold(x: Array, power: int, start: Solution | None = None) -> tuple[Solution, Array]:
    """The solution, and the total weight there. `start` is that of nearly the same scores."""
    if start is not None:
        peak = row_peak(x)
        tau = start[1].moved(peak - start[0])
    elif (subset := coarsened(x)) is not None:
        (peak, tau), _ = find_threshold(subset, power)
    else:
        peak = row_peak(x)
        tau = _Threshold(peak, jnp.zeros_like(peak)).moved(jnp.full_like(peak, -power))
    tau, total = by_width(functools.partial(_rise, power), x, tau)
    return (peak, tau), total


def _rise(
    power: int, add: Callable[[Array], Array], x: Array, tau: _Threshold
) -> tuple[_Threshold, Array]:
    """The threshold, from a lower bound on it, and the total weight there."""
    tolerance = 8 * epsilon(x.dtype)

    def total_at(tau: _Threshold) -> Array:
        margins = tau.margins(x)
        return add(margins) if power == 1 else add(margins * margins) / 4

    def unfinished(total: Array, last: Array) -> Array:
        # The total falls strictly or the row stops, so rounding and NaN cannot stall it.
        return (total > 1 + tolerance) & (total < last)

    def newton(carry: tuple[int, _Threshold, Array, Array]) -> tuple[int, _Threshold, Array, Array]:
        steps, tau, total, last = carry
        if power == 1:
            # No margin is above 1, so this counts them, and faster than their signs would.
            step = (total - 1) / add(jnp.ceil(tau.margins(x)))
        else:
            # On the total's square root, which is still convex, and nearly linear.
            step = 4 * (total - jnp.sqrt(total)) / add(tau.margins(x))
        # Stopping just short keeps rounding from leaping past a crowd of classes.
        step *= jnp.where(total > 2, 1 - 8 * tolerance, 1)
        tau = tau.moved(jnp.where(unfinished(total, last), step, 0))
        return steps + 1, tau, total_at(tau), total

    total = total_at(tau)
    _, tau, total, _ = lax.while_loop(
        lambda carry: (carry[0] < _MAX_STEPS) & jnp.any(unfinished(*carry[2:])),
        newton,
        (0, tau, total, 2 * total),
    )
    return tau, total


def solve_polynomial(x: Array, power: int, start: Solution | None) -> Array:
    """Entmax with alpha = 1 + 1 / `power`, for a power of 1 or 2."""
    (peak, tau), total = find_threshold(x, power, start)
    probs = normalise(tau.margins(x) ** power, total * power**power)
    # The NaN comes last, since a minimum may drop it too.
    return jnp.minimum(probs, 1) + nan_if_bad(jnp.zeros_like(total), x, peak)
