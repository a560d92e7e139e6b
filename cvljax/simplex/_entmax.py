"""Entmax for any alpha >= 1, with derivatives in the scores and in alpha."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import as_float, broadcast, check_range
from cvljax._core.tracing import keep_rule, vary, varying_axes
from cvljax.simplex._entmax_solve import rise_to_root, solve_gentle, solve_steep
from cvljax.simplex._rows import nan_if_bad, normalise, row_peak, row_sum, spread_sum, to_rows
from cvljax.simplex._sparsemax import project
from cvljax.simplex._threshold import find_threshold, solve_polynomial
from cvljax.simplex._tsallis import alpha_shift, log_on_support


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


def entmax_rows(rows: Array, alpha: Array | float, start: Any = None) -> Array:
    """`start`, from `entmax_threshold` on the same arguments, saves the search."""
    probs: Array
    if not isinstance(alpha, float):
        probs = _jit_learned(*vary((rows, alpha, start), varying_axes((rows, alpha))))
    elif alpha == 2:
        probs = project(rows, start)
    else:
        probs = _jit_fixed(rows, alpha, start)
    return probs


def entmax_threshold(rows: Array, alpha: Array | float) -> Any:
    """A few numbers per row, to keep for a backward pass that computes the scores again."""
    rows = lax.stop_gradient(rows)
    if not isinstance(alpha, float):
        rows, alpha = vary((rows, lax.stop_gradient(alpha)), varying_axes((rows, alpha)))
        return rise_to_root(rows - row_peak(rows), jnp.minimum(alpha - 1, 1))[0]
    if alpha in (1.5, 2):
        return find_threshold(rows, round(1 / (alpha - 1)))[0]
    return rise_to_root(rows - row_peak(rows), alpha - 1)[0] if 1 < alpha < 2 else None


@jax.custom_jvp
def _root(probs: Array) -> Array:
    """The square root, with a derivative of zero outside the support."""
    return jnp.sqrt(probs)


@_root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = _root(*primals)
    return root, jnp.where(root == 0, 0, tangents[0] / jnp.where(root == 0, 1, 2 * root))


def _steepest(probs: Array, alpha: Array | float) -> Array:
    """The least likely class of the support where alpha is above 2, and elsewhere no class."""
    none = jnp.full_like(probs[..., :1], probs.shape[-1], jnp.int32)

    def find() -> Array:
        index = jnp.argmin(jnp.where(probs == 0, 2, probs), axis=-1, keepdims=True)
        return jnp.maximum(index.astype(jnp.int32), (alpha <= 2) * none)

    index: Array = lax.cond(jnp.any(alpha > 2), find, lambda: none)
    return index


def _apply_jacobian(probs: Array, alpha: Array | float, tangent: Array) -> Array:
    """(diag(s) - s s^T / sum(s)) times `tangent`, where s = p^(2 - alpha) on the support."""
    outside = probs == 0
    tangent = jnp.where(outside, 0, tangent)
    log_slopes = jnp.where(outside, -jnp.inf, (2 - alpha) * log_on_support(probs))
    if isinstance(alpha, float) and alpha <= 2:
        slopes = probs if alpha == 1 else _root(probs) if alpha == 1.5 else jnp.exp(log_slopes)
        mean = spread_sum(slopes * tangent, normalise(jnp.ones((), probs.dtype), row_sum(slopes)))
        return jnp.where(outside, 0, slopes * (tangent - mean))
    # Above 2, the steepest slope may dwarf the rest or overflow. A shift of the tangent
    # changes nothing, so shift that class's term to zero, and leave its slope out.
    index = _steepest(lax.stop_gradient(probs), lax.stop_gradient(alpha))
    steepest = lax.broadcasted_iota(index.dtype, probs.shape, probs.ndim - 1) == index
    tangent = jnp.where(outside, 0, tangent - spread_sum(jnp.where(steepest, tangent, 0)))
    slopes = jnp.exp(jnp.where(steepest, -jnp.inf, log_slopes))
    least = jnp.take_along_axis(probs, index, -1, fill_value=0)
    # The sum of the slopes is counted in units of the steepest.
    unit = jnp.exp((alpha - 2) * log_on_support(least))
    total = (least > 0) + unit * row_sum(slopes)
    mean = spread_sum(slopes * tangent, normalise(jnp.ones((), probs.dtype), total))
    return jnp.where(outside, 0, jnp.where(steepest, -mean, slopes * (tangent - unit * mean)))


def _normalised(weights: Array, rows: Array) -> Array:
    return normalise(weights, nan_if_bad(row_sum(weights), rows, row_peak(rows)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _fixed(rows: Array, alpha: float, start: Any) -> Array:
    if alpha == 1.5:
        return solve_polynomial(rows, 2, start)
    z, a = rows - row_peak(rows), alpha - 1
    return _normalised(solve_gentle(z, a, start) if a <= 1 else solve_steep(z, a), rows)


@_fixed.defjvp
def _fixed_jvp(alpha: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    probs = _jit_fixed(primals[0], alpha, primals[1])
    return probs, _apply_jacobian(probs, alpha, tangents[0])


@jax.custom_jvp
def _learned(rows: Array, alpha: Array, start: Array | None) -> Array:
    z, a = rows - row_peak(rows), alpha - 1
    gentle = solve_gentle(z, jnp.minimum(a, 1), start)
    weights: Array = lax.cond(
        jnp.any(a > 1),
        lambda: jnp.where(a > 1, solve_steep(z, jnp.maximum(a, 1)), gentle),
        lambda: gentle,
    )
    return _normalised(weights, rows)


@_learned.defjvp
def _learned_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    probs, alpha = _jit_learned(*primals), primals[1]
    shift = alpha_shift(log_on_support(probs), alpha - 1)
    return probs, _apply_jacobian(probs, alpha, tangents[0] + shift * tangents[1])


_jit_fixed = jax.jit(keep_rule(_fixed, (1,)), static_argnums=1)
_jit_learned = jax.jit(keep_rule(_learned))
