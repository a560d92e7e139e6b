"""Tabular structures whose partition function is tractable."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.loops import flat_batch
from cvljax.structures._distribution import Batch, Distribution
from cvljax.structures._programs import passes
from cvljax.structures._programs.recursion import Program, Recursion
from cvljax.structures._tabular import Prepared, Tables, Tabular


class Gibbs(Tabular, Distribution):
    @abc.abstractmethod
    def _program(self, recursion: Recursion, tables: Tables, length: Array) -> Array:
        """For one example. A structure that has none overrides `_log_partition` and `_draw`."""

    def _bound(self, length: Array) -> Program:
        return lambda recursion, tables: self._program(recursion, tables, length)

    def _log_partition(self, tables: Tables, length: Array) -> Array:
        """For one example. Its gradient must be zero where it is -inf."""
        return passes.log_partition(self._bound(length), tables)

    def _draw(self, keys: Array, tables: Tables, length: Array) -> Array:
        """Each example's options, or -1."""

        def one(args: Any) -> Array:
            parts, total = passes.sample(self._bound(args[2]), args[1], args[0])
            return jnp.where(total > -jnp.inf, jnp.argmax(parts[0], axis=-1), -1)

        return jnp.asarray(flat_batch(jax.vmap(one), (keys, tables, length), keys.shape))

    def _prepared(self, scores: Any, lengths: Any) -> Prepared:
        tables, sizes = self._checked(scores, lengths)
        return self._clean(tables, *sizes)

    def _batched(self, scores: Any, lengths: Any) -> Batch:
        tables, sizes = self._checked(scores, lengths)
        return Batch(self._restore(tables), self._as_given(*sizes), sizes[0].shape)

    def _cleaned(self, scores: Any, lengths: Any) -> tuple[Any, Array]:
        prepared = self._prepared(scores, lengths)
        return self._restore(prepared.tables), prepared.bad

    def _indicated(self, outcome: Array, scores: Any, lengths: Any) -> tuple[Any, Array]:
        prepared = self._prepared(scores, lengths)
        options = jnp.where(prepared.real, self._taken(outcome, prepared.tables[0].shape), -1)
        return self._restore(self._one_hot(options, prepared.tables)), ~prepared.bad

    def _sample(self, keys: Array, scores: Any, lengths: Any) -> Array:
        prepared = self._prepared(scores, lengths)
        options = self._draw(keys, prepared.tables, prepared.length)
        return self._shown(jnp.where(prepared.real, options, -1), prepared.tables[0].shape)

    def log_partition(self, scores: Any, lengths: Any = None) -> Array:
        """The log of the sum of exp(score); -inf, with zero gradient, if nothing is allowed."""

        def total(prepared: Prepared, dtype: Any) -> Array:
            found = _over_batch(self, prepared, gradient=False) + prepared.offset
            return jnp.where(prepared.bad, jnp.nan, found).astype(dtype)

        result: Array = self._per_example(total, scores, lengths)
        return result

    def marginals(self, scores: Any, lengths: Any = None) -> Any:
        """Each part's probability under p(z) ~ exp(score(z)); zero if nothing is allowed."""

        def means(prepared: Prepared, dtype: Any) -> Any:
            return self._finish(_over_batch(self, prepared, gradient=True), prepared, dtype)

        return self._per_example(means, scores, lengths)


@functools.partial(jax.jit, static_argnames=("structure", "gradient"))
def _over_batch(structure: Gibbs, prepared: Prepared, *, gradient: bool) -> Any:
    fn: Callable[..., Any] = structure._log_partition
    fn = jax.vmap(jax.grad(fn) if gradient else fn)
    return flat_batch(lambda args: fn(*args), (prepared.tables, prepared.length), prepared.batch)
