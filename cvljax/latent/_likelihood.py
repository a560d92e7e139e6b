"""A marginal likelihood by importance sampling."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import check_count
from cvljax._core.mixture import Mixture
from cvljax.latent._estimators.estimator import Estimator
from cvljax.latent._estimators.marginalize import Marginalizer
from cvljax.latent._estimators.methods import check_pairing, resolve
from cvljax.latent._expectation import map_support
from cvljax.latent._problem import Problem, make_problem
from cvljax.structures import Categorical, Structure


def log_likelihood(
    log_joint: Callable[[Any, Array], Any],
    scores: Any,
    inputs: Any,
    method: str | Estimator = "sparsemax",
    *,
    structure: Structure = Categorical(),  # noqa: B008 (frozen)
    lengths: Any = None,
    key: Array,
    samples: int = 1024,
    where: Bool[ArrayLike, " batch"] | None = None,
) -> Float[Array, " batch"]:
    r"""Estimate $\log \sum_z p(x, z)$ for a model whose encoder was trained with `method`.

    A sampling method's own distribution is the proposal. A sparse one cannot be, as it misses
    most outcomes. So its support is summed exactly, and uniform draws estimate the rest; draws
    that fall in the support count as zero. Either way the estimate of p(x) is unbiased, so its
    log is a lower bound on average. A budget limits the encoder only: the sum covers every
    outcome without a score of `-inf`.

    Args:
        log_joint: log p(x, z) for one example's inputs and one outcome, as `estimate` gives it.
        samples: The draws per example. One is decoded at a time, for the whole batch.

    The other arguments mean what they do in `estimate`. The result has no gradient.

    Examples:
        >>> joint, scores = jnp.log(jnp.array([[0.1, 0.3]])), jnp.zeros((1, 2))
        >>> found = log_likelihood(lambda x, z: x @ z, scores, joint, key=jax.random.key(0))
        >>> round(float(jnp.exp(found[0])), 4)
        0.4
    """
    estimator = resolve(method)
    check_count(samples, "samples")
    problem = make_problem(
        lambda x, z: (log_joint(x, z), None),
        scores,
        inputs,
        structure,
        key,
        lengths=lengths,
        where=where,
    )
    check_pairing(estimator, problem.variable)
    proposal = problem.variable
    if not proposal.has_gibbs:
        raise ValueError(f"log_likelihood needs a Gibbs distribution, which {structure!r} lacks.")
    if proposal.bits:
        proposal = dataclasses.replace(
            proposal, structure=dataclasses.replace(proposal.structure, budget=None)
        )
    if isinstance(estimator, Marginalizer):
        support = estimator._support(problem)
        flat = jnp.where(problem.scores == -jnp.inf, problem.scores, 0)
        uniform = dataclasses.replace(problem, variable=proposal.with_scores(flat))
        found = jnp.logaddexp(_summed(problem, support), _sampled(uniform, samples, support))
    else:
        found = _sampled(dataclasses.replace(problem, variable=proposal), samples, None)
    return lax.stop_gradient(problem.finish(found, problem.returned()[0]))


def _summed(problem: Problem, support: Mixture) -> Array:
    terms, _ = map_support(
        problem.call_outcome, support, problem.inputs, chunk_size=problem.chunk_size
    )
    return jax.nn.logsumexp(jnp.where(support.probs != 0, terms, -jnp.inf), axis=-1)


def _sampled(problem: Problem, samples: int, skipped: Mixture | None) -> Array:
    def log_weight(index: Array) -> Array:
        z = problem.sample(index)
        weight = (problem.call_each(z)[0] - problem.variable.log_prob(z))[:, 0]
        if skipped is None:
            return weight
        drawn = problem.variable.structure.to_outcome(problem.variable.shaped(z))
        # Only the mixture marks its padding.
        same = (skipped.outcomes == drawn) | (skipped.outcomes < 0) & (drawn <= 0)
        same = jnp.all(same.reshape(*skipped.probs.shape, -1), axis=-1)
        return jnp.where(jnp.any(same & (skipped.probs != 0), axis=-1), -jnp.inf, weight)

    return jax.nn.logsumexp(lax.map(log_weight, jnp.arange(samples)), axis=0) - math.log(samples)
