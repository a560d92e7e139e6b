"""The Fenchel-Young losses of sparsemax, entmax and normmax."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import as_float, is_float
from cvljax._core.tracing import keep_rule
from cvljax.simplex._entmax import alpha_per_row, entmax_rows
from cvljax.simplex._normmax import norm_entropy, norm_per_row, normmax_rows
from cvljax.simplex._rows import row_peak, row_sum, to_rows
from cvljax.simplex._tsallis import tsallis_entropy


class _Family(NamedTuple):
    per_row: Callable[[ArrayLike, Array, int], Array | float]
    mapping: Callable[[Array, Array | float], Array]
    entropy: Callable[[Array, Array | float], Array]


_ENTMAX = _Family(alpha_per_row, entmax_rows, tsallis_entropy)
_NORMMAX = _Family(norm_per_row, normmax_rows, norm_entropy)


def sparsemax_loss(
    scores: Float[ArrayLike, "*batch k"],
    labels: ArrayLike,
    *,
    where: Bool[ArrayLike, "..."] | None = None,
) -> Float[Array, "*batch"]:
    """The loss whose gradient is `sparsemax(scores) - target`; `entmax_loss` at alpha = 2.

    It is zero once the label's score leads by 1.

    Examples:
        >>> scores = jnp.array([[1.0, 0.5], [0.0, 2.0]])
        >>> sparsemax_loss(scores, jnp.array([0, -100])).tolist()
        [0.0625, 0.0]
    """
    return entmax_loss(scores, labels, 2.0, where=where)


def entmax_loss(
    scores: Float[ArrayLike, "*batch k"],
    labels: ArrayLike,
    alpha: Float[ArrayLike, "..."] = 1.5,
    *,
    where: Bool[ArrayLike, "..."] | None = None,
) -> Float[Array, "*batch"]:
    r"""The loss whose gradient is `entmax(scores, alpha) - target`.

    $$L(s, y) = (p - y)^\top s + H_\alpha(p) - H_\alpha(y), \quad p = \mathrm{entmax}_\alpha(s)$$

    At alpha = 1 it is the cross-entropy, or the KL divergence for soft labels. Its Hessian
    is the Jacobian of the mapping. Ignored and fully masked rows give zero loss and zero
    gradient. A label on a forbidden class gives `inf`, and one past the last class NaN.

    Args:
        scores: Shape `(*batch, k)`.
        labels: Integers of shape `(*batch)`, where a negative one is ignored; or
            distributions of shape `(*batch, k)`, where a row of zeros is ignored.
        alpha: As in `entmax`.
        where: Broadcasts to `scores`; false entries are padding, whatever they hold.

    Returns:
        One loss per row, shape `(*batch)`.

    References:
        Blondel, Martins and Niculae (2020), Learning with Fenchel-Young Losses,
        arXiv:1901.02324.
    """
    return _loss(_ENTMAX, scores, labels, alpha, where)


def normmax_loss(
    scores: Float[ArrayLike, "*batch k"],
    labels: ArrayLike,
    alpha: Float[ArrayLike, "..."] = 2.0,
    *,
    where: Bool[ArrayLike, "..."] | None = None,
) -> Float[Array, "*batch"]:
    r"""The loss whose gradient is `normmax(scores, alpha) - target`.

    It is `entmax_loss` with $H(p) = 1 - \|p\|_\alpha$, and is zero once the label's score leads
    by 1.

    Examples:
        >>> round(float(normmax_loss(jnp.array([1.0, 0.8, -1.0]), 0)), 3)
        0.2
    """
    return _loss(_NORMMAX, scores, labels, alpha, where)


def _loss(
    family: _Family, scores: ArrayLike, labels: ArrayLike, alpha: ArrayLike, where: ArrayLike | None
) -> Array:
    scores, labels = as_float(scores, "scores"), jnp.asarray(labels)
    rows = to_rows(scores, -1, where)
    alpha = family.per_row(alpha, rows, -1)
    if labels.shape == rows.shape:
        target = labels.astype(rows.dtype)
        if where is not None:
            target = jnp.where(jnp.asarray(where), target, 0)
        ignored = jnp.all(target == 0, axis=-1, keepdims=True)
        offset = -family.entropy(target, alpha)
    elif labels.shape == rows.shape[:-1] and not is_float(labels):
        labels = labels[..., None].astype(int)
        target = (labels == lax.broadcasted_iota(int, rows.shape, rows.ndim - 1)).astype(rows.dtype)
        ignored = labels < 0
        offset = jnp.where(labels >= rows.shape[-1], jnp.nan, 0).astype(rows.dtype)
    else:
        raise ValueError(
            f"labels must be integers of shape {rows.shape[:-1]} or distributions of shape "
            f"{rows.shape}, not {labels.dtype} of shape {labels.shape}."
        )
    ignored |= jnp.all(rows == -jnp.inf, axis=-1, keepdims=True)
    rows = jnp.where(ignored, 0, rows)
    # Centring keeps huge scores from cancelling, and changes neither loss nor gradient.
    rows -= lax.stop_gradient(row_peak(rows))
    if isinstance(alpha, float):
        best = _jit_fixed(family, rows, alpha)
    else:
        best = _jit_learned(family, rows, alpha)
    on_target = row_sum(target * jnp.where((target == 0) & (rows == -jnp.inf), 0, rows))
    return jnp.where(ignored, 0, best - on_target + offset)[..., 0].astype(scores.dtype)


def _objective(family: _Family, probs: Array, rows: Array, alpha: Array | float) -> Array:
    return row_sum(probs * jnp.where(probs == 0, 0, rows)) + family.entropy(probs, alpha)


def _maximum(family: _Family, rows: Array, alpha: Array | float) -> Array:
    """The largest value of p.s + H(p) over the simplex."""
    return _objective(family, family.mapping(rows, alpha), rows, alpha)


# At a maximum the change of p has no first-order effect, so these rules hold it fixed. Unlike
# stop_gradient they leave p differentiable, which is what gives the Hessian.
_fixed_maximum = jax.custom_jvp(_maximum, nondiff_argnums=(0, 2))
_learned_maximum = jax.custom_jvp(_maximum, nondiff_argnums=(0,))


@_fixed_maximum.defjvp
def _fixed_jvp(
    family: _Family, alpha: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    probs = family.mapping(primals[0], alpha)
    value, tangent = jax.jvp(lambda x: _objective(family, probs, x, alpha), primals, tangents)
    return value, tangent


@_learned_maximum.defjvp
def _learned_jvp(
    family: _Family, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    probs = family.mapping(*primals)
    value, tangent = jax.jvp(lambda *args: _objective(family, probs, *args), primals, tangents)
    return value, tangent


_jit_fixed = jax.jit(keep_rule(_fixed_maximum, (0, 2)), static_argnums=(0, 2))
_jit_learned = jax.jit(keep_rule(_learned_maximum, (0,)), static_argnums=0)
