"""What all estimators share: their base class and their result."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cvljax._core.serializing import serializable
from cvljax.latent._problem import Problem, weighted_sum
from cvljax.latent._variable import Variable


@serializable("cvljax.latent.Estimate")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Estimate:
    """An expected loss and what it cost. It is a pytree, with one entry per example.

    Attributes:
        loss: The estimate of the expectation. Its gradient is the method's gradient estimate.
        aux: With `has_aux`, the same estimate of the auxiliary values. It carries no gradient.
        entropy: The exact entropy of the method's distribution, with its exact gradient.
        calls: The outcomes that were decoded. For a sparse method, the size of the support.
        exact: Whether nothing was sampled or left out. For `k-sparsemax`, its certificate.
    """

    loss: Float[Array, " batch"]
    aux: Any
    entropy: Float[Array, " batch"]
    calls: Int[Array, " batch"]
    exact: Bool[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class Estimator(abc.ABC):
    """The base of the methods that `estimate` takes. Each is a frozen, hashable value.

    Use it in annotations. What a subclass implements is private, and may change.
    """

    name: ClassVar[str]
    """The text that stands for this class with its default settings."""
    sparse: ClassVar[bool] = False
    """Whether its distribution has exact zeros. The others all use the Gibbs distribution."""

    def _init(self, key: Array, features: int) -> Any:
        """The state of a new run; empty if the method learns nothing."""
        return ()

    @abc.abstractmethod
    def _refusal(self, variable: Variable) -> str | None:
        """Why the method does not apply to such a latent variable, if it does not."""

    @abc.abstractmethod
    def _train(self, problem: Problem, state: Any) -> tuple[Estimate, Any]:
        """The estimate and the next state."""

    @abc.abstractmethod
    def _evaluate(self, problem: Problem) -> Estimate:
        """An unbiased value from discrete outcomes, at the cost of a training step's calls."""


@dataclasses.dataclass(frozen=True)
class Sampler(Estimator):
    """An estimator that draws from the Gibbs distribution."""

    def _refusal(self, variable: Variable) -> str | None:
        return None if variable.has_gibbs else "it needs the Gibbs distribution"

    def _evaluate(self, problem: Problem) -> Estimate:
        return sampled(problem, problem.call_each(problem.sample()))


def sampled(problem: Problem, values: tuple[Array, Any], weights: Array | None = None) -> Estimate:
    """The estimate from decoded draws `(batch, draws)`, equally weighted by default."""
    batch, draws = values[0].shape
    if weights is None:
        weights = jnp.full((batch, draws), 1 / draws, problem.scores.dtype)
    loss, aux = weighted_sum(weights, values)
    calls = jnp.full(batch, draws, jnp.int32)
    return Estimate(loss, aux, problem.variable.entropy(), calls, jnp.zeros(batch, bool))
