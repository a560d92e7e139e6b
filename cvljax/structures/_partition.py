"""The k best outcomes from a MAP algorithm alone (Lawler, 1972)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.loops import Loops, at, first_max, indices, put


class _Search(NamedTuple):
    outcomes: Array
    scores: Array
    tables: Array
    """For each outcome found, the table that allows just the subset it was the best of."""
    rivals: Array
    """Entry (r, j): the best of subset r that first differs from outcome r at position j."""
    rival_scores: Array


def _branch(table: Array, outcome: Array, position: Array) -> Array:
    """Allow only outcomes that first differ from `outcome` at `position`."""
    row = indices(table.shape[0])[:, None]
    same = indices(table.shape[1])[None] == outcome[:, None]
    return jnp.where(jnp.where(same, row == position, row < position), -jnp.inf, table)


def k_best_by_partition(
    loops: Loops,
    solve: Callable[[Array], tuple[Array, Array]],
    table: Array,
    length: Array,
    k: int,
) -> tuple[Array, Array]:
    """The outcomes and scores, in `k * length` calls of `solve(table) -> (outcome, score)`."""
    size = len(table)

    def find_next(rank: Array, search: _Search) -> _Search:
        subset, outcome = at(search.tables, rank - 1), at(search.outcomes, rank - 1)
        ceiling = at(search.scores, rank - 1)

        positions = jnp.where(ceiling > -jnp.inf, length, 0)

        def rival_at(position: Array) -> tuple[Array, Array]:
            rival, score = solve(_branch(subset, outcome, position))
            # Rounding must not rank a subset above the set that holds it.
            return rival, jnp.where(position < positions, jnp.minimum(score, ceiling), -jnp.inf)

        def add(first: Any, found: tuple[Array, Array], pool: Any) -> tuple[Array, Array]:
            slot = (rank - 1) * size + first
            return put(pool[0], found[0], slot), put(pool[1], found[1], slot)

        pool = search.rivals, search.rival_scores
        if loops.in_step:
            rivals, scores = add(0, jax.vmap(rival_at)(indices(size)), pool)
        else:
            rivals, scores = loops.count(0, positions, lambda i, x: add(i, rival_at(i), x), pool)
        score, slot = first_max(scores)
        parent, position = jnp.divmod(slot, size)
        subset = _branch(at(search.tables, parent), at(search.outcomes, parent), position)
        return _Search(
            put(search.outcomes, at(rivals, slot), rank),
            put(search.scores, score, rank),
            put(search.tables, subset, rank),
            rivals,
            put(scores, -jnp.inf, slot),
        )

    best, score = solve(table)
    start = _Search(
        jnp.tile(best, (k, 1)),
        jnp.full(k, score),
        jnp.tile(table, (k, 1, 1)),
        jnp.zeros((k * size, size), jnp.int32),
        jnp.full(k * size, -jnp.inf, table.dtype),
    )
    found = loops.count(1, k, find_next, start)
    return found.outcomes, found.scores
