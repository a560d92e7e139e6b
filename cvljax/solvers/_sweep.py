"""Inverting a positive semi-definite matrix in few steps, by the sweep operator (Goodnight, 1979).

Unlike a Cholesky factorisation it can pass over rows that depend on earlier ones, and it stops
after the rows that are in use.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cvljax._core.loops import Loops, at, first_true, gather, indices, largest_in_batch

# Rows per pass over the matrix.
_BLOCK = 8


def invert(
    loops: Loops, row_of: Callable[[Array], Array], chosen: Array, least: ArrayLike
) -> tuple[Array, Array]:
    """The inverse over the `chosen` rows whose pivot exceeds `least`, and which those are."""
    size, rank = len(chosen), jnp.where(chosen, jnp.cumsum(chosen) - 1, -1)
    turns = largest_in_batch(-(-jnp.sum(chosen) // _BLOCK))

    def block(turn: Array) -> tuple[Array, Array]:
        """One-hot rows, which are blank after the last that is chosen, and their indices."""
        own = rank[None] == (turn * _BLOCK + indices(_BLOCK))[:, None]
        return own, jax.vmap(first_true)(own)

    def fill(turn: Array, matrix: Array) -> Array:
        own, places = block(turn)
        rows = jnp.where(chosen[None], jax.vmap(row_of)(places), 0)
        return matrix.at[jnp.where(own.any(1), places, size)].set(rows, mode="drop")

    def sweep(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (matrix, live), (own, places) = carry, block(turn)
        panel, swept = gather(matrix, places), jnp.zeros_like(live)
        for i in range(_BLOCK):
            pivot = at(panel[i], places[i])
            joins = own[i].any() & (pivot > least)
            row = panel[i] - own[i]
            scaled = jnp.where(joins, row / pivot, 0)
            panel -= jnp.outer(gather(row, places), scaled)
            matrix -= jnp.outer(row, scaled)
            swept |= own[i] & joins
        # Each update is right everywhere but on its own pivot.
        return matrix - 2 * jnp.diag(swept.astype(matrix.dtype)), live | swept

    blank = jnp.zeros((size, size), jnp.asarray(least).dtype)
    start = loops.count(0, turns, fill, blank), jnp.zeros_like(chosen)
    matrix, live = loops.count(0, turns, sweep, start)
    return jnp.where(jnp.outer(live, live), -matrix, 0), live
