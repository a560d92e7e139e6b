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

from cvljax._core.arrays import as_lengths, below, check_count, expand_like, is_float, widen
from cvljax._core.batches import each_example
from cvljax._core.loops import Loops, indices
from cvljax._core.sharding import over_shards
from cvljax.structures._examples import layout
from cvljax.structures._log_space import with_gradient
from cvljax.structures._partition import k_best_by_partition
from cvljax.structures._polytopes.codes import Codes
from cvljax.structures._polytopes.indicators import Padded
from cvljax.structures._polytopes.polytope import Constraints, Described
from cvljax.structures._structure import Structure, overrides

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
        return below(self.length, self.tables[0].shape[-2])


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
    def _best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Any]:
        """One example's best options; if none are allowed, any that score -inf or hold a -1.

        Beside them are the dual variables that `_constraints` can start from, or `None`.
        """

    def _constraints(self, positions: int, options: int) -> Constraints | None:
        return None

    def _options(self, outcome: Array, width: int) -> tuple[Array, ...]:
        """The outcome's options in each table; `width` is that of the first."""
        return (outcome,)

    def _shown(self, options: Array, shape: tuple[int, ...]) -> Array:
        """The user's form of options in a first table of this shape, where -1 stands for none."""
        return options

    def _taken(self, outcome: Array, shape: tuple[int, ...]) -> Array:
        """The inverse of `_shown`. An entry out of range gives an option beyond the table."""
        return outcome

    def _agreeing(self, outcome: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Which positions of a target have a label, and the options that agree with it."""
        options = self._taken(outcome, shape)
        return options >= 0, jax.nn.one_hot(options, shape[-1], dtype=bool)

    @property
    def _unpenalised_options(self) -> int:
        """So many of each position's first options are no parts, and stand for taking none."""
        return 0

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

    def _padded_best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Any]:
        """`_best`, with option 0 for padding."""
        outcome, duals = self._best(loops, tables, length)
        return jnp.where(indices(len(tables[0])) < length, outcome, 0), duals

    def _scored_best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Array]:
        return self._scored(tables, self._padded_best(loops, tables, length)[0])

    def _scored(self, tables: Tables, outcome: Array) -> tuple[Array, Array]:
        """An oracle's answer with valid options, and its score: -inf if it is no outcome."""
        valid = jnp.maximum(outcome, 0)
        return valid, jnp.where(jnp.any(outcome < 0), -jnp.inf, self._score(tables, valid))

    def _checked(self, scores: Any, lengths: Any) -> tuple[Tables, tuple[Array, Array]]:
        """Tables of one dtype, and the real positions and options of each example."""
        tables = self._arrange(scores)
        dtype, shape = jnp.result_type(*tables), tables[0].shape
        length, width = self._sizes(lengths, shape)
        return tuple(t.astype(dtype) for t in tables), (length, jnp.broadcast_to(width, shape[:-2]))

    def _clean(self, tables: Tables, length: Array, width: Array) -> Prepared:
        prepared: Prepared = _clean(tables, length, width)
        return prepared

    def _per_example(self, fn: Callable[[Prepared, Any], Any], scores: Any, lengths: Any) -> Any:
        """`fn(prepared, dtype)`, on each device's own examples."""
        tables, sizes = self._checked(scores, lengths)
        return over_shards(
            lambda args: fn(_clean(args[0], *args[1]), args[0][0].dtype),
            (tables, sizes),
            sizes[0].shape,
        )

    def _describe(self, scores: Any, lengths: Any) -> Described:
        tables, sizes = self._checked(scores, lengths)
        penalties = (1.0, *[0.0] * (len(tables) - 1))
        if overrides(self):
            scores = self._restore(tables)
            given = None if lengths is None else self._as_given(*sizes)
            return Described(
                Padded(*layout(scores, sizes[0].shape), penalties, self), scores, given
            )
        return Described(Codes(*layout(tables, sizes[0].shape), penalties, self), tables, sizes)

    def _like_indicators(self, scores: Any) -> Any:
        """A transition matrix that the batch shares still has marginals per example and step."""
        return self._restore(self._arrange(scores))

    def _as_given(self, length: Array, width: Array) -> Any:
        """The argument `lengths` that stands for these sizes."""
        return length

    def _real_parts(self, scores: Any, lengths: Any) -> Any:
        """Masks shaped like the scores."""
        tables, (length, width) = self._checked(scores, lengths)
        rows, first = _real_in_first(tables[0], length, width)
        return self._restore((first, *(jnp.broadcast_to(rows, t.shape) for t in tables[1:])))

    def _real_entries(self, real_parts: Any) -> Array:
        """Which entries of an outcome are not padding."""
        return jnp.any(self._arrange(real_parts)[0] > 0, axis=-1)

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

        def best(prepared: Prepared, dtype: Any) -> Any:
            outcome = _best_outcomes(self, lax.stop_gradient(prepared))
            return self._finish(self._one_hot(outcome, prepared.tables), prepared, dtype)

        return self._per_example(best, scores, lengths)

    def top_k(self, scores: Any, k: int, lengths: Any = None) -> tuple[Array, Array]:
        """The k best outcomes `(*batch, k, ...)` and their scores, best first."""
        check_count(k, "k")
        return self._ranked(scores, k, lengths, by_argmax=False)

    def _top_k_by_argmax(self, scores: Any, k: int, lengths: Any) -> tuple[Array, Array]:
        """`top_k` over the outcomes of a subclass's own `argmax`."""
        return self._ranked(scores, k, lengths, by_argmax=True)

    def _k_best_by_argmax(
        self, loops: Loops, tables: Tables, length: Array, k: int
    ) -> tuple[Array, Array]:
        lengths = self._as_given(length, jnp.full_like(length, tables[0].shape[1]))

        def solve(first: Array) -> tuple[Array, Array]:
            best = self.argmax(self._restore((first, *tables[1:])), lengths)
            outcome = jnp.where(indices(len(first)) < length, _chosen(self._arrange(best)[0]), 0)
            return self._scored((first, *tables[1:]), outcome)

        return k_best_by_partition(loops, solve, tables[0], length, k)

    def _ranked(self, scores: Any, k: int, lengths: Any, by_argmax: bool) -> tuple[Array, Array]:
        def ranked(prepared: Prepared, dtype: Any) -> tuple[Array, Array]:
            outcomes, best = _top_k(self, prepared, k, by_argmax)
            return self._shown(outcomes, prepared.tables[0].shape), best.astype(dtype)

        result: tuple[Array, Array] = self._per_example(ranked, scores, lengths)
        return result

    def to_outcome(self, indicators: Any) -> Array:
        """Each position's option, or -1 where it has none."""
        first = self._arrange(indicators)[0]
        return self._shown(_chosen(first), first.shape)

    def to_indicators(self, outcome: ArrayLike, scores: Any) -> Any:
        """The indicators of `outcome`, with none for a negative entry."""
        tables, outcome = self._arrange(scores), jnp.asarray(outcome)
        shape = tables[0].shape
        options = jax.ShapeDtypeStruct(shape[-2:-1], jnp.int32)
        wanted = jax.eval_shape(lambda x: self._shown(x, shape), options).shape
        if is_float(outcome) or outcome.shape[-len(wanted) :] != wanted:
            raise ValueError(
                f"outcome must be integers of shape (*batch, {', '.join(map(str, wanted))}), not "
                f"{outcome.dtype} of shape {outcome.shape}."
            )
        return self._restore(self._one_hot(self._taken(outcome.astype(jnp.int32), shape), tables))


