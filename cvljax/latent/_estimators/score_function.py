"""Score-function estimators: unbiased for any loss, and noisy."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._core.arrays import check_count
from cvljax._core.serializing import serializable
from cvljax.latent._estimators.estimator import Estimate, Sampler, sampled
from cvljax.latent._problem import Problem
from cvljax.latent._splits import split


def with_score(
    problem: Problem, z: Array, values: tuple[Array, Any], baseline: ArrayLike
) -> tuple[Array, Any]:
    """The same losses, whose gradient gains (loss - baseline) times that of log p(z)."""
    loss, aux = values
    log_p = problem.variable.log_prob(z)
    # Zero times an infinite loss would turn it into NaN.
    advantage = jnp.where(jnp.isfinite(loss), loss - lax.stop_gradient(baseline), 0)
    # With the exponential, higher derivatives are unbiased too.
    return loss + advantage * jnp.expm1(log_p - lax.stop_gradient(log_p)), aux


@serializable("cvljax.latent.RunningMean")
class RunningMean(NamedTuple):
    steps: Array
    mean: Array

    def after(self, problem: Problem, loss: Array) -> "RunningMean":
        counted = problem.counted(loss)
        errors = jnp.where(counted, lax.stop_gradient(loss) - self.mean, 0)
        error, count = problem.total((jnp.sum(errors), jnp.sum(counted)))
        steps = self.steps + (count > 0)
        change = error / jnp.maximum(count, 1) / jnp.maximum(steps, 1)
        return RunningMean(steps, self.mean + change.astype(self.mean.dtype))


@dataclasses.dataclass(frozen=True)
class SFE(Sampler):
    """The score-function estimator, or REINFORCE (Williams, 1992). One call.

    Attributes:
        running_mean: Whether the baseline is the mean loss of all earlier steps, or zero.
    """

    name: ClassVar[str] = "sfe"

    running_mean: bool = dataclasses.field(default=True, kw_only=True)

    def _init(self, key: Array, features: int) -> Any:
        start = RunningMean(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32))
        return start if self.running_mean else ()

    def _draw(self, problem: Problem) -> tuple[Array, Array | None]:
        """The outcomes to decode, and their weights."""
        return problem.sample(), None

    def _train(self, problem: Problem, state: Any) -> tuple[Estimate, Any]:
        z, weights = self._draw(problem)
        baseline = state.mean if self.running_mean else 0.0
        result = sampled(problem, with_score(problem, z, problem.call_each(z), baseline), weights)
        return result, state.after(problem, result.loss) if self.running_mean else state

    def _evaluate(self, problem: Problem) -> Estimate:
        z, weights = self._draw(problem)
        return sampled(problem, problem.call_each(z), weights)


@dataclasses.dataclass(frozen=True)
class SumAndSample(SFE):
    """`SFE` with the likeliest outcomes summed, and one draw from the rest (Liu et al., 2019).

    Attributes:
        summed: How many outcomes are summed. It takes one call more than that.
    """

    name: ClassVar[str] = "sum-and-sample"

    summed: int = 1

    def __post_init__(self) -> None:
        check_count(self.summed, "summed")

    def _draw(self, problem: Problem) -> tuple[Array, Array | None]:
        fixed = problem.variable.with_scores(lax.stop_gradient(problem.scores))
        best, used, other, log_rest = split(fixed, self.summed, problem.keys())
        weights = [jnp.where(used, jnp.exp(fixed.log_prob(best)), 0), jnp.exp(log_rest)[:, None]]
        return jnp.concatenate([best, other[:, None]], axis=1), jnp.concatenate(weights, axis=1)


@dataclasses.dataclass(frozen=True)
class SFEPlus(Sampler):
    """`SFE` whose baseline is the loss of a second draw (Rennie et al., 2017). Two calls."""

    name: ClassVar[str] = "sfe-plus"

    def _train(self, problem: Problem, state: Any) -> tuple[Estimate, Any]:
        z = problem.sample()
        critic = lax.stop_gradient(problem.call_each(problem.sample(1))[0])
        critic = jnp.where(jnp.isfinite(critic), critic, 0)
        result = sampled(problem, with_score(problem, z, problem.call_each(z), critic))
        return dataclasses.replace(result, calls=result.calls + 1), state

    def _evaluate(self, problem: Problem) -> Estimate:
        z = jnp.concatenate([problem.sample(), problem.sample(1)], axis=1)
        return sampled(problem, problem.call_each(z))
