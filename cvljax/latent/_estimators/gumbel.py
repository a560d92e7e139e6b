"""Relaxations: little noise, and a bias."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import check_count, check_positive, check_range
from cvljax._core.serializing import serializable
from cvljax.latent._estimators.estimator import Estimate, Sampler, sampled
from cvljax.latent._problem import Problem


@serializable("cvljax.latent.Annealing")
class Annealing(NamedTuple):
    steps: Array


@dataclasses.dataclass(frozen=True)
class Gumbel(Sampler):
    """Gumbel-softmax (Jang et al., 2017; Maddison et al., 2017). One call, on a relaxed outcome.

    The temperature is `max(floor, temperature * exp(-decay * step))`, renewed every `period`
    steps. A `temperature` below the floor stays as it is. For your own schedule, or to
    learn it, pass a traced `temperature` with `decay=0`.

    Over a structure it gives the marginals of the noisy scores (Paulus et al., 2020).
    """

    name: ClassVar[str] = "gumbel"

    temperature: float = 1.0
    decay: float = 1e-5
    floor: float = 0.5
    period: int = 1000

    def __post_init__(self) -> None:
        check_positive(self.temperature, "temperature")
        check_positive(self.floor, "floor")
        check_range(self.decay, "decay", 0)
        check_count(self.period, "period")

    def _init(self, key: Array, features: int) -> Annealing:
        return Annealing(jnp.zeros((), jnp.int32))

    def _outcome(self, soft: Array, hard: Array) -> Array:
        return soft

    def _train(self, problem: Problem, state: Any) -> tuple[Estimate, Annealing]:
        variable, renewed = problem.variable, state.steps // self.period * self.period
        cooled = self.temperature * jnp.exp(-self.decay * renewed.astype(problem.scores.dtype))
        temperature = jnp.maximum(cooled, jnp.minimum(self.floor, self.temperature))
        perturbed = variable.perturb(problem.keys())
        z = self._outcome(variable.soften(perturbed, temperature), variable.harden(perturbed))
        return sampled(problem, problem.call_each(z[:, None])), Annealing(state.steps + 1)


@dataclasses.dataclass(frozen=True)
class STGumbel(Gumbel):
    """Straight-through `Gumbel`: a discrete draw, with the gradient of its relaxation."""

    name: ClassVar[str] = "st-gumbel"

    def _outcome(self, soft: Array, hard: Array) -> Array:
        return hard + (soft - lax.stop_gradient(soft))
