"""Matchings, by the Kuhn-Munkres method in its shortest-path form."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import as_float, as_sizes
from cvljax._core.loops import Loops, at, indices, put, window
from cvljax.structures._matchings.matching_rounds import best_columns
from cvljax.structures._tabular import Tables, Tabular

_UNMATCHED = -2


class _Matched(NamedTuple):
    column_of: Array
    row_of: Array
    prices: Array
    """Under these, every matched row has the column that it likes best."""


class _Search(NamedTuple):
    """Dijkstra's search from a new row to a free column."""

    gains: Array
    """The best change of the total score that frees each column."""
    via: Array
    seen: Array
    column: Array
    gain: Array


@dataclasses.dataclass(frozen=True)
class Matching(Tabular):
    """Each of n rows takes its own one of m >= n columns. An outcome is each row's column.

    Scores are `(*batch, n, m)`, and `lengths` is a pair `(rows, columns)`. An example with more
    real rows than real columns has no outcome.

    Attributes:
        partial: A row may stay unmatched, which scores 0, and rows may outnumber the columns. Such
            a row's outcome is -2. `to_outcome` is given no lengths, so it says that of padding too.

    Examples:
        >>> Matching().argmax(jnp.array([[2.0, 1.0, 0.0], [3.0, 0.0, 0.0]])).tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """

    partial: bool = False

    @property
    def _unpenalised_options(self) -> int:
        return int(self.partial)

    def _arrange(self, scores: Any) -> Tables:
        table = as_float(scores, "scores")
        if table.ndim < 2 or 0 in table.shape[-2:]:
            raise ValueError(f"scores must have shape (*batch, n, m), not {table.shape}.")
        if self.partial:
            return (jnp.concatenate([jnp.zeros_like(table[..., :1]), table], axis=-1),)
        if table.shape[-2] > table.shape[-1]:
            raise ValueError(
                f"scores must have shape (*batch, n, m) with 1 <= n <= m, not {table.shape}. "
                "With more rows than columns, transpose them, or use Matching(partial=True)."
            )
        return (table,)

    def _restore(self, tables: Tables) -> Array:
        return tables[0][..., self.partial :]

    def _shown(self, options: Array, shape: tuple[int, ...]) -> Array:
        if not self.partial:
            return options
        return jnp.where(options == 0, _UNMATCHED, jnp.maximum(options - 1, -1))

    def _taken(self, outcome: Array, shape: tuple[int, ...]) -> Array:
        if not self.partial:
            return outcome
        return jnp.where(outcome == _UNMATCHED, 0, jnp.where(outcome < 0, -1, outcome + 1))

    def _sizes(self, lengths: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
        rows, columns = as_sizes(lengths, (*shape[:-1], shape[-1] - self.partial), "Matching")
        return rows, columns + int(self.partial)

    def _best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Any]:
        if not self.partial:
            return _assign(loops, tables[0], length)
        # Each row has a column of its own, for staying unmatched.
        (table,), own = tables, jnp.eye(len(tables[0]), dtype=bool)
        wide = jnp.concatenate([jnp.where(own, table[:, :1], -jnp.inf), table[:, 1:]], axis=1)
        columns = _assign(loops, wide, length)[0]
        return jnp.where(columns < 0, -1, jnp.maximum(columns - len(own) + 1, 0)), None

    def _constraints(self, positions: int, options: int) -> "_Columns | None":
        return None if self.partial else _Columns(positions, options)

    def _as_given(self, length: Array, width: Array) -> Any:
        return length, width - int(self.partial)

    def _top_k_by_argmax(self, scores: Any, k: int, lengths: Any) -> tuple[Array, Array]:
        if self.partial:
            raise ValueError("A partial Matching with its own argmax needs its own top_k too.")
        return super()._top_k_by_argmax(scores, k, lengths)

    def to_outcome(self, indicators: Any) -> Array:
        """Each row's column. A row with none has -1, or -2 in a partial matching."""
        columns = super().to_outcome(indicators)
        return jnp.where(columns < 0, _UNMATCHED, columns) if self.partial else columns

    def marginals(self, scores: Any, lengths: Any = None) -> NoReturn:
        raise _intractable("Gibbs marginals")

    def log_partition(self, scores: Any, lengths: Any = None) -> NoReturn:
        raise _intractable("log_partition")

    def sample(self, key: Array, scores: Any, lengths: Any = None) -> NoReturn:
        raise _intractable("Gibbs sampler")

    def log_prob(self, scores: Any, outcome: Array, lengths: Any = None) -> NoReturn:
        raise _intractable("log_prob")

    def entropy(self, scores: Any, lengths: Any = None) -> NoReturn:
        raise _intractable("entropy")

    def kl(self, scores: Any, other_scores: Any, lengths: Any = None) -> NoReturn:
        raise _intractable("kl")


