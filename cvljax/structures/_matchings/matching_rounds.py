"""The best matching in few, wide steps: Kuhn-Munkres with many augmenting paths at once.

Bellman-Ford finds each row's cheapest way to a free column, in which it takes a column and the
rows that it displaces move on. These ways form one tree per free column, so one waiting row per
tree can be matched in the same round. A free column's price stays 0, as a wide table needs.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._core.loops import Loops, first_maxima, gather, indices
from cvljax.structures._log_space import finite_or_zero
from cvljax.structures._pointers import follow

# The relaxations between two waits for the host. More would launch more kernels in vain.
_RELAXATIONS = 6


class _Round(NamedTuple):
    column_of: Array
    row_of: Array
    prices: Array
    """Under these, every matched row has the column that it likes best."""
    cost: Array
    """The regrets along the cheapest way yet from each row to a free column."""
    wish: Array
    """The first column of that way."""


def best_columns(loops: Loops, table: Array, length: Array) -> tuple[Array, Array]:
    """Each row's column, or -1 where none is left for it, and the columns' prices."""
    row, column = map(indices, table.shape)
    # Each row breaks ties from another column on, or flat scores would match one row per round.
    order = (row[:, None] + column[None]) % len(column)
    table = jnp.take_along_axis(table, order, axis=1)
    table = jnp.where((row < length)[:, None], table, -jnp.inf)

    def to_free(old: _Round, cost: Array) -> Array:
        """What it costs to free each column."""
        return jnp.where(old.row_of < 0, 0, gather(cost, jnp.maximum(old.row_of, 0)))

    def search(old: _Round) -> tuple[Array, Array, Array]:
        """The costs and wishes, and a cost up to which they are final."""
        values = table - gather(old.prices, order)
        held = (order == old.column_of[:, None]) | (old.column_of < 0)[:, None]
        own = finite_or_zero(jnp.max(jnp.where(held, values, -jnp.inf), axis=1, keepdims=True))
        # With no negative regret and only strict gains, the wishes cannot form a cycle.
        regrets, cost, wish = jnp.maximum(own - values, 0), old.cost, old.wish
        for _ in range(_RELAXATIONS):
            offers = regrets + gather(to_free(old, cost), order)
            best, place = first_maxima(-offers, 1)
            better = -best < cost
            cost = jnp.where(better, -best, cost)
            wish = jnp.where(better, (row + place) % len(column), wish)
        return cost, wish, jnp.min(jnp.where(better, cost, jnp.inf))

    def advance(old: _Round) -> tuple[_Round, Array]:
        cost, wish, final = search(old)
        waiting = (old.column_of < 0) & (row < length)
        settled = ~jnp.any(waiting & (cost > final))
        displaced = gather(old.row_of, wish)
        last, passes = follow(jnp.where(displaced < 0, row, displaced))
        able, goal = waiting & settled & (cost < jnp.inf), gather(wish, last)
        rivals = jnp.where(able[None] & (goal[:, None] == goal[None]), cost[None], jnp.inf)
        wins = able & (jnp.argmin(rivals, axis=1) == row)
        moves = wins | jnp.any(wins[:, None] & passes, axis=0)
        column_of = jnp.where(moves, wish, old.column_of)
        holds = column_of[:, None] == column[None]
        # A larger rise than the winners need would only cost digits.
        rise = jnp.minimum(to_free(old, cost), jnp.max(jnp.where(wins, cost, 0)))
        new = _Round(
            column_of=column_of,
            row_of=jnp.max(jnp.where(holds, row[:, None], -1), axis=0),
            prices=old.prices + rise,
            cost=jnp.where(settled, jnp.inf, cost),
            wish=wish,
        )
        return new, ~settled | (wins.any() & jnp.any(waiting & ~wins))

    prices, cost = jnp.zeros_like(table[0]), jnp.full_like(table[:, 0], jnp.inf)
    start = _Round(0 * row - 1, 0 * column - 1, prices, cost, 0 * row)
    end = loops.settle(advance, start)
    return end.column_of, end.prices
