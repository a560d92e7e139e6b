"""Sparsemax by Newton's method on the threshold, with no sort."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._arrays import as_float, epsilon
from cvljax.simplex._rows import nan_if_bad, normalise, row_peak, row_sum, to_rows

# Rows this wide first solve the problem on the maxima of groups of scores.
_COARSEN_FROM = 128
_GROUP = 8


def sparsemax(
    scores: Float[ArrayLike, "..."], axis: int = -1, where: Bool[ArrayLike, "..."] | None = None
) -> Float[Array, "..."]:
    r"""Project scores onto the simplex: a drop-in for `jax.nn.softmax` with exact zeros.

    $$\operatorname{sparsemax}(s) = \arg\min_{p \in \Delta} \|p - s\|^2 = [s - \tau]_+$$

    A score of `-inf` forbids its class. A fully masked row gives zeros with zero gradient,
    and a row that holds NaN or `+inf` gives NaN. Once one score leads by 1 the output is
    one-hot and its gradient is zero; `sparsemax_loss` still has a gradient there.

    Args:
        scores: Any shape.
        axis: The axis of the classes.
        where: Broadcasts to `scores`; false entries are padding, whatever they hold.

    Returns:
        Probabilities with the shape and floating-point type of `scores`.

    Examples:
        >>> sparsemax(jnp.array([1.0, 0.5, -1.0])).tolist()
        [0.75, 0.25, 0.0]

    References:
        Martins and Astudillo (2016), From Softmax to Sparsemax, arXiv:1602.02068.
    """
    scores = as_float(scores, "scores")
    probs = project(to_rows(scores, axis, where))
    return jnp.moveaxis(probs, -1, axis).astype(scores.dtype)


def _group_maxima(x: Array) -> Array:
    width = x.shape[-1] // _GROUP
    # Strided groups reduce as whole vectors, and split up runs of similar neighbours.
    maxima = x[..., : _GROUP * width].reshape(*x.shape[:-1], _GROUP, width).max(axis=-2)
    return jnp.concatenate([maxima, x[..., _GROUP * width :]], axis=-1)


def _threshold(x: Array) -> tuple[Array, Array, Array]:
    """Each row's peak, its threshold relative to the peak, and the mass above that."""
    if x.shape[-1] >= _COARSEN_FROM:
        # A subset's threshold is a lower bound, and exact if the subset holds the support.
        peak, tau, _ = _threshold(_group_maxima(x))
    else:
        peak = row_peak(x)
        tau = jnp.full_like(peak, -1)
    tolerance = 4 * epsilon(x.dtype)

    def mass_above(tau: Array) -> Array:
        return row_sum(jnp.maximum(x - peak - tau, 0))

    def newton(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tau, mass, active = carry
        count = row_sum((x - peak > tau).astype(x.dtype))
        proposal = tau + (mass - 1) / jnp.maximum(count, 1)
        # Many classes within one rounding step of the threshold must not stall it.
        proposal = jnp.where(mass > 1, jnp.maximum(proposal, jnp.nextafter(tau, 0)), proposal)
        new_mass = mass_above(proposal)
        # The error falls strictly or the row stops, so rounding and NaN cannot cycle.
        better = active & (jnp.abs(new_mass - 1) < jnp.abs(mass - 1))
        tau, mass = jnp.where(better, proposal, tau), jnp.where(better, new_mass, mass)
        return tau, mass, better & (jnp.abs(mass - 1) > tolerance)

    mass = mass_above(tau)
    start = (tau, mass, jnp.abs(mass - 1) > tolerance)
    tau, mass, _ = lax.while_loop(lambda carry: jnp.any(carry[2]), newton, start)
    return peak, tau, mass


@jax.custom_jvp
def _project(x: Array) -> Array:
    peak, tau, mass = _threshold(x)
    return normalise(jnp.maximum(x - peak - tau, 0), nan_if_bad(mass, x, peak))


@_project.defjvp
def _project_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    probs = _project(*primals)
    # Select rather than multiply: a cotangent may be infinite where the probability is zero.
    inside = jnp.where(probs == 0, 0, tangents[0])
    size = jnp.maximum(row_sum(jnp.sign(probs)), 1)
    return probs, jnp.where(probs == 0, 0, inside - row_sum(inside) / size)


project = jax.jit(_project)