@dataclasses.dataclass(frozen=True)
class _Columns:
    """No column is used more than once. Constraint j is that of column j."""

    rows: int
    columns: int
    bound: ClassVar[float] = -1.0
    equalities: ClassVar[int] = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def _real(self, length: Array) -> Array:
        return indices(self.rows)[:, None] < length

    def blank_duals(self, dtype: Any) -> Any:
        return jnp.zeros(self.columns, dtype)

    def first(self, duals: Any, length: Array) -> tuple[Array, Array, Array]:
        return jnp.ones((self.columns, 1), bool), jnp.ones(self.columns, bool), duals

    def measure(
        self, loops: Loops, codes: Array, length: Array, table: Array, wanted: Array
    ) -> Array:
        def add(first: Any, count: int, totals: Array) -> Array:
            real, rows = (window(x, (first,), (count,)) for x in (self._real(length), table))
            return totals - jnp.sum(jnp.where(real, rows, 0), axis=0)

        totals = loops.each_row(add, jnp.zeros_like(table[0]), self.rows)
        return jnp.where(wanted, put(jnp.zeros(len(codes), table.dtype), totals, 0), 0)

    def spread(self, loops: Loops, codes: Array, length: Array, amounts: Array) -> Array:
        return jnp.where(self._real(length), -amounts[None, : self.columns], 0)

    def violated(self, loops: Loops, x: Array, length: Array, tol: float) -> None:
        return None


def _intractable(name: str) -> ValueError:
    return ValueError(
        f"A Matching has no {name}: summing over all matchings is #P-complete. It offers argmax "
        "and top_k, and cvljax.sparsemap and cvljax.k_sparsemax give mixtures to sample from."
    )


def _assign(loops: Loops, table: Array, length: Array) -> tuple[Array, Array]:
    """Each row's column, and the columns' prices."""
    if loops.in_step:
        return best_columns(loops, table, length)
    rows, columns = table.shape
    start = _Matched(
        jnp.full(rows, -1, jnp.int32), jnp.full(columns, -1, jnp.int32), jnp.zeros_like(table[0])
    )
    matched = loops.count(0, length, lambda r, m: _add_row(loops, table, r, m), start)
    return matched.column_of, matched.prices


def _add_row(loops: Loops, table: Array, new: Array, matched: _Matched) -> _Matched:
    """Match one more row, moving others along the path that costs least; leave it if none does."""
    column_of, row_of, prices = matched

    def visit(search: _Search, row: Array, offers: Array) -> _Search:
        better = ~search.seen & (offers > search.gains)
        gains = jnp.where(better, offers, search.gains)
        gain, column = loops.first_max(jnp.where(search.seen, -jnp.inf, gains))
        seen = search.seen | (indices(len(gains)) == column)
        return _Search(gains, jnp.where(better, row, search.via), seen, column, gain)

    def displace(search: _Search) -> _Search:
        row = at(row_of, search.column)
        values = at(table, row) - prices
        return visit(search, row, search.gain + (values - at(values, search.column)))

    blank = jnp.full_like(prices, -jnp.inf)
    start = _Search(blank, jnp.zeros_like(row_of), jnp.zeros(len(prices), bool), new, blank[0])
    search = loops.repeat(
        lambda search: (search.gain > -jnp.inf) & (at(row_of, search.column) >= 0),
        displace,
        visit(start, new, at(table, new) - prices),
    )
    found = search.gain > -jnp.inf

    def shift(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        column_of, row_of, column = carry
        row = at(search.via, column)
        freed = jnp.where(row == new, -1, at(column_of, row))
        return put(column_of, column, row), put(row_of, row, column), freed

    path = column_of, row_of, jnp.where(found, search.column, -1)
    column_of, row_of, _ = loops.repeat(lambda carry: carry[2] >= 0, shift, path)
    rise = jnp.where(found & search.seen, search.gains - search.gain, 0)
    return _Matched(column_of, row_of, prices + rise)
