"""Exactly k of the classes, as a projection onto the capped simplex."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import as_float, check_count, epsilon
from cvljax._core.tracing import keep_rule
from cvljax.simplex._rows import nan_if_bad, row_peak, row_sum, to_rows

# Halving alone would reach float64's precision in 53.
_MAX_STEPS = 64


def sparse_top_k(
    scores: Float[ArrayLike, "..."],
    k: int,
    axis: int = -1,
    where: Bool[ArrayLike, "..."] | None = None,
) -> Float[Array, "..."]:
    r"""A differentiable choice of exactly `k` classes, with exact zeros and ones.

    $$\arg\min_{p \in [0, 1]^K,\ \sum_i p_i = k} \|p - s\|^2 = \mathrm{clip}(s - \tau, 0, 1)$$

    It is the hard top-k once the k-th score leads the next by 1. Closer scores share what is left,
    so more than `k` entries may be non-zero; `k_sparsemax` bounds their number instead. Masks and
    bad numbers are treated as in `sparsemax`, which is the case `k=1`. A row that allows fewer than
    `k` classes gives 1 to each of them.

    Args:
        scores: Any shape.
        k: The sum of each row, at most the number of classes.
        axis: The axis of the classes.
        where: Broadcasts to `scores`; false entries are padding, whatever they hold.

    Returns:
        Weights with the shape and dtype of `scores`.

    Examples:
        >>> sparse_top_k(jnp.array([3.0, 0.5, 0.0, -2.0]), 2).tolist()
        [1.0, 0.75, 0.25, 0.0]

    References:
        Wang and Lu (2015), Projection onto the Capped Simplex, arXiv:1503.01002.
    """
    scores = as_float(scores, "scores")
    rows = to_rows(scores, axis, where)
    check_count(k, "k", minimum=0)
    if k > rows.shape[-1]:
        raise ValueError(f"k is {k}, but scores has only {rows.shape[-1]} classes on axis {axis}.")
    return jnp.moveaxis(_project(rows, int(k)), -1, axis).astype(scores.dtype)


def _count(mask: Array) -> Array:
    return row_sum(mask.astype(jnp.int32))


def _kth_largest(x: Array, k: Array) -> Array:
    """By bisection between the scores' own values, so that their scale does not matter."""

    def least(mask: Array) -> Array:
        return jnp.min(x, axis=-1, keepdims=True, where=mask, initial=jnp.inf)

    def bisect(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low / 2 + high / 2
        above = x >= jnp.where((low < middle) & (middle < high), middle, high)
        below = jnp.max(x, axis=-1, keepdims=True, where=~above, initial=-jnp.inf)
        enough, active = _count(above) >= k, low < high
        return jnp.where(active & enough, least(above), low), jnp.where(
            active & ~enough, below, high
        )

    start = least(x > -jnp.inf), row_peak(x)
    return lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), bisect, start)[1]


def _threshold(z: Array, k: Array) -> Array:
    """Newton's method for a threshold within 1 of zero, which halves when a step leaves that."""

    def step(
        carry: tuple[int, Array, Array, Array, Array],
    ) -> tuple[int, Array, Array, Array, Array]:
        steps, _, tau, low, high = carry
        free = (z - tau > 0) & (z - tau < 1)
        # The ones are counted apart, so that a large k costs no digits.
        mass = row_sum(jnp.where(free, z - tau, 0))
        excess = mass + (_count(z - tau >= 1) - k).astype(z.dtype)
        low, high = jnp.where(excess > 0, tau, low), jnp.where(excess > 0, high, tau)
        newton = tau + excess / jnp.maximum(_count(free), 1).astype(z.dtype)
        proposal = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        active = jnp.abs(excess) > 4 * epsilon(z.dtype) * jnp.maximum(mass, 1)
        active &= (newton != tau) & (proposal != tau)
        return steps + 1, active, jnp.where(active, proposal, tau), low, high

    tau = jnp.zeros_like(z[..., :1])
    start = 0, tau == 0, tau, tau - 2, tau + 2
    return lax.while_loop(lambda c: (c[0] < _MAX_STEPS) & jnp.any(c[1]), step, start)[2]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _capped(x: Array, k: int) -> Array:
    z = jnp.where(jnp.isfinite(x), x, -jnp.inf)
    total = jnp.minimum(_count(z > -jnp.inf), k)
    z -= _kth_largest(z, jnp.maximum(total, 1))
    # The second round finds the digits of the threshold that one number cannot hold.
    z = lax.fori_loop(0, 2, lambda _, z: z - _threshold(z, total), z)
    # With no more than one entry between them, the others' zeros and ones decide its value.
    weights = jnp.clip(z, 0, 1)
    weights = jnp.where(_count((z > 0) & (z < 1)) == 1, jnp.round(weights), weights)
    return nan_if_bad(weights, x, row_peak(x))


@_capped.defjvp
def _capped_jvp(k: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights = _project(primals[0], k)
    fixed = (weights == 0) | (weights == 1)
    free = jnp.where(fixed, 0, tangents[0])
    size = jnp.maximum(row_sum(jnp.where(fixed, 0, jnp.sign(weights))), 1)
    return weights, jnp.where(fixed, 0, free - row_sum(free) / size)


_project = jax.jit(keep_rule(_capped, (1,)), static_argnums=1)
