"""Root finding for entmax. Rows have a maximum of zero, and `a` stands for alpha - 1."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax.simplex._refine import REFINE_FROM, is_rough, remainder, weights_above
from cvljax.simplex._rows import by_width, coarsened, row_sum
from cvljax.simplex._tsallis import exprel

# Newton's method needs about ten steps; the cap only guards against creeping by rounding.
_MAX_STEPS = 100
# Below this `a`, no weight that matters is near enough to the threshold to need refining.
_SHARP = 0.25


def _weights(t: Array, a: Array) -> Array:
    """[1 + a t]_+^(1/a), which tends to exp(t)."""
    base = jnp.maximum(1 + a * t, 0)
    # The second term undoes the rounding of the base, as log1p would, in half its time.
    return jnp.exp((jnp.log(base) + (a * t - (base - 1))) * (1 / a))


def rise_to_root(z: Array, a: Array | float, tau: Array | None = None) -> tuple[Array, Array]:
    """Each row's threshold, from a lower bound `tau` if there is one, and the weights there."""
    if tau is None:
        subset = coarsened(z)
        tau = jnp.zeros_like(z[..., :1]) if subset is None else rise_to_root(subset, a)[0]
    # So small an `a` gives the softmax to rounding, and zero could not be divided by.
    return by_width(_newton, z, jnp.maximum(a, epsilon(z.dtype) ** 2).astype(z.dtype), tau)


def _newton(add: Callable[[Array], Array], z: Array, a: Array, tau: Array) -> tuple[Array, Array]:
    """The total weight to the power `a` is convex and nearly linear in the threshold.

    So Newton's method rises to the root without overshooting; for softmax it takes one step.
    """
    tolerance = 8 * epsilon(z.dtype)

    def at(steps: int, tau: Array, active: Array | bool) -> tuple[int, Array, Array, Array, Array]:
        weights = _weights(z - tau, a)
        total = add(weights)
        return steps, tau, weights, total, (total > 1 + tolerance) & active

    def newton(carry: Any) -> Any:
        steps, tau, weights, total, active = carry
        slope = add(weights / jnp.maximum(z - (tau - 1 / a), tolerance / a)) / a
        log_total = jnp.log(total)
        proposal = tau + total * log_total * exprel(-a * log_total) / slope
        active &= proposal > tau
        return at(steps + 1, jnp.where(active, proposal, tau), active)

    start = at(0, tau, True)
    return lax.while_loop(lambda c: (c[0] < _MAX_STEPS) & jnp.any(c[4]), newton, start)[1:3]


def solve_gentle(z: Array, a: Array | float, start: Array | None) -> Array:
    """Weights for 1 <= alpha <= 2."""
    if isinstance(a, float) and a == 0:
        return jnp.exp(z)
    tau, weights = rise_to_root(z, a, start)
    if z.shape[-1] >= REFINE_FROM and not (isinstance(a, float) and a < _SHARP):
        return _refined(weights, z, tau, a)
    return weights


def _refined(weights: Array, z: Array, tau: Array, a: Array | float) -> Array:
    total = row_sum(weights)
    rough = is_rough(total) & (a >= _SHARP)
    power = 1 / (a if isinstance(a, float) else jnp.maximum(a, _SHARP))

    def refine() -> Array:
        margins = 1 + a * (z - tau)
        start = row_sum(weights_above(margins, jnp.zeros_like(tau), power))
        shift, _ = remainder(margins, power, start, rough)
        return jnp.where(rough, weights_above(margins, shift, power), weights)

    refined: Array = lax.cond(jnp.any(rough), refine, lambda: weights)
    return refined


def _lowest_supported(z: Array, a: Array | float) -> Array:
    """The lowest score with non-zero probability, by bisection over the scores' own values."""

    def between(low: Array, high: Array) -> Array:
        return (z > low) & (z < high)

    def bisect(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        open_ = between(low, high)
        least = jnp.min(z, axis=-1, keepdims=True, where=open_, initial=0)
        most = jnp.max(z, axis=-1, keepdims=True, where=open_, initial=-1)
        middle = jnp.minimum((least + most) / 2, most)
        # Each round decides one of the open scores, so the loop must end.
        pivot = jnp.min(z, axis=-1, keepdims=True, where=open_ & (z >= middle), initial=0)
        supported = row_sum(jnp.maximum(a * (z - pivot), 0) ** (1 / a)) < 1
        active = jnp.any(open_, axis=-1, keepdims=True)
        return (
            jnp.where(active & ~supported, pivot, low),
            jnp.where(active & supported, pivot, high),
        )

    top = jnp.zeros_like(z[..., :1])
    return lax.while_loop(lambda b: jnp.any(between(*b)), bisect, (top - 1 / a, top))[1]


def solve_steep(z: Array, a: Array | float) -> Array:
    """Weights for alpha > 2.

    Here a probability has infinite slope in the threshold as it leaves zero, so no rounded
    threshold is accurate. Solve instead for the smallest non-zero probability q, in which
    the total is convex with slope at least 1.
    """
    lowest = _lowest_supported(z, a)
    log_lead = jnp.log(a * jnp.maximum(z - lowest, 0))

    def weights_and_slopes(q: Array) -> tuple[Array, Array]:
        log_weights = jnp.logaddexp(log_lead, a * jnp.log(q)) / a
        slopes = jnp.exp((a - 1) * (jnp.log(q) - log_weights))
        return jnp.where(z < lowest, 0, jnp.exp(log_weights)), jnp.where(z < lowest, 0, slopes)

    def newton(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        steps, q, active = carry
        weights, slopes = weights_and_slopes(q)
        proposal = q - (row_sum(weights) - 1) / row_sum(slopes)
        proposal = jnp.maximum(proposal, jnp.finfo(z.dtype).tiny)  # type: ignore[no-untyped-call]
        active &= proposal < q
        return steps + 1, jnp.where(active, proposal, q), active

    q = jnp.ones_like(lowest)
    _, q, _ = lax.while_loop(
        lambda carry: (carry[0] < _MAX_STEPS) & jnp.any(carry[2]), newton, (0, q, q == 1)
    )
    return weights_and_slopes(q)[0]
