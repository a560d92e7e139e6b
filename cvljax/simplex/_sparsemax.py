"""Sparsemax, the projection onto the simplex."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import as_float
from cvljax._core.tracing import keep_rule
from cvljax.simplex._rows import row_sum, spread_sum, to_rows
from cvljax.simplex._threshold import Solution, solve_polynomial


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


@jax.custom_jvp
def _project(x: Array, start: Solution | None = None) -> Array:
    return solve_polynomial(x, 1, start)


@_project.defjvp
def _project_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    probs = project(*primals)
    # Select rather than multiply: a cotangent may be infinite where the probability is zero.
    inside = jnp.where(probs == 0, 0, tangents[0])
    # No probability is above 1, so this counts the support, and faster than signs would.
    size = row_sum(jnp.ceil(lax.stop_gradient(probs)))
    return probs, jnp.where(probs == 0, 0, inside - spread_sum(inside, 1 / jnp.maximum(size, 1)))


project = jax.jit(keep_rule(_project))
