"""Matchings, by the Kuhn-Munkres method in its shortest-path form."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import as_float, as_lengths
from cvljax._core.loops import Loops, at, indices, put, window
from cvljax.structures._matchings.matching_rounds import best_columns
from cvljax.structures._tabular import Tables, Tabular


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

    Examples:
        >>> Matching().argmax(jnp.array([[2.0, 1.0, 0.0], [3.0, 0.0, 0.0]])).tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """

    def _arrange(self, scores: Any) -> Tables:
        table = as_float(scores, "scores")
        if table.ndim < 2 or not 0 < table.shape[-2] <= table.shape[-1]:
            raise ValueError(
                f"scores must have shape (*batch, n, m) with 1 <= n <= m, not {table.shape}. "
                "With more rows than columns, transpose them."
            )
        return (table,)

    def _restore(self, tables: Tables) -> Array:
        return tables[0]

    def _sizes(self, lengths: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
        if lengths is not None and not (isinstance(lengths, tuple | list) and len(lengths) == 2):
            raise ValueError("lengths must be a pair (rows, columns) for a Matching.")
        rows, columns = (None, None) if lengths is None else lengths
        return (
            as_lengths(rows, shape[:-2], shape[-2], "lengths[0]"),
            as_lengths(columns, shape[:-2], shape[-1], "lengths[1]"),
        )

    def _best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Any]:
        (table,) = tables
        if loops.in_step:
            return best_columns(loops, table, length)
        rows, columns = table.shape
        start = _Matched(
            jnp.full(rows, -1, jnp.int32),
            jnp.full(columns, -1, jnp.int32),
            jnp.zeros_like(table[0]),
        )
        matched = loops.count(0, length, lambda r, m: _add_row(loops, table, r, m), start)
        return matched.column_of, matched.prices

    def _constraints(self, positions: int, options: int) -> "_Columns":
        return _Columns(positions, options)

    def _as_given(self, length: Array, width: Array) -> Any:
        return length, width

    def marginals(self, scores: Any, lengths: Any = None) -> NoReturn:
        raise _intractable("Gibbs marginals")

    def log_partition(self, scores: Any, lengths: Any = None) -> NoReturn:
        raise _intractable("log_partition")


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
        "and top_k, and cvljax.sparsemap and cvljax.k_sparsemax give sparse marginals."
    )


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
