"""Entmax for any alpha >= 1, with derivatives in the scores and in alpha."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._arrays import as_float, broadcast, check_range
from cvljax._tracing import vary, varying_axes
from cvljax.simplex._entmax_solve import solve_gentle, solve_steep
from cvljax.simplex._rows import nan_if_bad, normalise, row_peak, row_sum, to_rows
from cvljax.simplex._sparsemax import project
from cvljax.simplex._tsallis import bend, log_on_support


def entmax(
    scores: Float[ArrayLike, "..."],
    alpha: Float[ArrayLike, "..."] = 1.5,
    axis: int = -1,
    where: Bool[ArrayLike, "..."] | None = None,
) -> Float[Array, "..."]:
    r"""Map scores to the simplex, from softmax (alpha = 1) to sparsemax (2) and beyond.

    $$\arg\max_{p \in \Delta} p^\top s + \frac{1 - \sum_i p_i^\alpha}{\alpha (\alpha - 1)}$$

    Masks and bad numbers are treated as in `sparsemax`.

    Args:
        scores: Any shape.
        alpha: At least 1; a scalar, or an array that broadcasts to `scores` with length 1
            along `axis` (one value per attention head, say). It may be traced and learned.
            A known value below 1 is an error. A traced one acts as 1 and gets no gradient,
            so learn it as `1 + jax.nn.softplus(w)` or `1 + jax.nn.sigmoid(w)`.
        axis: The axis of the classes.
        where: Broadcasts to `scores`; false entries are padding, whatever they hold.

    Returns:
        Probabilities with the shape and floating-point type of `scores`.

    Examples:
        >>> [round(p, 3) for p in entmax(jnp.array([1.0, 0.5, -2.0])).tolist()]
        [0.674, 0.326, 0.0]

    References:
        Peters, Niculae and Martins (2019), Sparse Sequence-to-Sequence Models,
        arXiv:1905.05702.
    """
    scores = as_float(scores, "scores")
    rows = to_rows(scores, axis, where)
    probs = entmax_rows(rows, alpha_per_row(alpha, rows, axis))
    return jnp.moveaxis(probs, -1, axis).astype(scores.dtype)


def alpha_per_row(alpha: ArrayLike, rows: Array, axis: int) -> Array | float:
    """A Python number as a float, which selects a specialised path; else one value per row."""
    check_range(alpha, "alpha", 1)
    if isinstance(alpha, int | float):
        return float(alpha)
    shape = list(rows.shape[:-1])
    shape.insert(axis % rows.ndim, 1)
    alpha = jnp.moveaxis(broadcast(alpha, tuple(shape), "alpha"), axis, -1).astype(rows.dtype)
    return jnp.where(alpha < 1, 1, alpha)


def entmax_rows(rows: Array, alpha: Array | float) -> Array:
    probs: Array
    if not isinstance(alpha, float):
        probs = _jit_learned(*vary((rows, alpha), varying_axes((rows, alpha))))
    elif alpha == 2:
        probs = project(rows)
    else:
        probs = _jit_fixed(rows, alpha)
    return probs


def _apply_jacobian(probs: Array, alpha: Array | float, tangent: Array) -> Array:
    """(diag(s) - s s^T / sum(s)) times `tangent`, where s = p^(2 - alpha) on the support."""
    outside = probs == 0
    tangent = jnp.where(outside, 0, tangent)
    if isinstance(alpha, float) and alpha == 1.5:
        slopes = jnp.where(outside, 0, jnp.sqrt(jnp.where(outside, 1, probs)))
        shares = normalise(slopes, row_sum(slopes))
    else:
        log_slopes = jnp.where(outside, -jnp.inf, (2 - alpha) * log_on_support(probs))
        shares = jnp.exp(log_slopes - lax.stop_gradient(row_peak(log_slopes)))
        shares = normalise(shares, row_sum(shares))
        if not isinstance(alpha, float) or alpha > 2:
            # The steepest slope may dwarf the rest or overflow. A shift of the tangent
            # changes nothing, so shift that class's term to zero.
            steepest = jax.nn.one_hot(jnp.argmax(shares, axis=-1), probs.shape[-1], dtype=bool)
            tangent = jnp.where(outside, 0, tangent - row_sum(jnp.where(steepest, tangent, 0)))
            log_slopes = jnp.where(steepest, -jnp.inf, log_slopes)
        slopes = jnp.exp(log_slopes)
    scaled = slopes * tangent
    return jnp.where(outside, 0, scaled - shares * row_sum(scaled))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _fixed(rows: Array, alpha: float) -> Array:
    solve = solve_gentle if alpha <= 2 else solve_steep
    peak = row_peak(rows)
    return nan_if_bad(solve(rows - peak, alpha - 1), rows, peak)


@_fixed.defjvp
def _fixed_jvp(alpha: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    probs = _fixed(primals[0], alpha)
    return probs, _apply_jacobian(probs, alpha, tangents[0])


@jax.custom_jvp
def _learned(rows: Array, alpha: Array) -> Array:
    peak = row_peak(rows)
    z, a = rows - peak, alpha - 1
    gentle = solve_gentle(z, jnp.minimum(a, 1))
    probs: Array = lax.cond(
        jnp.any(a > 1),
        lambda: jnp.where(a > 1, solve_steep(z, jnp.maximum(a, 1)), gentle),
        lambda: gentle,
    )
    return nan_if_bad(probs, rows, peak)


@_learned.defjvp
def _learned_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    probs, alpha = _learned(*primals), primals[1]
    a, log_p = alpha - 1, log_on_support(probs)
    y = a * log_p
    # Raising alpha acts like this change of the scores. The two forms differ by a constant,
    # which the Jacobian ignores, and each is free of cancellation on its own side.
    shift = jnp.where(a > 1, jnp.exp(y) * (1 - y) / jnp.maximum(a, 1) ** 2, log_p**2 * bend(y))
    return probs, _apply_jacobian(probs, alpha, tangents[0] + shift * tangents[1])


_jit_fixed = jax.jit(_fixed, static_argnums=1)
_jit_learned = jax.jit(_learned)
