"""What the solvers see of a structure: its vertices, as vectors of integers.

The methods handle one example, whose scores are a tuple of tables.
"""

import dataclasses
import math
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvljax._loops import Loops, at, indices, put, window
from cvljax._mixture import Status
from cvljax.structures import Structure
from cvljax.structures._from_map import flatten, unflatten
from cvljax.structures._structure import available
from cvljax.structures._tabular import Tables, Tabular, take


class Polytope(Protocol):
    headroom: ClassVar[float]
    """What a tilt must take off every score, if the oracle needs none to be positive."""

    def best(self, loops: Loops, tables: Tables, lengths: Any) -> tuple[Array, Array]:
        """The MAP vertex, and a `Status`."""

    def lower(self, tables: Tables, point: Array) -> Tables:
        """The scores, with `point` taken off the penalised ones."""

    def parts(self, tables: Tables, vertex: Array) -> Array:
        """The terms of the vertex's score."""

    def penalty(self, vertex: Array) -> Array | float:
        """Half the squared norm of the vertex's penalised parts, up to a constant."""

    def squared_norm(self, loops: Loops, point: Array) -> Array:
        """Over the penalised parts."""

    def distances(self, vertices: Array, vertex: Array) -> Array:
        """Half the squared distance between penalised parts, for each row of `vertices`."""

    def combine(
        self, loops: Loops, like: Tables, vertices: Array, weights: Array, used: Array
    ) -> Tables:
        """The weighted sum of the first `used` vertices' indicators, in the tables of `like`."""

    def longest(self, tables: Tables, slots: int) -> int | None:
        """The argument of `each_example`."""


def _status(feasible: Array, bad: Array | bool = False) -> Array:
    usable = jnp.where(feasible, Status.EXACT.value, Status.INFEASIBLE.value)
    return jnp.where(bad, Status.BAD_SCORES.value, usable).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Codes:
    """A vertex is each position's option, so that work grows with the length, not the parts."""

    structure: Tabular
    headroom: ClassVar[float] = 0.25

    def best(self, loops: Loops, tables: Tables, lengths: Any) -> tuple[Array, Array]:
        vertex, score = self.structure._scored_best(loops, tables, lengths)
        return vertex, _status(score > -jnp.inf)

    def lower(self, tables: Tables, point: Array) -> Tables:
        return (tables[0] - point, *tables[1:])

    def parts(self, tables: Tables, vertex: Array) -> Array:
        options = self.structure._options(vertex, tables[0].shape[-1])
        return jnp.asarray(sum(map(take, tables, options)))

    def penalty(self, vertex: Array) -> float:
        return 0.0

    def squared_norm(self, loops: Loops, point: Array) -> Array:
        if loops.rows != 1:
            return jnp.sum(point**2)
        # Row by row, since the whole table may be too long a reduction for a kernel.
        start = jnp.zeros_like(point[0])
        return jnp.sum(loops.count(0, len(point), lambda i, sums: sums + at(point, i) ** 2, start))

    def distances(self, vertices: Array, vertex: Array) -> Array:
        return jnp.sum(vertices != vertex, axis=1, dtype=jnp.int32)

    def combine(
        self, loops: Loops, like: Tables, vertices: Array, weights: Array, used: Array
    ) -> Tables:
        position = indices(vertices.shape[1])

        def add_to(total: Array, options: Array, weight: Array) -> Array:
            if loops.rows != 1:
                return total.at[position, options].add(weight[:, None])

            def add_part(i: Array, total: Array) -> Array:
                option = at(options, 0, i)
                return put(total, at(total, i, option) + weight[0], i, option)

            return loops.count(0, len(position), add_part, total)

        def add(first: Any, count: int, totals: Tables) -> Tables:
            rows, weight = (window(x, (first,), (count,)) for x in (vertices, weights))
            options = self.structure._options(rows, like[0].shape[-1])
            return tuple(add_to(*pair, weight) for pair in zip(totals, options, strict=False))

        return loops.windows(add, tuple(map(jnp.zeros_like, like)), used=used, size=len(weights))

    def longest(self, tables: Tables, slots: int) -> int:
        return max(slots, *tables[0].shape[-2:]) + 1


@dataclasses.dataclass(frozen=True)
class Indicators:
    """A vertex is its 0/1 indicators, flattened. This needs only the structure's `argmax`."""

    structure: Structure
    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    penalised: tuple[bool, ...]
    headroom: ClassVar[float] = 0.0

    def unflatten(self, flat: Array) -> Any:
        leaves = [jax.ShapeDtypeStruct(shape, flat.dtype) for shape in self.shapes]
        return unflatten(flat, jax.tree.unflatten(self.tree, leaves), 0)

    @property
    def mask(self) -> np.ndarray[Any, Any]:
        return np.repeat(self.penalised, [math.prod(shape) for shape in self.shapes])

    def best(self, loops: Loops, tables: Tables, lengths: Any) -> tuple[Array, Array]:
        scores = self.unflatten(tables[0])
        indicators = jax.lax.stop_gradient(self.structure.argmax(scores, lengths))
        flat = flatten(indicators, ())
        vertex = (flat > 0.5).astype(jnp.int8)
        parts = self.parts(tables, vertex)
        feasible = jnp.all(parts > -jnp.inf)
        if "to_outcome" in available(self.structure):
            feasible &= jnp.any(self.structure.to_outcome(indicators) >= 0)
        return vertex, _status(feasible, jnp.any(jnp.isnan(flat) | ~(parts < jnp.inf)))

    def lower(self, tables: Tables, point: Array) -> Tables:
        return (tables[0] - self.mask * point,)

    def parts(self, tables: Tables, vertex: Array) -> Array:
        return jnp.where(vertex > 0, tables[0], 0)

    def penalty(self, vertex: Array) -> Array:
        return jnp.sum(self.mask & (vertex > 0)) / 2

    def squared_norm(self, loops: Loops, point: Array) -> Array:
        return jnp.sum(self.mask * point**2)

    def distances(self, vertices: Array, vertex: Array) -> Array:
        return jnp.sum(self.mask & (vertices != vertex), axis=1) / 2

    def combine(
        self, loops: Loops, like: Tables, vertices: Array, weights: Array, used: Array
    ) -> Tables:
        def add(first: Any, count: int, total: Array) -> Array:
            rows, weight = (window(x, (first,), (count,)) for x in (vertices, weights))
            return total + jnp.sum(weight[:, None] * rows, axis=0)

        return (loops.windows(add, jnp.zeros_like(like[0]), used=used, size=len(weights)),)

    def longest(self, tables: Tables, slots: int) -> None:
        return None
