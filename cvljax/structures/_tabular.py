"""What sequences, trees and matchings share: each position takes exactly one option.

Scores are rearranged into tables of shape `(*batch, positions, options)`, and an outcome lists
the options taken. A structure brings its layout and its algorithms for one example; this class
adds batches, padding, types and bad scores.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._arrays import as_lengths, check_count, expand_like, is_float, widen
from cvljax._loops import Loops, each_example, flat_batch, indices
from cvljax.structures._partition import k_best_by_partition
from cvljax.structures._structure import Structure

Tables = tuple[Array, ...]


class Prepared(NamedTuple):
    """Scores in working precision, with nothing left in them but finite numbers and -inf."""

    tables: Tables
    """A padded position must take option 0, which scores 0. Each position's best score is 0."""
    offset: Array
    """What that took away from every outcome's score."""
    length: Array
    bad: Array
    """Whether a real score was NaN or +inf. Such an example's scores are replaced."""

    @property
    def batch(self) -> tuple[int, ...]:
        return self.bad.shape

    @property
    def real(self) -> Array:
        """Shape `(*batch, positions)`."""
        return indices(self.tables[0].shape[-2]) < self.length[..., None]


def take(table: Array, options: Array) -> Array:
    """Each position's entry for its option, which must be in range."""
    picked = jnp.take_along_axis(table, options[..., None].astype(jnp.uint32), -1, mode="clip")
    return picked[..., 0]


class Tabular(Structure):
    """The operations that need only a MAP algorithm."""

    @abc.abstractmethod
    def _arrange(self, scores: Any) -> Tables:
        """Check the scores' shapes, and lay them out. SparseMAP penalises the first table."""

    @abc.abstractmethod
    def _restore(self, tables: Tables) -> Any:
        """The inverse of `_arrange`."""

    @abc.abstractmethod
    def _best(self, loops: Loops, tables: Tables, length: Array) -> Array:
        """One example's best options; if none are allowed, any that score -inf or hold a -1.

        No score is positive.
        """

    def _options(self, outcome: Array, width: int) -> tuple[Array, ...]:
        """The outcome's options in each table; `width` is that of the first."""
        return (outcome,)

    def _sizes(self, lengths: Any, shape: tuple[int, ...]) -> tuple[Array, ArrayLike]:
        """The number of real positions, and of real options in the first table."""
        return as_lengths(lengths, shape[:-2], shape[-2]), shape[-1]

    def _k_best(self, loops: Loops, tables: Tables, length: Array, k: int) -> tuple[Array, Array]:
        def solve(first: Array) -> tuple[Array, Array]:
            return self._scored_best(loops, (first, *tables[1:]), length)

        return k_best_by_partition(loops, solve, tables[0], length, k)

    def _k_best_size(self, k: int, positions: int) -> int | None:
        """`each_example`'s `longest` for `_k_best`."""
        return k * positions

    def _score(self, tables: Tables, outcome: Array) -> Array:
        options = self._options(outcome, tables[0].shape[-1])
        return jnp.sum(sum(map(take, tables, options)), axis=-1)

    def _scored_best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Array]:
        """The best outcome, with 0 for padding, and its score: -inf if there is none."""
        outcome = jnp.where(indices(len(tables[0])) < length, self._best(loops, tables, length), 0)
        valid = jnp.maximum(outcome, 0)
        return valid, jnp.where(jnp.any(outcome < 0), -jnp.inf, self._score(tables, valid))

    def _prepare(self, scores: Any, lengths: Any) -> tuple[Prepared, Any]:
        """The tables, and the scores' type."""
        tables = self._arrange(scores)
        dtype = jnp.result_type(*tables)
        length, width = self._sizes(lengths, tables[0].shape)
        return _clean(tuple(table.astype(dtype) for table in tables), length, width), dtype

    def _finish(self, tables: Tables, prepared: Prepared, dtype: Any) -> Any:
        """Indicators or marginals in the user's layout, zero in padding and NaN if bad."""
        spoil = jnp.where(prepared.bad, jnp.nan, 0)[..., None, None]
        real = prepared.real[..., None]
        return self._restore(tuple(jnp.where(real, t + spoil, 0).astype(dtype) for t in tables))

    def _one_hot(self, outcome: Array, tables: Tables) -> Tables:
        options = self._options(outcome, tables[0].shape[-1])
        return tuple(
            jax.nn.one_hot(jnp.where(outcome < 0, -1, option), table.shape[-1], dtype=table.dtype)
            for option, table in zip(options, tables, strict=True)
        )

    def argmax(self, scores: Any, lengths: Any = None) -> Any:
        """The best outcome as 0/1 indicators; all zero if every outcome is forbidden."""
        prepared, dtype = self._prepare(scores, lengths)
        outcome = _best_outcomes(self, lax.stop_gradient(prepared))
        return self._finish(self._one_hot(outcome, prepared.tables), prepared, dtype)

    def top_k(self, scores: Any, k: int, lengths: Any = None) -> tuple[Array, Array]:
        """The k best outcomes `(*batch, k, positions)` and their scores, best first."""
        check_count(k, "k")
        prepared, dtype = self._prepare(scores, lengths)
        outcomes, best = _top_k(self, prepared, k)
        return outcomes, best.astype(dtype)

    def to_outcome(self, indicators: Any) -> Array:
        """Each position's option, or -1 where it has none."""
        chosen = self._arrange(indicators)[0] > 0
        return jnp.where(chosen.any(-1), jnp.argmax(chosen, -1), -1).astype(jnp.int32)

    def to_indicators(self, outcome: ArrayLike, scores: Any) -> Any:
        """The indicators of `outcome`, with none for a negative entry."""
        tables = self._arrange(scores)
        return self._restore(self._one_hot(check_outcome(outcome, tables, "outcome"), tables))


