"""Estimators that sum over a support, with no noise."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import check_count
from cvljax._core.mixture import Mixture
from cvljax._core.sharding import take
from cvljax.latent._entropy import entropy
from cvljax.latent._estimators.estimator import Estimate, Estimator
from cvljax.latent._expectation import expectation
from cvljax.latent._problem import Problem, weighted_sum
from cvljax.latent._variable import MAX_ENUMERATED_BITS, Variable
from cvljax.simplex import sparsemax
from cvljax.solvers import k_sparsemax, sparsemap
from cvljax.structures._structure import available


@dataclasses.dataclass(frozen=True)
class Marginalizer(Estimator):
    sparse: ClassVar[bool] = True

    chunk_size: int | None = dataclasses.field(default=None, kw_only=True)
    """The most outcomes decoded at once; by default one per example of the batch."""

    def __post_init__(self) -> None:
        if self.chunk_size is not None:
            check_count(self.chunk_size, "chunk_size")

    @abc.abstractmethod
    def _mixture(self, problem: Problem) -> Mixture: ...

    def _refusal(self, variable: Variable) -> str | None:
        return None

    def _train(self, problem: Problem, state: Any) -> tuple[Estimate, Any]:
        return self._evaluate(problem), state

    def _support(self, problem: Problem) -> Mixture:
        """The mixture, with no outcome to decode for padding or for bad scores."""
        mixture, live = self._mixture(problem), problem.real & ~problem.bad
        return dataclasses.replace(mixture, probs=jnp.where(live[:, None], mixture.probs, 0))

    def _evaluate(self, problem: Problem) -> Estimate:
        mixture = self._support(problem)
        chunk = self.chunk_size or problem.chunk_size
        loss, aux = expectation(problem.call_outcome, mixture, problem.inputs, chunk_size=chunk)
        aux = jax.lax.stop_gradient(aux)
        return Estimate(loss, aux, entropy(mixture), mixture.support_size, mixture.exact)


@dataclasses.dataclass(frozen=True)
class _Enumerator(Marginalizer):
    """A mapping of the scores of all outcomes."""

    limit: int | None = dataclasses.field(default=None, kw_only=True)
    """For other structures than classes and bits: how many outcomes to list, best first. Where
    there are more, `exact` is false."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is not None:
            check_count(self.limit, "limit")

    @abc.abstractmethod
    def _mapping(self, scores: Array) -> Array: ...

    def _refusal(self, variable: Variable) -> str | None:
        if not variable.is_vector:
            return _without_top_k(variable) or (None if self.limit else "it needs a limit=")
        too_many = variable.bits and variable.scores.shape[-1] > MAX_ENUMERATED_BITS
        return f"it lists every outcome, up to {MAX_ENUMERATED_BITS} bits" if too_many else None

    def _mixture(self, problem: Problem) -> Mixture:
        variable = problem.variable
        if self.limit is not None and not variable.is_vector:
            found = variable.structure.top_k(variable.shaped(), self.limit + 1, variable.lengths)
            outcomes, best = (x[:, :-1] for x in found)
            return Mixture(self._mapping(best), outcomes, None, found[1][:, -1] == -jnp.inf)
        codes, scores = variable.outcomes()
        outcomes = jnp.broadcast_to(codes, (scores.shape[0], *codes.shape))
        return Mixture(self._mapping(scores), outcomes, None, jnp.ones(scores.shape[0], bool))


@dataclasses.dataclass(frozen=True)
class Dense(_Enumerator):
    """The sum over every outcome, under the softmax. Exact, at one call per outcome.

    All outcomes are decoded at once. With a `chunk_size`, memory is that of a chunk.

    Attributes:
        skip_zeros: Whether outcomes of probability zero are kept from `fn`. If `fn` is finite
            on all outcomes, false is faster: work on an outcome alone is shared by the batch.
    """

    name: ClassVar[str] = "dense"
    sparse: ClassVar[bool] = False

    skip_zeros: bool = dataclasses.field(default=True, kw_only=True)

    def _mapping(self, scores: Array) -> Array:
        return jax.nn.softmax(scores)

    def _evaluate(self, problem: Problem) -> Estimate:
        if self.chunk_size is not None or not problem.variable.is_vector:
            return super()._evaluate(problem)
        mixture = self._support(problem)
        codes, scores = problem.variable.outcomes()
        everything = problem.variable.indicators(codes)
        z = everything
        if self.skip_zeros:
            likeliest = take(everything, jnp.argmax(scores, axis=-1))
            z = jnp.where(mixture.probs[..., None] != 0, z[None], likeliest[:, None])
        loss, aux = weighted_sum(mixture.probs, problem.call_each(z))
        calls = jnp.full(loss.shape[0], len(everything), jnp.int32)
        return Estimate(loss, jax.lax.stop_gradient(aux), entropy(mixture), calls, mixture.exact)


@dataclasses.dataclass(frozen=True)
class Sparsemax(_Enumerator):
    """The sum over the support of `sparsemax`. Exact, at one call per outcome in it."""

    name: ClassVar[str] = "sparsemax"

    def _mapping(self, scores: Array) -> Array:
        return sparsemax(scores)


@dataclasses.dataclass(frozen=True)
class KSparsemax(Marginalizer):
    """The sum over `k_sparsemax`: at most k calls, and equal to `Sparsemax` where certified."""

    name: ClassVar[str] = "k-sparsemax"

    k: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.k, "k")

    def _refusal(self, variable: Variable) -> str | None:
        return None if "top_k" in available(variable.structure) else _without_top_k(variable)

    def _mixture(self, problem: Problem) -> Mixture:
        variable = problem.variable
        return k_sparsemax(variable.shaped(), self.k, variable.structure, lengths=variable.lengths)


@dataclasses.dataclass(frozen=True)
class SparseMAP(Marginalizer):
    """The sum over `sparsemap`: at most D + 1 calls for D bits, and `Sparsemax` for classes.

    Being off is a part too, as in Correia et al. (2020). So a bit that scores 0 is on half of
    the time, as under the sigmoid, and it is certain beyond 1 or -1.
    """

    name: ClassVar[str] = "sparsemap"

    def _mixture(self, problem: Problem) -> Mixture:
        variable = problem.variable
        scores = (problem.scores + 1) / 2 if variable.bits else variable.shaped()
        return sparsemap(scores, variable.structure, lengths=variable.lengths)


def _without_top_k(variable: Variable) -> str | None:
    return None if variable.has_top_k else "it needs top_k"