def _chosen(table: Array) -> Array:
    chosen = table > 0
    return jnp.where(chosen.any(-1), jnp.argmax(chosen, -1), -1).astype(jnp.int32)


def _real_in_first(table: Array, length: Array, width: Array) -> tuple[Array, Array]:
    """Which rows of the first table are real, and which of its entries."""
    rows = below(length, table.shape[-2])[..., None]
    return rows, rows & below(width, table.shape[-1])[..., None, :]


@jax.jit
def _clean(tables: Tables, length: Array, width: Array) -> Prepared:
    real, entries = _real_in_first(tables[0], length, width)
    later = lax.broadcasted_iota(jnp.int32, entries.shape, entries.ndim - 1) > 0
    first = jnp.where(entries, tables[0], jnp.where(real | later, -jnp.inf, 0))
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


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _top_k(structure: Tabular, prepared: Prepared, k: int, by_argmax: bool) -> tuple[Array, Array]:
    shape = prepared.tables[0].shape[-2:]
    size = None if by_argmax else structure._k_best_size(k, shape[0])
    k_best = structure._k_best_by_argmax if by_argmax else structure._k_best
    outcomes, found = each_example(
        lambda loops, example: k_best(loops, example[0], example[1], k),
        lax.stop_gradient((prepared.tables, prepared.length)),
        prepared.batch,
        longest=size and max(size, *shape) + 1,
    )
    absent = found == -jnp.inf
    again = structure._score(tuple(t[..., None, :, :] for t in prepared.tables), outcomes)
    best = with_gradient(found + prepared.offset[..., None], jnp.where(absent, 0, again))
    unused = expand_like(absent, outcomes) | ~prepared.real[..., None, :]
    bad = prepared.bad[..., None]
    return jnp.where(unused | bad[..., None], -1, outcomes), jnp.where(bad, jnp.nan, best)
