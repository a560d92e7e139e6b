"""Vectors and symmetric matrices with one entry per slot.

They are allocated for the solver's capacity, but on a CPU only the first `used` slots are
touched, so an easy input does not pay for a hard one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._loops import TILE, Loops, put, window


def allocation(capacity: int) -> int:
    """Whole tiles, with a spare slot for a vertex that is about to replace another."""
    return (capacity // TILE + 1) * TILE


def resize(x: Array, size: int) -> Array:
    """Cut or zero-pad every axis to `size` slots."""
    return put(jnp.zeros_like(x, shape=(size,) * x.ndim), x[(slice(size),) * x.ndim])


class Slots(NamedTuple):
    loops: Loops
    used: Array

    def map(self, fn: Callable[[Array], Array], rows: Array, like: Array) -> Array:
        """A vector `like` this with one number per row; `fn` takes several rows at a time."""

        def fill(first: Any, count: int, result: Array) -> Array:
            return put(result, fn(window(rows, (first,), (count,))), first)

        return self.loops.windows(fill, jnp.zeros_like(like), used=self.used, size=len(like))

    def _over_columns(self, body: Callable[[Any, int, Array], Array], start: Array) -> Array:
        return self.loops.windows(body, start, used=self.used, size=len(start), tiled=True)

    def row(self, matrix: Array, slot: Array) -> Array:
        """A copy of a row. XLA would put off a plain read, and copy the matrix to allow that."""

        def copy(left: Any, width: int, row: Array) -> Array:
            return put(row, window(matrix, (slot, left), (1, width))[0], left)

        return self._over_columns(copy, jnp.zeros(len(matrix), matrix.dtype))

    def times(self, matrix: Array, vector: Array, less: Array | float = 0) -> Array:
        """`(matrix - less) @ vector`."""

        def columns(left: Any, width: int, result: Array) -> Array:
            def add(top: Any, height: int, total: Array) -> Array:
                block = window(matrix, (top, left), (height, width)) - less
                return total + jnp.sum(block * window(vector, (top,), (height,))[:, None], axis=0)

            zeros = jnp.zeros(width, vector.dtype)
            total = self.loops.windows(add, zeros, used=self.used, size=len(vector))
            return put(result, total, left)

        return self._over_columns(columns, jnp.zeros_like(vector))

    def add_outer(self, matrix: Array, vector: Array, scale: Array) -> Array:
        """`matrix + scale * outer(vector, vector)`."""
        scaled = scale * vector

        def columns(left: Any, width: int, matrix: Array) -> Array:
            across = window(vector, (left,), (width,))

            def add(top: Any, height: int, matrix: Array) -> Array:
                change = window(scaled, (top,), (height,))[:, None] * across
                return put(matrix, window(matrix, (top, left), (height, width)) + change, top, left)

            return self.loops.windows(add, matrix, used=self.used, size=len(vector))

        return self._over_columns(columns, matrix)

    def set_cross(self, matrix: Array, vector: Array, slot: Array) -> Array:
        """Write `vector` as the row and the column of `slot`."""

        def write(top: Any, height: int, matrix: Array) -> Array:
            return put(matrix, window(vector, (top,), (height,))[:, None], top, slot)

        return self.loops.windows(
            write, put(matrix, vector, slot), used=self.used, size=len(vector)
        )