def check_outcome(outcome: ArrayLike, tables: Tables, name: str) -> Array:
    outcome, positions = jnp.asarray(outcome), tables[0].shape[-2]
    if is_float(outcome) or outcome.shape[-1:] != (positions,):
        raise ValueError(
            f"{name} must be integers of shape (*batch, {positions}), not {outcome.dtype} of "
            f"shape {outcome.shape}."
        )
    return outcome.astype(jnp.int32)


@jax.jit
def _clean(tables: Tables, length: Array, width: ArrayLike) -> Prepared:
    real = (indices(tables[0].shape[-2]) < length[..., None])[..., None]
    option = indices(tables[0].shape[-1])
    filler = jnp.where(real | (option > 0), -jnp.inf, 0)
    first = jnp.where(real & (option < jnp.asarray(width)[..., None, None]), tables[0], filler)
    masked = [widen(first), *(widen(jnp.where(real, table, 0)) for table in tables[1:])]
    bad = ~functools.reduce(jnp.logical_and, [jnp.all(t < jnp.inf, (-2, -1)) for t in masked])
    masked = [jnp.where(bad[..., None, None], 0, table) for table in masked]
    # Every outcome loses the same, and the small differences that matter keep their digits.
    peaks = [jnp.nan_to_num(lax.stop_gradient(t).max(-1, keepdims=True), neginf=0) for t in masked]
    centred = tuple(table - peak for table, peak in zip(masked, peaks, strict=True))
    return Prepared(centred, jnp.sum(sum(peaks), (-2, -1)), length, bad)


@functools.partial(jax.jit, static_argnums=0)
def _best_outcomes(structure: Tabular, prepared: Prepared) -> Array:
    outcome, score = each_example(
        lambda loops, example: structure._scored_best(loops, *example),
        (prepared.tables, prepared.length),
        prepared.batch,
        longest=max(prepared.tables[0].shape[-2:]) + 1,
    )
    return jnp.where((score > -jnp.inf)[..., None], outcome, -1)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _top_k(structure: Tabular, prepared: Prepared, k: int) -> tuple[Array, Array]:
    shape = prepared.tables[0].shape[-2:]
    size = structure._k_best_size(k, shape[0])
    outcomes, found = each_example(
        lambda loops, example: structure._k_best(loops, example[0], example[1], k),
        lax.stop_gradient((prepared.tables, prepared.length)),
        prepared.batch,
        longest=size and max(size, *shape) + 1,
    )
    absent = found == -jnp.inf
    # The search's own scores are in order; these only lend them their gradient.
    again = structure._score(tuple(t[..., None, :, :] for t in prepared.tables), outcomes)
    again = jnp.where(absent, 0, again)
    best = found + prepared.offset[..., None] + (again - lax.stop_gradient(again))
    unused = expand_like(absent, outcomes) | ~prepared.real[..., None, :]
    bad = prepared.bad[..., None]
    return jnp.where(unused | bad[..., None], -1, outcomes), jnp.where(bad, jnp.nan, best)


class Gibbs(Tabular):
    """A tabular structure whose partition function is tractable."""

    @abc.abstractmethod
    def _log_partition(self, tables: Tables, length: Array) -> Array:
        """For one example. Its gradient must be zero where it is -inf."""

    def log_partition(self, scores: Any, lengths: Any = None) -> Array:
        """The log of the sum of exp(score); -inf, with zero gradient, if nothing is allowed."""
        prepared, dtype = self._prepare(scores, lengths)
        total = _over_batch(self, prepared, gradient=False) + prepared.offset
        return jnp.where(prepared.bad, jnp.nan, total).astype(dtype)

    def marginals(self, scores: Any, lengths: Any = None) -> Any:
        """Each part's probability under p(z) ~ exp(score(z)); zero if nothing is allowed."""
        prepared, dtype = self._prepare(scores, lengths)
        return self._finish(_over_batch(self, prepared, gradient=True), prepared, dtype)


@functools.partial(jax.jit, static_argnames=("structure", "gradient"))
def _over_batch(structure: Gibbs, prepared: Prepared, *, gradient: bool) -> Any:
    fn: Callable[..., Any] = structure._log_partition
    fn = jax.vmap(jax.grad(fn) if gradient else fn)
    return flat_batch(lambda args: fn(*args), (prepared.tables, prepared.length), prepared.batch)
