"""Root finding for entmax. Rows have a maximum of zero, and `a` stands for alpha - 1."""

import jax.numpy as jnp
from jax import Array, lax

from cvljax._arrays import epsilon
from cvljax.simplex._rows import normalise, row_sum
from cvljax.simplex._tsallis import exprel

# Newton's method needs about ten steps; the cap only guards against creeping by rounding.
_MAX_STEPS = 100


def _weights_and_slopes(t: Array, a: Array | float) -> tuple[Array, Array]:
    """[1 + a t]_+^(1/a), which tends to exp(t), and its derivative in t."""
    if isinstance(a, float) and a == 0.5:
        root = jnp.maximum(1 + t / 2, 0)
        return root**2, root
    safe_a = jnp.where(a == 0, 1, a)
    log_weights = jnp.where(a == 0, t, jnp.log1p(jnp.maximum(safe_a * t, -1)) / safe_a)
    weights = jnp.exp(log_weights)
    return weights, jnp.where(weights == 0, 0, weights / (1 + a * t))


def solve_gentle(z: Array, a: Array | float) -> Array:
    """Entmax for 1 <= alpha <= 2.

    The total weight to the power `a` is convex and nearly linear in the threshold, so
    Newton's method rises to the root without overshooting; for softmax it takes one step.
    """
    tolerance = 4 * epsilon(z.dtype)

    def newton(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        steps, tau, active = carry
        weights, slopes = _weights_and_slopes(z - tau, a)
        total = row_sum(weights)
        log_total = jnp.log(total)
        proposal = tau + total * log_total * exprel(-a * log_total) / row_sum(slopes)
        active &= (log_total > tolerance) & (proposal > tau)
        return steps + 1, jnp.where(active, proposal, tau), active

    tau = jnp.zeros_like(z[..., :1])
    _, tau, _ = lax.while_loop(
        lambda carry: (carry[0] < _MAX_STEPS) & jnp.any(carry[2]), newton, (0, tau, tau == 0)
    )
    weights, _ = _weights_and_slopes(z - tau, a)
    return normalise(weights, row_sum(weights))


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
    """Entmax for alpha > 2.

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
    weights, _ = weights_and_slopes(q)
    return normalise(weights, row_sum(weights))
