"""Eq. 4: the counterfactual risk and its clipped weights."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import as_float, as_mask, broadcast, widen


def check_clip(clip: float) -> None:
    if not isinstance(clip, jax.core.Tracer) and not clip > 0:
        raise ValueError(f"clip must be positive, not {clip}.")


def importance_weight(
    log_p: Float[ArrayLike, "*batch"],
    log_p_counterfactual: Float[ArrayLike, "*batch"],
    clip: float,
) -> Float[Array, "*batch"]:
    r"""How much likelier the observed answer is without the intervention (Eq. 4).

    $$\omega = \min\left(M, \frac{p(a \mid q, v)}{p(a \mid \tilde q, \tilde v)}\right)$$

    It never overflows, and two probabilities of zero count as equal. It is differentiable
    below the clip; wrap it in `jax.lax.stop_gradient` to freeze it, as `make_loss` does.

    Args:
        log_p: The log-probability of each observed answer on the factual input.
        log_p_counterfactual: The same on the counterfactual input.
        clip: M, the largest weight; positive.

    Examples:
        >>> importance_weight(jnp.array([-1.0, 0.0]), jnp.array([-1.0, -500.0]), 10.0).tolist()
        [1.0, 10.0]
    """
    factual = as_float(log_p, "log_p")
    other = as_float(log_p_counterfactual, "log_p_counterfactual")
    if factual.shape != other.shape:
        raise ValueError(
            f"log_p_counterfactual has shape {other.shape}, but log_p has {factual.shape}."
        )
    check_clip(clip)
    impossible = (factual == -jnp.inf) & (other == -jnp.inf)
    log_ratio = jnp.where(impossible, 0, widen(factual) - widen(other))
    clipped = log_ratio >= jnp.log(clip)
    weight = jnp.where(clipped, clip, jnp.exp(jnp.where(clipped, 0, log_ratio)))
    return weight.astype(jnp.result_type(factual, other))


def risk(
    losses: Float[ArrayLike, "batch"],
    weights: Float[ArrayLike, "batch"] = 1.0,
    *,
    where: Bool[ArrayLike, "batch"] | None = None,
    axis_name: Hashable | None = None,
) -> Float[Array, ""]:
    r"""The weighted mean loss (Eq. 4), $\frac1n \sum_i \ell_i \omega_i$.

    Args:
        losses: The loss of each example on its factual input.
        weights: From `importance_weight`.
        where: False for padding, which is left out of the sum and of n.
        axis_name: The device axis to average over, under `pmap` or `shard_map`.

    Examples:
        >>> float(risk(jnp.array([1.0, 2.0]), jnp.array([3.0, 1.0])))
        2.5
    """
    losses = as_float(losses, "losses")
    weights = broadcast(weights, losses.shape, "weights")
    real = as_mask(True if where is None else where, losses.shape, "where")
    terms = jnp.where(real, widen(losses), 0) * jnp.where(real, weights, 0)
    totals = jnp.stack([jnp.sum(terms), jnp.sum(real, dtype=terms.dtype)])
    if axis_name is not None:
        totals = lax.psum(totals, axis_name)
    return (totals[0] / jnp.maximum(totals[1], 1)).astype(losses.dtype)
