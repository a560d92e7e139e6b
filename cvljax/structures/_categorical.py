"""One class out of K."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from cvljax._core.arrays import as_float, check_count, widen
from cvljax._core.keys import noise
from cvljax._core.loops import Loops
from cvljax._core.mixture import Mixture
from cvljax.structures._log_space import finite_or_zero
from cvljax.structures._polytopes.closed_form import over_classes
from cvljax.structures._polytopes.indicators import Padded
from cvljax.structures._polytopes.polytope import Described, Problem, Target, check_integers
from cvljax.structures._structure import overrides
from cvljax.structures._vectors import Vector, describe_vector, mask_vector, per_row


@dataclasses.dataclass(frozen=True)
class Categorical(Vector):
    """One of K classes. Scores are `(*batch, K)` and an outcome is the class index.

    `lengths` keeps each row's first classes only. Ties go to the lower index. A row with no
    allowed class gives zeros, and a row that holds NaN or `+inf` gives NaN.

    Examples:
        >>> outcomes, scores = Categorical().top_k(jnp.array([0.5, 2.0]), 3)
        >>> outcomes.tolist(), scores.tolist()
        ([1, 0, -1], [2.0, 0.5, -inf])
    """

    def _describe(self, scores: Any, lengths: Any) -> Described:
        kind = Padded if overrides(self) else _Simplex
        return describe_vector(kind, self, scores, lengths)

    def _cleaned(self, scores: Any, lengths: Any) -> tuple[Array, Array]:
        scores, bad = super()._cleaned(scores, lengths)
        return scores - finite_or_zero(lax.stop_gradient(scores).max(-1, keepdims=True)), bad

    def _perturbed(self, keys: Array, scores: Array) -> Array:
        """Scores whose best outcome is a draw. Large ones would absorb the noise."""
        return _log_probs(scores) + noise(jax.random.gumbel, keys, scores)

    def _sample(self, keys: Array, scores: Array, lengths: Any) -> Array:
        return self.to_outcome(self.argmax(self._perturbed(keys, scores)))

    def _indicated(self, outcome: Array, scores: Any, lengths: Any) -> tuple[Array, Array]:
        return self.to_indicators(outcome, scores), (outcome >= 0) & (outcome < scores.shape[-1])

    def _log_prob(self, scores: Array, parts: Array, lengths: Any, batch: Any) -> Array:
        return jnp.sum(jnp.where(parts > 0, _log_probs(scores), 0), -1)

    def _entropy(self, scores: Array, lengths: Any, batch: Any) -> Array:
        log_p = _log_probs(scores)
        return -jnp.sum(jnp.exp(log_p) * finite_or_zero(log_p), -1)

    def _real_entries(self, real_parts: Array) -> Array:
        return real_parts.any(-1)

    def argmax(
        self, scores: Float[ArrayLike, "*batch K"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch K"]:
        scores = mask_vector(scores, lengths)
        best = self.to_indicators(jnp.argmax(scores, axis=-1), scores)
        return jnp.where(jnp.isnan(scores), jnp.nan, jnp.where(scores == -jnp.inf, 0, best))

    def marginals(
        self, scores: Float[ArrayLike, "*batch K"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch K"]:
        scores = mask_vector(scores, lengths)
        safe, empty = _fill_empty(scores)
        return jnp.where(empty[..., None], 0, jax.nn.softmax(safe)).astype(scores.dtype)

    def log_partition(
        self, scores: Float[ArrayLike, "*batch K"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch"]:
        """`logsumexp` of the scores; `-inf`, with zero gradient, if no class is allowed."""
        scores = mask_vector(scores, lengths)
        safe, empty = _fill_empty(scores)
        return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(safe, axis=-1)).astype(scores.dtype)

    def top_k(
        self, scores: Float[ArrayLike, "*batch K"], k: int, lengths: ArrayLike | None = None
    ) -> tuple[Int[Array, "*batch k"], Float[Array, "*batch k"]]:
        check_count(k, "k")
        scores = mask_vector(scores, lengths)
        spare = [(0, 0)] * (scores.ndim - 1) + [(0, max(k - scores.shape[-1], 0))]
        best, classes = per_row(
            lambda x: lax.top_k(widen(jnp.pad(x, spare, constant_values=-jnp.inf)), k), scores
        )
        absent = best == -jnp.inf
        best = jnp.where(absent, -jnp.inf, best)
        return jnp.where(absent, -1, classes), best.astype(scores.dtype)

    def to_outcome(self, indicators: Float[ArrayLike, "*batch K"]) -> Int[Array, "*batch"]:
        chosen = jnp.asarray(indicators) > 0
        return jnp.where(jnp.any(chosen, axis=-1), jnp.argmax(chosen, axis=-1), -1)

    def to_indicators(
        self, outcome: Int[ArrayLike, "*batch"], scores: Float[ArrayLike, "... K"]
    ) -> Float[Array, "*batch K"]:
        scores = as_float(scores, "scores")
        return jax.nn.one_hot(outcome, scores.shape[-1], dtype=scores.dtype)


@dataclasses.dataclass(frozen=True)
class _Simplex(Padded):
    @property
    def closed_form(self) -> tuple[Callable[[Problem], Mixture], int]:
        return lambda problem: over_classes(problem.scores, problem.bad), self.size

    def problem(self, scores: Any, lengths: Any) -> Problem:
        problem = super().problem(scores, lengths)
        # Every outcome loses the same, and the small differences that matter keep their digits.
        peak = finite_or_zero(lax.stop_gradient(problem.scores).max(-1, keepdims=True))
        return problem._replace(scores=problem.scores - peak)

    def verdict(self, loops: Loops, vertex: Array, lengths: Any) -> Array:
        return ~self._is_empty(vertex)

    def target(self, outcome: Array, problem: Problem) -> Target:
        check_integers(outcome)
        return super().target(outcome, problem)._replace(invalid=outcome >= self.size)


def _log_probs(scores: Array) -> Array:
    safe, empty = _fill_empty(scores)
    return jnp.where(empty[..., None], -jnp.inf, jax.nn.log_softmax(safe))


def _fill_empty(scores: Array) -> tuple[Array, Array]:
    empty = jnp.all(scores == -jnp.inf, axis=-1)
    return jnp.where(empty[..., None], 0, widen(scores)), empty
