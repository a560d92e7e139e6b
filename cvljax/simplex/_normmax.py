"""Normmax, which is an entmax raised to a power."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import as_float
from cvljax.simplex._entmax import alpha_per_row, entmax_rows
from cvljax.simplex._rows import normalise, row_peak, row_sum, to_rows
from cvljax.simplex._tsallis import log_on_support


def normmax(
    scores: Float[ArrayLike, "..."],
    alpha: Float[ArrayLike, "..."] = 2.0,
    axis: int = -1,
    where: Bool[ArrayLike, "..."] | None = None,
) -> Float[Array, "..."]:
    r"""Map scores to sparse probabilities that are the more even, the larger alpha is.

    $$\arg\max_{p \in \Delta} p^\top s - \|p\|_\alpha$$

    Masks and bad numbers are treated as in `sparsemax`.

    Args:
        scores: Any shape.
        alpha: Above 1, and shaped as for `entmax`. It may be traced and learned; a traced value
            that is not above 1 gives NaN.
        axis: The axis of the classes.
        where: Broadcasts to `scores`; false entries are padding, whatever they hold.

    Returns:
        Probabilities with the shape and dtype of `scores`.

    Examples:
        >>> [round(p, 3) for p in normmax(jnp.array([1.0, 0.8, -1.0])).tolist()]
        [0.571, 0.429, 0.0]

    References:
        Blondel, Martins and Niculae (2020), Learning with Fenchel-Young Losses,
        arXiv:1901.02324.
    """
    scores = as_float(scores, "scores")
    rows = to_rows(scores, axis, where)
    probs = normmax_rows(rows, norm_per_row(alpha, rows, axis))
    return jnp.moveaxis(probs, -1, axis).astype(scores.dtype)


def norm_per_row(alpha: ArrayLike, rows: Array, axis: int) -> Array | float:
    if not isinstance(alpha, jax.core.Tracer) and not np.all(np.asarray(alpha) > 1):
        raise ValueError(f"alpha must be above 1, not {alpha}.")
    alpha = alpha_per_row(alpha, rows, axis)
    return alpha if isinstance(alpha, float) else jnp.where(alpha > 1, alpha, jnp.nan)


def _power(probs: Array, exponent: Array | float) -> Array:
    return jnp.where(probs == 0, 0, jnp.exp(exponent * log_on_support(probs)))


def normmax_rows(rows: Array, alpha: Array | float) -> Array:
    # At the optimum p is proportional to [s - tau]^(1 / (alpha - 1)), and the same margins to the
    # power 1 / a sum to 1, as an entmax's do.
    a = 1 - 1 / alpha
    hidden = rows == -jnp.inf
    centred = jnp.where(hidden, 0, rows - lax.stop_gradient(row_peak(rows)))
    # A class more than 1 behind has no weight, and could overflow in the division.
    scaled = jnp.where(hidden, -jnp.inf, jnp.maximum(centred, -2) / a)
    weights = _power(entmax_rows(scaled, 1 + a), 1 / alpha)
    return normalise(weights, row_sum(weights))


def norm_entropy(probs: Array, alpha: Array | float) -> Array:
    """1 - |p|_alpha per row."""
    peak = lax.stop_gradient(row_peak(probs))
    return 1 - peak * _power(row_sum(_power(normalise(probs, peak), alpha)), 1 / alpha)
