"""What follows from a structure's log-partition, marginals and sampler."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._core.arrays import expand_like, is_float, widen
from cvljax._core.keys import example_keys
from cvljax._core.sharding import over_shards
from cvljax.structures._log_space import finite_or_zero
from cvljax.structures._polytopes.polytope import flatten
from cvljax.structures._structure import Structure


class Batch(NamedTuple):
    """Checked arguments, of which every leaf has the batch axes."""

    scores: Any
    """Shaped like the indicators."""
    lengths: Any
    shape: tuple[int, ...]


class Distribution(Structure):
    """A structure whose Gibbs distribution, p(z) ~ exp(score(z)), is tractable."""

    @abc.abstractmethod
    def _batched(self, scores: Any, lengths: Any) -> Batch: ...

    @abc.abstractmethod
    def _cleaned(self, scores: Any, lengths: Any) -> tuple[Any, Array]:
        """Scores of the same distribution with no NaN or +inf, and which examples had real ones."""

    @abc.abstractmethod
    def _sample(self, keys: Array, scores: Any, lengths: Any) -> Array: ...

    def _indicated(self, outcome: Array, scores: Any, lengths: Any) -> tuple[Any, Array | bool]:
        """An outcome's indicators, whatever its padding holds, and whether it is in range."""
        return self.to_indicators(outcome, scores), True

    def _log_prob(self, scores: Any, parts: Any, lengths: Any, batch: tuple[int, ...]) -> Array:
        """For clean scores, and the indicators of an outcome."""
        chosen = jnp.where(flatten(parts, batch) > 0, flatten(scores, batch), 0)
        total = self.log_partition(scores, lengths)
        return jnp.where(total == -jnp.inf, -jnp.inf, jnp.sum(chosen, -1) - total)

    def _entropy(self, scores: Any, lengths: Any, batch: tuple[int, ...]) -> Array:
        """For clean scores."""
        total, means = self._moments(scores, lengths, batch)
        return _not_negative(total - jnp.sum(means * finite_or_zero(flatten(scores, batch)), -1))

    def _moments(self, scores: Any, lengths: Any, batch: tuple[int, ...]) -> tuple[Array, Array]:
        total = finite_or_zero(self.log_partition(scores, lengths))
        return total, flatten(self.marginals(scores, lengths), batch)

    def _apply(self, fn: Callable[..., Array], given: Batch, other: Any = None) -> Array:
        """`fn(self, scores, lengths, other)`, on each device's own examples."""
        args = jax.tree.map(widen, given.scores), given.lengths, other
        found: Array = over_shards(lambda args: fn(self, *args), args, given.shape)
        return found.astype(jnp.result_type(*jax.tree.leaves(given.scores)))

    def sample(self, key: ArrayLike, scores: Any, lengths: Any = None) -> Array:
        """One outcome per example; -1 throughout if none is allowed, or a score is NaN.

        `key` is one key, or one per example. With the latter, an example's draw does not depend on
        its batch. For several draws, `vmap` over keys.
        """
        scores, lengths, batch = self._batched(scores, lengths)
        args = example_keys(key, batch), lax.stop_gradient(jax.tree.map(widen, scores)), lengths
        drawn: Array = over_shards(functools.partial(_sample, self), args, batch)
        return drawn

    def log_prob(self, scores: Any, outcome: ArrayLike, lengths: Any = None) -> Array:
        """The log-probability of one outcome per example: the negative of a CRF's loss.

        It is `-inf`, with zero gradient, for what is forbidden or no outcome, such as a cycle.
        """
        given, outcome = self._batched(scores, lengths), jnp.asarray(outcome)
        shape = jax.eval_shape(self.to_outcome, given.scores).shape
        if is_float(outcome) or outcome.shape != shape:
            raise ValueError(
                f"outcome must be integers of shape {shape}, not {outcome.dtype} of shape "
                f"{outcome.shape}."
            )
        return self._apply(_log_prob, given, outcome.astype(jnp.int32))

    def entropy(self, scores: Any, lengths: Any = None) -> Array:
        """The entropy in nats; zero if no outcome is allowed."""
        return self._apply(_entropy, self._batched(scores, lengths))

    def kl(self, scores: Any, other_scores: Any, lengths: Any = None) -> Array:
        """KL(p || q) in nats, for p from `scores` and q from `other_scores`.

        It is infinite, with zero gradient, if q forbids an outcome that p allows.
        """
        given, other = self._batched(scores, lengths), self._batched(other_scores, lengths).scores
        ours, theirs = (jax.tree.map(lambda x: str(x.shape), x) for x in (given.scores, other))
        if ours != theirs:
            raise ValueError(f"other_scores must have the shape of scores, {ours}, not {theirs}.")
        return self._apply(_kl, given, jax.tree.map(widen, other))


def _not_negative(x: Array) -> Array:
    """Only rounding makes it so, and the gradient stays."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))


@functools.partial(jax.jit, static_argnums=0)
def _sample(structure: Distribution, args: tuple[Array, Any, Any]) -> Array:
    keys, scores, lengths = args
    scores, bad = structure._cleaned(scores, lengths)
    drawn = structure._sample(keys, scores, lengths)
    return jnp.where(expand_like(bad, drawn), -1, drawn).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=0)
def _log_prob(structure: Distribution, scores: Any, lengths: Any, outcome: Array) -> Array:
    scores, bad = structure._cleaned(scores, lengths)
    parts, in_range = structure._indicated(outcome, scores, lengths)
    # Under scores that favour just its own parts, an outcome is the best one.
    nearest = structure.argmax(jax.tree.map(lambda x: 2 * x - 1, parts), lengths)
    exists = in_range & jnp.all(flatten(nearest, bad.shape) == flatten(parts, bad.shape), -1)
    found = structure._log_prob(scores, parts, lengths, bad.shape)
    return jnp.where(bad, jnp.nan, jnp.where(exists & (found > -jnp.inf), found, -jnp.inf))


@functools.partial(jax.jit, static_argnums=0)
def _entropy(structure: Distribution, scores: Any, lengths: Any, _: None) -> Array:
    scores, bad = structure._cleaned(scores, lengths)
    return jnp.where(bad, jnp.nan, structure._entropy(scores, lengths, bad.shape))


@functools.partial(jax.jit, static_argnums=0)
def _kl(structure: Distribution, scores: Any, lengths: Any, other: Any) -> Array:
    (scores, bad), (other, other_bad) = (structure._cleaned(x, lengths) for x in (scores, other))
    ours, theirs = flatten(scores, bad.shape), flatten(other, bad.shape)
    total, means = structure._moments(scores, lengths, bad.shape)
    change = jnp.sum(means * (finite_or_zero(ours) - finite_or_zero(theirs)), -1)
    found = change - total + finite_or_zero(structure.log_partition(other, lengths))

    # A marginal may underflow, so it takes a search to find an outcome that only q forbids.
    def lure(p: Array, q: Array) -> Array:
        return jnp.where(p == -jnp.inf, -jnp.inf, q == -jnp.inf).astype(p.dtype)

    stray = flatten(structure.argmax(jax.tree.map(lure, scores, other), lengths), bad.shape) > 0
    found = jnp.where(jnp.any(stray & (theirs == -jnp.inf), -1), jnp.inf, _not_negative(found))
    empty = lax.stop_gradient(structure.log_partition(scores, lengths)) == -jnp.inf
    return jnp.where(bad | other_bad, jnp.nan, jnp.where(empty, 0, found))
