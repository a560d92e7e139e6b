"""Bit vectors, with or without a limit on how many are on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from cvljax._core.arrays import as_float, below, check_count, widen
from cvljax._core.keys import noise
from cvljax._core.loops import Loops, flat_batch
from cvljax._core.mixture import Mixture
from cvljax.structures._log_space import CERTAIN, rescale, with_gradient
from cvljax.structures._polytopes.closed_form import over_bits
from cvljax.structures._polytopes.indicators import Padded
from cvljax.structures._polytopes.polytope import Described, Problem, Target
from cvljax.structures._programs import passes
from cvljax.structures._programs.recursion import Recursion
from cvljax.structures._structure import overrides
from cvljax.structures._vectors import Vector, describe_vector, mask_vector, per_row, real_entries


@dataclasses.dataclass(frozen=True)
class BitVector(Vector):
    """D bits, scored by the sum over those that are on. An outcome is the bits, `(*batch, D)`.

    Scores are `(*batch, D)`, and `lengths` gives the real number of bits. A bit that scores 0
    stays off in the best outcome, and ties for the budget go to the lower index.

    Attributes:
        budget: The most bits that may be on. One above D does not bind.
        exactly: How many bits must be on, in place of a budget. An example with fewer allowed
            bits has no outcome.

    Examples:
        >>> BitVector(budget=1).argmax(jnp.array([0.5, -1.0, 2.0])).tolist()
        [0.0, 0.0, 1.0]
    """

    budget: int | None = None
    exactly: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("budget", "exactly"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, minimum=0)
        if self.budget is not None and self.exactly is not None:
            raise ValueError("Give a budget or exactly, not both.")

    def _binding(self, scores: Array) -> int | None:
        """The most bits that may be on, unless they are independent."""
        if (self.exactly or 0) > scores.shape[-1]:
            raise ValueError(f"exactly is {self.exactly}, but there are {scores.shape[-1]} bits.")
        if self.budget is None:
            return self.exactly
        return None if self.budget >= scores.shape[-1] else self.budget

    def _program(self, recursion: Recursion, scores: Array) -> Array:
        """Over the number of bits that are on."""

        def add_bit(by_count: Array, score: Array) -> tuple[Array, Array]:
            one_more = jnp.pad(by_count[:-1], (1, 0), constant_values=-jnp.inf)
            return rescale(recursion.either(by_count, one_more + score))

        counts = (self._binding(scores) or 0) + 1
        start = jnp.full_like(scores, -jnp.inf, shape=counts).at[0].set(0)
        by_count, scales = recursion.scan(add_bit, start, scores)
        total = recursion.choose(by_count) if self.exactly is None else by_count[-1]
        return jnp.asarray(total + jnp.sum(scales))

    def _each(self, fn: Callable[..., Any], scores: Array, *more: Array) -> Any:
        """A pass of the program for each row."""
        one = jax.vmap(lambda args: fn(self._program, *args))
        return flat_batch(one, (scores, *more), scores.shape[:-1])

    def _perturbed(self, keys: Array, scores: Array) -> Array:
        """Scores whose best outcome is a draw, if the bits are independent."""
        return scores + noise(jax.random.logistic, keys, scores)

    def _sample(self, keys: Array, scores: Array, lengths: Any) -> Array:
        real = real_entries(scores, lengths)
        if self._binding(scores) is None:
            return jnp.where(real, self._perturbed(keys, scores) > 0, -1)
        bits, total = self._each(passes.sample, scores, keys)
        return jnp.where(real & (total > -jnp.inf)[..., None], bits > 0, -1)

    def _indicated(self, outcome: Array, scores: Any, lengths: Any) -> tuple[Array, Array]:
        bits = jnp.where(real_entries(scores, lengths), outcome, 0)
        in_range = jnp.all((bits == 0) | (bits == 1), -1)
        in_range &= self.exactly is None or jnp.sum(bits, -1) == self.exactly
        return self.to_indicators(bits, scores), in_range

    def _log_prob(self, scores: Array, parts: Array, lengths: Any, batch: Any) -> Array:
        if self._binding(scores) is not None:
            return super()._log_prob(scores, parts, lengths, batch)
        return jnp.sum(jax.nn.log_sigmoid(jnp.where(parts > 0, scores, -scores)), -1)

    def _entropy(self, scores: Array, lengths: Any, batch: Any) -> Array:
        if self._binding(scores) is not None:
            return super()._entropy(scores, lengths, batch)
        scores = jnp.maximum(scores, -CERTAIN)
        both = jnp.stack([scores, -scores])
        return -jnp.sum(jax.nn.sigmoid(both) * jax.nn.log_sigmoid(both), (0, -1))

    def _describe(self, scores: Any, lengths: Any) -> Described:
        return describe_vector(Padded if overrides(self) else _Cube, self, scores, lengths)

    def _real_entries(self, real_parts: Array) -> Array:
        return real_parts

    def argmax(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch D"]:
        scores = mask_vector(scores, lengths)
        on, budget = scores > 0, self._binding(scores)
        if budget is not None:
            # `top_k` ranks 0 above -0, which the comparisons below do not.
            signless = widen(jnp.where(scores == 0, 0, scores))
            best, bits = per_row(lambda x: lax.top_k(x, max(budget, 1)), signless)
            # The last bit within the budget is the bar that the others must reach.
            bar, last = best[..., -1:], bits[..., -1:]
            reaches = (scores > bar) | ((scores == bar) & below(last[..., 0] + 1, scores.shape[-1]))
            on = (on if self.exactly is None else bar > -jnp.inf) & reaches & (budget > 0)
        return jnp.where(jnp.isnan(scores), jnp.nan, on.astype(scores.dtype))

    def log_partition(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch"]:
        scores = mask_vector(scores, lengths)
        total = per_row(functools.partial(_log_partition, self), widen(scores))
        return jnp.asarray(total, scores.dtype)

    def marginals(
        self, scores: Float[ArrayLike, "*batch D"], lengths: ArrayLike | None = None
    ) -> Float[Array, "*batch D"]:
        scores = mask_vector(scores, lengths)
        if self._binding(scores) is None:
            return jax.nn.sigmoid(widen(scores)).astype(scores.dtype)
        marginals = per_row(jax.grad(lambda s: _log_partition(self, s).sum()), widen(scores))
        return jnp.where(jnp.isnan(scores), jnp.nan, marginals).astype(scores.dtype)

    def top_k(
        self, scores: Float[ArrayLike, "*batch D"], k: int, lengths: ArrayLike | None = None
    ) -> tuple[Int[Array, "*batch k D"], Float[Array, "*batch k"]]:
        check_count(k, "k")
        scores = mask_vector(scores, lengths)
        bits, best = per_row(lambda x: _top_k(self, x, k), widen(scores))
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
            real, spent = self.real(problem), self.structure.exactly is not None
            return over_bits(problem.scores, problem.bad, real, budget, spent)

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


@functools.partial(jax.jit, static_argnums=0)
def _log_partition(structure: BitVector, scores: Array) -> Array:
    if structure._binding(scores) is None:
        return jnp.sum(jax.nn.softplus(scores), axis=-1)
    return jnp.asarray(structure._each(passes.log_partition, scores))


def _k_best_free(scores: Array, k: int) -> tuple[Array, Array]:
    """The k best differ from the best only in the k bits that are cheapest to flip."""

    def add_bit(prefixes: Array, cost: Array) -> tuple[Array, Array]:
        best, pointers = lax.top_k(jnp.concatenate([prefixes, prefixes + cost]), k)
        return best, pointers

    def read_bit(ranks: Array, pointers: Array) -> tuple[Array, Array]:
        return pointers[ranks] % k, pointers[ranks] // k

    costs, cheap = lax.top_k(-jnp.abs(scores), min(k, len(scores)))
    start = jnp.full_like(scores, -jnp.inf, shape=k).at[0].set(0)
    prefixes, pointers = lax.scan(add_bit, start, costs)
    losses, ranks = lax.top_k(prefixes, k)
    flips = lax.scan(read_bit, ranks, pointers, reverse=True)[1].T
    flips = jnp.zeros((k, len(scores)), jnp.int32).at[:, cheap].set(flips)
    return flips ^ (scores > 0)[None], jnp.sum(jnp.maximum(scores, 0)) + losses


@functools.partial(jax.jit, static_argnums=(0, 2))
def _top_k(structure: BitVector, scores: Array, k: int) -> tuple[Array, Array]:
    fixed = lax.stop_gradient(scores)
    if structure._binding(scores) is None:
        bits, found = flat_batch(jax.vmap(lambda x: _k_best_free(x, k)), fixed, scores.shape[:-1])
    else:
        bits, found = structure._each(functools.partial(passes.k_best, k=k), fixed)
    used = (bits > 0) & (found > -jnp.inf)[..., None]
    best = with_gradient(found, jnp.sum(jnp.where(used, scores[..., None, :], 0), -1))
    return bits.astype(jnp.int32), jnp.where(jnp.isnan(scores[..., :1]), jnp.nan, best)
