"""Perturb-and-MAP: a draw from any structure that has a MAP algorithm."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax

from cvljax.latent._estimators.estimator import Estimate, Sampler, sampled
from cvljax.latent._problem import Problem
from cvljax.latent._variable import Variable


@dataclasses.dataclass(frozen=True)
class PerturbAndMAP(Sampler):
    """The best outcome under noisy scores, with a straight-through gradient. One call.

    Each part's score gets its own noise (Papandreou and Yuille, 2011), and its gradient is that of
    the part's indicator (Bengio et al., 2013), which is biased. It needs only `argmax`. For a
    structure with no Gibbs distribution, evaluation draws in this way too, and the entropy is NaN.
    """

    name: ClassVar[str] = "perturb-and-map"

    def _refusal(self, variable: Variable) -> str | None:
        return None

    def _train(self, problem: Problem, state: Any) -> tuple[Estimate, Any]:
        hard = problem.variable.harden(problem.variable.perturb(problem.keys()))
        scores = jnp.where(jnp.isfinite(problem.scores), problem.scores, 0)
        z = hard + (scores - lax.stop_gradient(scores))
        return sampled(problem, problem.call_each(z[:, None])), state
