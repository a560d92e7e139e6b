"""Theorem 4, Lemma 5 and Eq. 6."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from cvljax._core.arrays import as_float, broadcast, check_positive, check_range, widen

_FEWEST = 16


def risk_bound(
    losses: Float[ArrayLike, "*batch n"],
    weights: Float[ArrayLike, "*batch n"],
    clip: float,
    *,
    log_cover: float = 0.0,
    failure: float = 0.05,
) -> Float[Array, "*batch"]:
    r"""An upper bound on the true risk, from a sample's weighted losses (Theorem 4).

    $$R \le \hat R + \sqrt{18 \hat V Q / n} + 15 M Q / (n - 1),
      \quad Q = \log(10 N / \gamma)$$

    $\hat R$ and $\hat V$ are the mean and the sample variance of loss times weight. The theorem
    needs losses in [0, 1], so the result is NaN for a sample with any other, or with a
    negative weight.

    Args:
        losses: At least 16 independent losses along the last axis.
        weights: Their importance weights, which are clipped here too.
        clip: M, the largest weight.
        log_cover: log N, for a cover of the model class by N models; 0 for one fixed model.
        failure: The probability, gamma, with which the bound may fail.

    Examples:
        >>> round(float(risk_bound(jnp.full(1001, 0.25), 1.0, 1.0, failure=0.1)), 3)
        0.319
    """
    losses = as_float(losses, "losses")
    if not losses.ndim or losses.shape[-1] < _FEWEST:
        raise ValueError(f"losses needs {_FEWEST} or more on its last axis, not {losses.shape}.")
    weights, count = broadcast(weights, losses.shape, "weights"), losses.shape[-1]
    check_positive(clip, "clip")
    check_range(log_cover, "log_cover", 0)
    check_positive(failure, "failure")
    check_range(failure, "failure", 0, 1)
    terms = widen(losses) * jnp.minimum(weights, clip)
    variance, q = jnp.var(terms, axis=-1, ddof=1), jnp.log(10 / failure) + log_cover
    # The root has no slope at zero.
    spread = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
    bound = terms.mean(-1) + spread * jnp.sqrt(18 * q / count) + 15 * clip * q / (count - 1)
    applies = jnp.all((losses >= 0) & (losses <= 1) & (weights >= 0), axis=-1)
    return jnp.where(applies, bound, jnp.nan).astype(losses.dtype)


def likelihood_bound(
    log_answer: Float[ArrayLike, "*batch n"],
    log_inputs: Float[ArrayLike, "*batch m"],
    prior: Float[ArrayLike, "*batch m"] | None = None,
    *,
    data: Float[ArrayLike, "*batch n"] | None = None,
    proposal: Float[ArrayLike, "*batch m"] | None = None,
) -> Float[Array, "*batch"]:
    r"""A lower bound on the log-probability of a counterfactual and its answer.

    Without `proposal` it is Lemma 5, where r is the prior. With one it is Eq. 6, whose second
    part is tight when r is the posterior of u.

    $$\log p(a, \tilde x) \ge E_x[\log p_x(a \mid \tilde x)]
      + E_{u \sim r}[\log p(\tilde x \mid u)] - KL(r \,\|\, p)$$

    Args:
        log_answer: The answer's log-probability under the intervention on each of n examples.
        log_inputs: The counterfactual input's log-probability under each of m values of u.
        prior: The probabilities of those values; equal by default, as for draws from the prior.
        data: The probabilities of the examples; equal by default.
        proposal: r, other probabilities of the same m values.

    Examples:
        >>> float(likelihood_bound(jnp.array([-1.0, -3.0]), jnp.array([-4.0, -2.0])))
        -5.0
    """
    log_answer, log_inputs = as_float(log_answer, "log_answer"), as_float(log_inputs, "log_inputs")
    if not log_answer.ndim or not log_inputs.ndim:
        raise ValueError("log_answer and log_inputs each need an axis to average over.")
    examples, prior = _shares(data, log_answer, "data"), _shares(prior, log_inputs, "prior")
    chosen = prior if proposal is None else _shares(proposal, log_inputs, "proposal")
    log_ratio = jnp.log(jnp.where(chosen > 0, prior, 1)) - jnp.log(jnp.where(chosen > 0, chosen, 1))
    bound = _mean(examples, widen(log_answer)) + _mean(chosen, widen(log_inputs) + log_ratio)
    return bound.astype(jnp.result_type(log_answer, log_inputs))


def _shares(probs: ArrayLike | None, values: Array, name: str) -> Array:
    probs = 1 / values.shape[-1] if probs is None else as_float(probs, name)
    return widen(broadcast(probs, values.shape, name))


def _mean(probs: Array, values: Array) -> Array:
    return jnp.sum(probs * jnp.where(probs == 0, 0, values), axis=-1)
