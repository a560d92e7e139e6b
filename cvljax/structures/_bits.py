"""Bit vectors, with or without a budget."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from cvljax._arrays import as_float, check_count, widen
from cvljax._loops import flat_batch, indices
from cvljax.structures._log_space import log_add, log_sum, rescale
from cvljax.structures._structure import Structure
from cvljax.structures._vectors import mask_vector, real_entries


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

    def argmax(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch D"]:
        scores = mask_vector(scores, lengths)
        on, budget = scores > 0, self._binding(scores)
        if budget is not None:
            best, bits = lax.top_k(widen(scores), max(budget, 1))
            # The last bit within the budget is the bar that the others must reach.
            bar, last = best[..., -1:], bits[..., -1:]
            reaches = (scores > bar) | ((scores == bar) & (indices(scores.shape[-1]) <= last))
            on &= reaches & (budget > 0)
        return jnp.where(jnp.isnan(scores), jnp.nan, on.astype(scores.dtype))

    def log_partition(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch"]:
        scores = mask_vector(scores, lengths)
        return jnp.asarray(_log_partition(widen(scores), self._binding(scores)), scores.dtype)

    def marginals(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch D"]:
        scores = mask_vector(scores, lengths)
        budget = self._binding(scores)
        if budget is None:
            return jax.nn.sigmoid(widen(scores)).astype(scores.dtype)
        marginals = jax.grad(lambda s: _log_partition(s, budget).sum())(widen(scores))
        return jnp.where(jnp.isnan(scores), jnp.nan, marginals).astype(scores.dtype)

    def top_k(
        self, scores: Float[ArrayLike, "*batch D"], k: int, lengths: ArrayLike | None = None
    ) -> tuple[Int[Array, "*batch k D"], Float[Array, "*batch k"]]:
        check_count(k, "k")
        scores = mask_vector(scores, lengths)
        bits, best = _top_k(widen(scores), k, self._binding(scores))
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
        return flips ^ (scores > 0), jnp.sum(jnp.maximum(scores, 0)) + losses

    bits, found = flat_batch(jax.vmap(one), lax.stop_gradient(scores), scores.shape[:-1])
    # The search's own scores are in order; these only lend them their gradient.
    again = jnp.sum(
        jnp.where((bits > 0) & (found > -jnp.inf)[..., None], scores[..., None, :], 0), -1
    )
    best = found + (again - lax.stop_gradient(again))
    return bits, jnp.where(jnp.isnan(scores[..., :1]), jnp.nan, best)
