"""Ways to combine a model's logits with those of a head that sees the question alone.

They intervene on nothing, so they are plain functions, for any loss and any training loop. A logit
of `-inf` forbids its answer: it stays `-inf`, with zero gradient.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from cvljax._core.arrays import as_float, broadcast, check_positive, check_range, widen


def _checked(logits: ArrayLike, **others: ArrayLike) -> tuple[Any, list[Array]]:
    """The dtype of the result, and all the arrays in the dtype to compute in."""
    arrays = [own := as_float(logits, "logits")]
    if not own.ndim:
        raise ValueError("logits must have shape (..., answers), not ().")
    for name, value in others.items():
        arrays.append(other := as_float(value, name))
        if other.shape != own.shape:
            raise ValueError(f"{name} has shape {other.shape}, but logits has {own.shape}.")
    return own.dtype, list(map(widen, arrays))


def _log_prior(question_logits: Array, floor: float, sigmoid: bool) -> Array:
    """The smoothed and frozen log-probabilities, or under sigmoids the log-odds."""
    check_positive(floor, "floor")
    scores = lax.stop_gradient(question_logits)
    if sigmoid:
        return jnp.log(jax.nn.sigmoid(scores) + floor) - jnp.log(jax.nn.sigmoid(-scores) + floor)
    return jnp.log(jax.nn.softmax(scores, where=scores != -jnp.inf) + floor)


def _finite(logits: Array) -> Array:
    return jnp.where(logits == -jnp.inf, 0, logits)


def _forbid(result: Array, logits: Array, dtype: Any) -> Array:
    return jnp.where(logits == -jnp.inf, -jnp.inf, result).astype(dtype)


def _log_softmax(scores: Array, allowed: Array) -> tuple[Array, Array]:
    """The probabilities and their logs, both zero where an answer is not allowed."""
    safe = allowed | ~allowed.any(-1, keepdims=True)
    scores = jnp.where(safe, jnp.where(allowed, scores, 0), -jnp.inf)
    probs, logs = jax.nn.softmax(scores), jax.nn.log_softmax(scores)
    return jnp.where(allowed, probs, 0), jnp.where(allowed, logs, 0)


def product_of_experts(
    logits: Float[ArrayLike, "*batch answers"],
    question_logits: Float[ArrayLike, "*batch answers"],
    strength: float = 1.0,
    *,
    floor: float = 0.05,
    sigmoid: bool = False,
) -> Float[Array, "*batch answers"]:
    r"""The logits to train on, so that the model learns only what the question does not give.

    $$p'(a) \propto p(a \mid q, v) \, (p(a \mid q) + \text{floor})^s$$

    Predict with `logits` alone. No gradient reaches `question_logits`, so give that head a loss
    of its own, or pass the logs of the answers' frequencies for each type of question.

    Args:
        logits: The model's.
        question_logits: Those of a head that sees only the question.
        strength: s. The paper has 1, and 0 is ordinary training.
        floor: Without it the head alone would rule out the answers that never suit a question,
            and the model would give them once the head is gone.
        sigmoid: Whether each answer is its own yes or no, rather than one of a softmax.

    Examples:
        >>> joint = product_of_experts(jnp.zeros(2), jnp.array([0.0, -jnp.inf]), floor=0.5)
        >>> [round(p, 3) for p in jax.nn.softmax(joint).tolist()]
        [0.75, 0.25]

    References:
        Clark et al. (2019), Don't Take the Easy Way Out: Ensemble Based Methods for Avoiding
        Known Dataset Biases, arXiv:1909.03683.
    """
    check_range(strength, "strength", 0)
    dtype, (own, question) = _checked(logits, question_logits=question_logits)
    return _forbid(own + strength * _log_prior(question, floor, sigmoid), own, dtype)


def learned_mixin(
    logits: Float[ArrayLike, "*batch answers"],
    question_logits: Float[ArrayLike, "*batch answers"],
    power: Float[ArrayLike, "*batch"],
    *,
    floor: float = 0.05,
    sigmoid: bool = False,
) -> tuple[Float[Array, "*batch answers"], Float[Array, "*batch"]]:
    r"""LMH: `product_of_experts` with a power g for each example, and the entropy to penalise.

    $$p'(a) \propto p(a \mid q, v) \, b(a), \quad b(a) \propto (p(a \mid q) + \text{floor})^g$$

    Train on the loss of p' plus a weight times the entropy of b, which keeps g from falling to 0.
    Under a softmax that penalty can raise g without end, as the model learns to cancel b, and the
    model alone then avoids the usual answers. So bound g, or keep the weight very small.

    Args:
        logits: The model's.
        question_logits: As in `product_of_experts`.
        power: g, which is not negative. The paper has the softplus of a linear layer on the
            model's last hidden state.
        floor: As in `product_of_experts`.
        sigmoid: As in `product_of_experts`. The entropy is then the mean of the answers' own.

    Returns:
        The logits of p', and the entropy of b in nats.

    References:
        Clark et al. (2019), as for `product_of_experts`.
    """
    dtype, (own, question) = _checked(logits, question_logits=question_logits)
    power = broadcast(as_float(power, "power"), own.shape[:-1], "power").astype(own.dtype)
    bias, allowed = _log_prior(question, floor, sigmoid) * power[..., None], own != -jnp.inf
    if sigmoid:
        pairs = jnp.stack([bias, jnp.zeros_like(bias)], axis=-1)
        probs, logs = _log_softmax(pairs, allowed[..., None])
        count = jnp.maximum(allowed.sum(-1, dtype=own.dtype), 1)
        entropy = -jnp.sum(probs * logs, axis=-1).sum(-1) / count
    else:
        probs, logs = _log_softmax(bias, allowed)
        entropy = -jnp.sum(probs * logs, axis=-1)
    return _forbid(own + bias, own, dtype), entropy.astype(dtype)


def rubi(
    logits: Float[ArrayLike, "*batch answers"],
    question_logits: Float[ArrayLike, "*batch answers"],
) -> Float[Array, "*batch answers"]:
    r"""RUBi: the logits to train on, $z \, \sigma(z_q)$. Predict with `logits` alone.

    The gradient reaches both arguments. The paper stops it at the head's input, and adds a loss on
    a further linear layer of `question_logits`.

    Examples:
        >>> rubi(jnp.array([4.0, -2.0]), jnp.zeros(2)).tolist()
        [2.0, -1.0]

    References:
        Cadene et al. (2019), RUBi: Reducing Unimodal Biases for Visual Question Answering,
        arXiv:1906.10169.
    """
    dtype, (own, question) = _checked(logits, question_logits=question_logits)
    return _forbid(_finite(own) * jax.nn.sigmoid(question), own, dtype)


def cf_vqa(
    logits: Float[ArrayLike, "*batch answers"],
    question_logits: Float[ArrayLike, "*batch answers"],
    image_logits: Float[ArrayLike, "*batch answers"],
    constant: Float[ArrayLike, ""],
    strength: float = 1.0,
) -> tuple[Float[Array, "*batch answers"], Float[Array, "*batch answers"], Float[Array, "*batch"]]:
    r"""CF-VQA with the SUM fusion: train three branches as one, and predict without the question's.

    $$z_\text{total} = \log \sigma(z + z_q + z_v), \quad
      z_\text{direct} = \log \sigma(c + z_q + c)$$

    Train on the softmax cross-entropy of the total, plus `calibration`, plus a cross-entropy for
    each head. As in `rubi`, stop the gradient at the heads' inputs. Prediction needs the heads too.

    Args:
        logits: The model's.
        question_logits: Those of a head that sees only the question.
        image_logits: Those of a head that sees only the image.
        constant: c, a learned scalar that stands for a branch without its input. Start it at 0.
        strength: The share of the direct effect that is subtracted. The paper has 1.

    Returns:
        `total`, the logits to train on; `debiased`, the total less the direct effect, to predict
        with; and `calibration`, the cross-entropy of the direct effect's softmax against the
        total's, whose gradient reaches only `constant`.

    References:
        Niu et al. (2021), Counterfactual VQA: A Cause-Effect Look at Language Bias,
        arXiv:2006.04315.
    """
    check_range(strength, "strength", 0)
    heads = {"question_logits": question_logits, "image_logits": image_logits}
    dtype, (own, question, image) = _checked(logits, **heads)
    blank = 2 * broadcast(as_float(constant, "constant"), (), "constant").astype(own.dtype)
    joined, question = own + question + image, _finite(question)
    total, allowed = jax.nn.log_sigmoid(_finite(joined)), joined != -jnp.inf
    debiased = total - strength * jax.nn.log_sigmoid(question + blank)
    wanted, _ = _log_softmax(lax.stop_gradient(total), allowed)
    _, direct = _log_softmax(jax.nn.log_sigmoid(lax.stop_gradient(question) + blank), allowed)
    calibration = -jnp.sum(wanted * direct, axis=-1).astype(dtype)
    return _forbid(total, joined, dtype), _forbid(debiased, joined, dtype), calibration


def subtract_prior(
    logits: Float[ArrayLike, "*batch answers"],
    question_logits: Float[ArrayLike, "*batch answers"],
    strength: float = 0.5,
    *,
    floor: float = 0.02,
    sigmoid: bool = False,
) -> Float[Array, "*batch answers"]:
    r"""The logits to predict with, for a model that was trained as usual. It needs no retraining.

    $$p'(a) \propto p(a \mid q, v) \, / \, (p(a \mid q) + \text{floor})^s$$

    Args:
        logits: The model's.
        question_logits: The prior: a question-only head's logits, or those of the model's own
            mean prediction for this question over other images. It gets no gradient.
        strength: s. At 1 the prior is all but removed, and at 0 nothing changes.
        floor: Keeps an answer that never suits the question from winning by its rarity.
        sigmoid: Whether each answer is its own yes or no, rather than one of a softmax.

    Examples:
        >>> seen, prior = jnp.log(jnp.array([[0.6, 0.4], [0.9, 0.1]]))
        >>> int(subtract_prior(seen, prior).argmax())
        1
    """
    check_range(strength, "strength", 0)
    dtype, (own, question) = _checked(logits, question_logits=question_logits)
    return _forbid(own - strength * _log_prior(question, floor, sigmoid), own, dtype)
