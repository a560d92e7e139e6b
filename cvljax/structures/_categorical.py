"""One class out of K."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from cvljax._arrays import as_float, check_count, widen
from cvljax.structures._structure import Structure
from cvljax.structures._vectors import mask_vector


@dataclasses.dataclass(frozen=True)
class Categorical(Structure):
    """One of K classes. Scores are `(*batch, K)` and an outcome is the class index.

    `lengths` keeps each row's first classes only. Ties go to the lower index. A row with no
    allowed class gives zeros, and a row that holds NaN or `+inf` gives NaN.

    Examples:
        >>> outcomes, scores = Categorical().top_k(jnp.array([0.5, 2.0]), 3)
        >>> outcomes.tolist(), scores.tolist()
        ([1, 0, -1], [2.0, 0.5, -inf])
    """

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
        best, classes = lax.top_k(widen(jnp.pad(scores, spare, constant_values=-jnp.inf)), k)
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


def _fill_empty(scores: Array) -> tuple[Array, Array]:
    empty = jnp.all(scores == -jnp.inf, axis=-1)
    return jnp.where(empty[..., None], 0, widen(scores)), empty
