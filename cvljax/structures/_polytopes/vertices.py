"""The two ways to store a vertex: as a list of its parts, or as its indicators."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.loops import Loops, at, flat_batch, put

# The longest row whose parts are all compared with a vertex's.
_COMPARED = 1024


@dataclasses.dataclass(frozen=True)
class Listed:
    """A vertex is the indices of its parts, so that work grows with their number alone."""

    width: int
    tables: tuple[tuple[int, ...], ...] = ()
    """If the parts are tables, and a vertex lists one part of each row in turn, their shapes."""
    dtype: ClassVar[Any] = jnp.uint32

    def pick(self, table: Array, vertices: Array) -> Array:
        """The terms of each vertex's inner product with `table`."""
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return lax.gather(table, vertices[..., None], numbers, (1,), mode="promise_in_bounds")

    def add(self, loops: Loops, table: Array, vertices: Array, weights: Array) -> Array:
        """`table` plus the weighted sum of some vertices' indicators."""
        if loops.in_step and 0 < max((m for _, m in self.tables), default=0) <= _COMPARED:
            return table + self._by_comparison(vertices, weights)
        if loops.rows != 1:
            return table.at[vertices].add(weights[:, None], mode="promise_in_bounds")

        def add_parts(i: Array, table: Array) -> Array:
            for row in range(len(vertices)):
                part = at(vertices, row, i)
                table = put(table, at(table, part) + weights[row], part)
            return table

        return loops.count(0, self.width, add_parts, table)

    def _by_comparison(self, vertices: Array, weights: Array) -> Array:
        """A scatter would queue up at the parts that many vertices share, and add in any order."""
        sums, start = [], 0
        for rows, options in self.tables:
            parts = (start + lax.iota(jnp.uint32, rows * options)).reshape(1, rows, options)
            taken = vertices[:, :rows, None] == parts
            sums.append(jnp.sum(jnp.where(taken, weights[:, None, None], 0), axis=0).ravel())
            vertices, start = vertices[:, rows:], start + rows * options
        return jnp.concatenate(sums)

    def indicators(self, vertices: Array, like: Array) -> Array:
        """For any leading axes; `like` has the parts last."""
        zeros = jnp.zeros(like.shape[-1], like.dtype)
        result: Array = flat_batch(
            jax.vmap(lambda vertex: zeros.at[vertex].add(1)), vertices, vertices.shape[:-1]
        )
        return result


@dataclasses.dataclass(frozen=True)
class Dense:
    """A vertex is its 0/1 indicators."""

    width: int
    dtype: ClassVar[Any] = jnp.int8

    def pick(self, table: Array, vertices: Array) -> Array:
        return jnp.where(vertices > 0, jnp.broadcast_to(table, vertices.shape), 0)

    def add(self, loops: Loops, table: Array, vertices: Array, weights: Array) -> Array:
        return table + jnp.sum(weights[:, None] * vertices, axis=0)

    def indicators(self, vertices: Array, like: Array) -> Array:
        return vertices.astype(like.dtype)


Encoding = Listed | Dense
