"""A structure whose every operation comes from one dynamic program."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import check_count, expand_like, widen
from cvljax._core.loops import flat_batch
from cvljax._core.sharding import over_shards
from cvljax._core.tracing import vary, varying_axes
from cvljax.structures._distribution import Distribution
from cvljax.structures._log_space import with_gradient
from cvljax.structures._polytopes.polytope import flatten
from cvljax.structures._programs import passes
from cvljax.structures._programs.recursion import Program, Recursion


class Programmed(Distribution):
    @abc.abstractmethod
    def _program(self, recursion: Recursion, scores: Any, lengths: Any) -> Array:
        """For one example's clean scores."""

    def _real_parts(self, scores: Any, lengths: Any) -> Any:
        """Masks shaped like the scores."""
        return jax.tree.map(lambda x: jnp.ones(x.shape, bool), scores)

    def _bound(self, lengths: Any) -> Program:
        return lambda recursion, scores: self._program(recursion, scores, lengths)

    def _each(self, fn: Callable[..., Any], batch: tuple[int, ...], *args: Any) -> Any:
        """A pass for each example, of arguments that are its lengths, its scores and any more."""

        def one(args: Any) -> Any:
            return fn(self._bound(args[0]), *args[1:])

        return flat_batch(jax.vmap(one), vary(args, varying_axes(args)), batch)

    def _oracle(self, loops: Any, scores: Any, lengths: Any) -> tuple[Any, Array]:
        """One example's best indicators, and whether it has any."""
        parts, total = passes.best(self._bound(lengths), scores)
        return parts, total > -jnp.inf

    def _operate(self, operation: Callable[..., Any], scores: Any, lengths: Any, *more: Any) -> Any:
        scores, lengths, batch = self._batched(scores, lengths)
        return over_shards(lambda args: operation(self, *args, *more), (scores, lengths), batch)

    def _outcomes(self, parts: Any, exists: Array) -> Array:
        outcomes = self.to_outcome(parts)
        return jnp.where(expand_like(exists, outcomes), outcomes, -1)

    def _sample(self, keys: Array, scores: Any, lengths: Any) -> Array:
        parts, total = self._each(passes.sample, keys.shape, lengths, scores, keys)
        return self._outcomes(parts, total > -jnp.inf)

    def argmax(self, scores: Any, lengths: Any = None) -> Any:
        """The best outcome as 0/1 indicators; all zero if every outcome is forbidden."""
        return self._operate(_argmax, scores, lengths)

    def marginals(self, scores: Any, lengths: Any = None) -> Any:
        """Each part's probability under p(z) ~ exp(score(z)); zero if nothing is allowed."""
        return self._operate(_marginals, scores, lengths)

    def log_partition(self, scores: Any, lengths: Any = None) -> Array:
        """The log of the sum of exp(score); -inf, with zero gradient, if nothing is allowed."""
        total: Array = self._operate(_log_partition, scores, lengths)
        return total

    def top_k(self, scores: Any, k: int, lengths: Any = None) -> tuple[Array, Array]:
        """The k best outcomes `(*batch, k, ...)` and their scores, best first."""
        check_count(k, "k")
        found: tuple[Array, Array] = self._operate(_top_k, scores, lengths, k)
        return found


def _dtype(scores: Any) -> Any:
    return jnp.result_type(*jax.tree.leaves(scores))


def _prepared(structure: Programmed, scores: Any, lengths: Any) -> tuple[Any, Array]:
    dtype = _dtype(scores)
    return structure._cleaned(jax.tree.map(lambda x: widen(x.astype(dtype)), scores), lengths)


def _finished(structure: Programmed, parts: Any, bad: Array, scores: Any, lengths: Any) -> Any:
    def finish(x: Array, real: Array) -> Array:
        return jnp.where(real & expand_like(bad, x), jnp.nan, x).astype(_dtype(scores))

    return jax.tree.map(finish, parts, structure._real_parts(scores, lengths))


@functools.partial(jax.jit, static_argnums=0)
def _argmax(structure: Programmed, scores: Any, lengths: Any) -> Any:
    clean, bad = _prepared(structure, lax.stop_gradient(scores), lengths)
    parts, total = structure._each(passes.best, bad.shape, lengths, clean)
    parts = jax.tree.map(lambda x: jnp.where(expand_like(total > -jnp.inf, x), x, 0), parts)
    return _finished(structure, parts, bad, scores, lengths)


@functools.partial(jax.jit, static_argnums=0)
def _marginals(structure: Programmed, scores: Any, lengths: Any) -> Any:
    clean, bad = _prepared(structure, scores, lengths)
    means = structure._each(jax.grad(passes.log_partition, 1), bad.shape, lengths, clean)
    return _finished(structure, means, bad, scores, lengths)


@functools.partial(jax.jit, static_argnums=0)
def _log_partition(structure: Programmed, scores: Any, lengths: Any) -> Array:
    clean, bad = _prepared(structure, scores, lengths)
    total = structure._each(passes.log_partition, bad.shape, lengths, clean)
    return jnp.where(bad, jnp.nan, total).astype(_dtype(scores))


@functools.partial(jax.jit, static_argnums=(0, 3))
def _top_k(structure: Programmed, scores: Any, lengths: Any, k: int) -> tuple[Array, Array]:
    clean, bad = _prepared(structure, scores, lengths)
    k_best = functools.partial(passes.k_best, k=k)
    parts, found = structure._each(k_best, bad.shape, lengths, lax.stop_gradient(clean))
    exists = (found > -jnp.inf) & ~bad[..., None]
    used = (flatten(parts, found.shape) > 0) & exists[..., None]
    best = with_gradient(found, jnp.where(used, flatten(clean, bad.shape)[..., None, :], 0).sum(-1))
    best = jnp.where(bad[..., None], jnp.nan, best).astype(_dtype(scores))
    return structure._outcomes(parts, exists), best
