"""Vectors and symmetric matrices with one entry per slot.

They are allocated for the solver's capacity, but on a CPU only the first `used` slots are
touched, so an easy input does not pay for a hard one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._core.batches import Trial
from cvljax._core.loops import TILE, Loops, put, whole_tiles, window

T = TypeVar("T")


def allocation(capacity: int) -> int:
    """Whole tiles, with a spare slot for a vertex that is about to replace another."""
    return whole_tiles(capacity + 1)


def resize(x: Array, size: int, axis: int = 0) -> Array:
    """Cut or zero-pad one axis to `size` slots."""
    padding = [(0, size - x.shape[axis] if each == axis else 0, 0) for each in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), padding)


class Slots(NamedTuple):
    loops: Loops
    used: Array

    def map(self, fn: Callable[[Array], T], rows: Array, zeros: T) -> T:
        """Vectors like `zeros`, with one number per row; `fn` takes several rows at a time."""

        def fill(first: Any, count: int, results: T) -> T:
            found = fn(window(rows, (first,), (count,)))
            filled: T = jax.tree.map(lambda *pair: put(*pair, first), results, found)
            return filled

        return self.loops.windows(fill, zeros, used=self.used, size=len(rows))

    def _over_columns(self, body: Callable[[Any, int, T], T], start: T, size: int) -> T:
        return self.loops.windows(body, start, used=self.used, size=size, least=TILE)

    def row(self, matrix: Array, slot: Array) -> Array:
        """A copy of a row. XLA would put off a plain read, and copy the matrix to allow that."""

        def copy(left: Any, width: int, row: Array) -> Array:
            return put(row, window(matrix, (slot, left), (1, width))[0], left)

        return self._over_columns(copy, jnp.zeros(matrix.shape[1], matrix.dtype), matrix.shape[1])

    def times(self, matrix: Array, *vectors: Array) -> tuple[Array, ...]:
        """`matrix @ vector` for each vector, in one pass over the matrix."""

        def columns(left: Any, width: int, results: tuple[Array, ...]) -> tuple[Array, ...]:
            def add(top: Any, height: int, totals: tuple[Array, ...]) -> tuple[Array, ...]:
                block = window(matrix, (top, left), (height, width))
                return tuple(
                    total + jnp.sum(block * window(vector, (top,), (height,))[:, None], axis=0)
                    for total, vector in zip(totals, vectors, strict=True)
                )

            zeros = (jnp.zeros(width, matrix.dtype),) * len(vectors)
            totals = self.loops.windows(add, zeros, used=self.used, size=matrix.shape[1])
            return tuple(put(*pair, left) for pair in zip(results, totals, strict=True))

        return self._over_columns(columns, tuple(map(jnp.zeros_like, vectors)), matrix.shape[1])

    def add_outer(self, matrix: Array, vector: Array, scale: Array) -> Array:
        """`matrix + scale * outer(vector, vector)`."""
        scaled = scale * vector

        def columns(left: Any, width: int, matrix: Array) -> Array:
            across = window(vector, (left,), (width,))

            def add(top: Any, height: int, matrix: Array) -> Array:
                change = window(scaled, (top,), (height,))[:, None] * across[None]
                return put(matrix, window(matrix, (top, left), (height, width)) + change, top, left)

            return self.loops.windows(add, matrix, used=self.used, size=len(vector))

        return self._over_columns(columns, matrix, matrix.shape[1])


def scratch(capacity: int, dtype: Any) -> jax.ShapeDtypeStruct:
    """Space for a matrix."""
    return jax.ShapeDtypeStruct((allocation(capacity),) * 2, dtype)


def trial(fn: Callable[..., Any], capacity: int, dtype: Any) -> Trial | None:
    """`fn(fewer, ...)` with about a quarter of the slots, if those take less space."""
    fewer = whole_tiles(capacity // 4) - 1
    return Trial(functools.partial(fn, fewer), scratch(fewer, dtype)) if capacity >= TILE else None


def clear(loops: Loops, matrix: Array, slot: ArrayLike) -> Array:
    """Zero a row before its first use. Nothing reads it earlier, so it may have held anything."""
    return matrix if loops.in_step else put(matrix, jnp.zeros(matrix.shape[1], matrix.dtype), slot)
