"""Bit vectors, with or without a budget."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from cvljax._core.arrays import as_float, below, check_count, widen
from cvljax._core.loops import Loops, flat_batch
from cvljax._core.mixture import Mixture
from cvljax.structures._log_space import log_add, log_sum, rescale
from cvljax.structures._polytopes.closed_form import over_bits
from cvljax.structures._polytopes.indicators import Padded
from cvljax.structures._polytopes.polytope import Described, Problem, Target
from cvljax.structures._structure import Structure, overrides
from cvljax.structures._vectors import describe_vector, mask_vector, per_row, real_entries


@dataclasses.dataclass(frozen=True)
class BitVector(Structure):
    """D bits, scored by the sum over those that are on. An outcome is the bits, `(*batch, D)`.

    Scores are `(*batch, D)`, and `lengths` gives the real number of bits. A bit that scores 0
    stays off in the best outcome, and ties for the budget go to the lower index.

    Attributes:
        budget: The most bits that may be on. One above D does not bind.

    Examples:
        >>> BitVector(budget=1).argmax(jnp.array([0.5, -1.0, 2.0])).tolist()
        [0.0, 0.0, 1.0]
    """

    budget: int | None = None

    def __post_init__(self) -> None:
        if self.budget is not None:
            check_count(self.budget, "budget", minimum=0)

    def _binding(self, scores: Array) -> int | None:
        return None if self.budget is None or self.budget >= scores.shape[-1] else self.budget

    def _describe(self, scores: Any, lengths: Any) -> Described:
        return describe_vector(
            Padded if overrides(self, BitVector) else _Cube, self, scores, lengths
        )

    def _real_parts(self, scores: Array, lengths: Any) -> Array:
        return real_entries(scores, lengths)

    def _real_entries(self, real_parts: Array) -> Array:
        return real_parts

    def argmax(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch D"]:
        scores = mask_vector(scores, lengths)
        on, budget = scores > 0, self._binding(scores)
        if budget is not None:
            best, bits = per_row(lambda x: lax.top_k(x, max(budget, 1)), widen(scores))
            # The last bit within the budget is the bar that the others must reach.
            bar, last = best[..., -1:], bits[..., -1:]
            reaches = (scores > bar) | ((scores == bar) & below(last[..., 0] + 1, scores.shape[-1]))
            on &= reaches & (budget > 0)
        return jnp.where(jnp.isnan(scores), jnp.nan, on.astype(scores.dtype))

    def log_partition(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch"]:
        scores = mask_vector(scores, lengths)
        total = per_row(lambda x: _log_partition(x, self._binding(x)), widen(scores))
        return jnp.asarray(total, scores.dtype)

    def marginals(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch D"]:
        scores = mask_vector(scores, lengths)
        budget = self._binding(scores)
        if budget is None:
            return jax.nn.sigmoid(widen(scores)).astype(scores.dtype)
        marginals = per_row(jax.grad(lambda s: _log_partition(s, budget).sum()), widen(scores))
        return jnp.where(jnp.isnan(scores), jnp.nan, marginals).astype(scores.dtype)

    def top_k(
        self, scores: Float[ArrayLike, "*batch D"], k: int, lengths: ArrayLike | None = None
    ) -> tuple[Int[Array, "*batch k D"], Float[Array, "*batch k"]]:
        check_count(k, "k")
        scores = mask_vector(scores, lengths)
        bits, best = per_row(lambda x: _top_k(x, k, self._binding(x)), widen(scores))
        used = real_entries(scores, lengths)[..., None, :] & (best > -jnp.inf)[..., None]
        return jnp.where(used, bits, -1), best.astype(scores.dtype)

    def to_outcome(self, indicators: Float[ArrayLike, "*batch D"]) -> Int[Array, "*batch D"]:
        return (jnp.asarray(indicators) > 0).astype(jnp.int32)

    def to_indicators(
        self, outcome: Int[ArrayLike, "*batch D"], scores: Float[ArrayLike, "... D"]
    ) -> Float[Array, "*batch D"]:
        outcome, scores = jnp.asarray(outcome), as_float(scores, "scores")
        if outcome.shape[-1:] != scores.shape[-1:]:
            raise ValueError(f"outcome has shape {outcome.shape}, but scores has {scores.shape}.")
        return (outcome > 0).astype(scores.dtype)


@dataclasses.dataclass(frozen=True)
class _Cube(Padded):
    @property
    def closed_form(self) -> tuple[Callable[[Problem], Mixture], int]:
        def solve(problem: Problem) -> Mixture:
            budget = self.structure._binding(problem.scores)
            return over_bits(problem.scores, problem.bad, self.real(problem), budget)

        return solve, self.size + 1

    def verdict(self, loops: Loops, vertex: Array, lengths: Any) -> bool:
        return True

    def target(self, outcome: Array, problem: Problem) -> Target:
        real, scores = self.real(problem), problem.scores
        labelled = real & ~(outcome < 0)
        # A bit is sure to be on if it leads every unlabelled one, and zero, by more than 1.
        lead = 2 + 2 * jnp.max(jnp.where(labelled, 0, scores), -1, keepdims=True, initial=0)
        forced = jnp.where(outcome > 0, lax.stop_gradient(lead), -jnp.inf)
        return (
            super()
            .target(outcome, problem)
            ._replace(
                invalid=jnp.any(labelled & (outcome != 0) & (outcome != 1), axis=-1),
                partial=jnp.any(real & ~labelled, axis=-1),
                scores=jnp.where(labelled, forced, scores),
            )
        )


def _one_more(by_count: Array) -> Array:
    """Shift a table over the number of bits that are on, dropping what exceeds the budget."""
    return jnp.concatenate([jnp.full_like(by_count[:1], -jnp.inf), by_count[:-1]])


@functools.partial(jax.jit, static_argnums=1)
def _log_partition(scores: Array, budget: int | None) -> Array:
    if budget is None:
        return jnp.sum(jax.nn.softplus(scores), axis=-1)

    def one(scores: Array) -> Array:
        def add_bit(by_count: Array, score: Array) -> tuple[Array, Array]:
            return rescale(log_add(by_count, _one_more(by_count) + score))

        start = jnp.full_like(scores, -jnp.inf, shape=budget + 1).at[0].set(0)
        by_count, scales = lax.scan(add_bit, start, scores)
        return log_sum(by_count) + jnp.sum(scales)

    total: Array = flat_batch(jax.vmap(one), scores, scores.shape[:-1])
    return total


def _k_best_subsets(scores: Array, k: int, budget: int | None) -> tuple[Array, Array]:
    """Keep the k best prefixes for each count of bits that are on (one list, with no budget)."""
    spend = int(budget is not None)

    def add_bit(prefixes: Array, score: Array) -> tuple[Array, Array]:
        grown = (_one_more(prefixes) if spend else prefixes) + score
        best, pointers = lax.top_k(jnp.concatenate([prefixes, grown], axis=1), k)
        return best, pointers

    def read_bit(places: Array, pointers: Array) -> tuple[Array, Array]:
        on, rank = jnp.divmod(pointers.ravel()[places], k)
        return (places // k - spend * on) * k + rank, on

    start = jnp.full_like(scores, -jnp.inf, shape=((budget or 0) + 1, k)).at[0, 0].set(0)
    prefixes, pointers = lax.scan(add_bit, start, scores)
    best, places = lax.top_k(prefixes.ravel(), k)
    return lax.scan(read_bit, places, pointers, reverse=True)[1].T, best


@functools.partial(jax.jit, static_argnums=(1, 2))
def _top_k(scores: Array, k: int, budget: int | None) -> tuple[Array, Array]:
    def one(scores: Array) -> tuple[Array, Array]:
        if budget is not None:
            return _k_best_subsets(scores, k, budget)
        # The k best differ from the best only in the k bits that are cheapest to flip.
        costs, cheap = lax.top_k(-jnp.abs(scores), min(k, len(scores)))
        flips, losses = _k_best_subsets(costs, k, None)
        flips = jnp.zeros((k, len(scores)), jnp.int32).at[:, cheap].set(flips)
        return flips ^ (scores > 0)[None], jnp.sum(jnp.maximum(scores, 0)) + losses

    bits, found = flat_batch(jax.vmap(one), lax.stop_gradient(scores), scores.shape[:-1])
    # The search's own scores are in order; these only lend them their gradient.
    again = jnp.sum(
        jnp.where((bits > 0) & (found > -jnp.inf)[..., None], scores[..., None, :], 0), -1
    )
    best = found + (again - lax.stop_gradient(again))
    return bits, jnp.where(jnp.isnan(scores[..., :1]), jnp.nan, best)
