"""Linear algebra over a mixture's vertices, which are the columns of a matrix A.

With W the penalty's weights, the curvature over mixtures is A'WA. Its inverse K on changes that
sum to zero is kept as a matrix with one row per slot. K is updated by rank one and drifts, so it
only ever solves for a correction, from slopes that are computed afresh.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import epsilon
from cvljax._core.loops import Loops, at, first_true, indices, put, sums, total, window
from cvljax.solvers._slots import Slots, clear
from cvljax.solvers._sweep import invert
from cvljax.structures._polytopes.polytope import Polytope
from cvljax.structures._polytopes.vertices import Encoding

# Up to this many vertices, the inverse needs no help.
_FEW = 64


def flatness(dtype: Any) -> float:
    """A vertex whose squared distance from the others' affine hull is less than this lies in it."""
    return math.sqrt(epsilon(dtype))


def extend(slots: Slots, inverse: Array, normal: Array, height: Array, joins: Array) -> Array:
    """The inverse with one more vertex, if it `joins`; `normal` is it less its projection."""
    return slots.add_outer(inverse, normal, jnp.where(joins, 1 / height, 0))


class Hull(NamedTuple):
    polytope: Polytope
    slots: Slots
    vertices: Array
    capacity: int
    narrow: bool = False
    """Whether tables end with the last penalised part, which is enough for products with W."""

    @property
    def _layout(self) -> tuple[int, Encoding]:
        polytope = self.polytope
        return polytope.penalised if self.narrow else (polytope.size, polytope.encoding)

    def weighted(self, table: Array) -> Array:
        """W table."""
        return self.polytope.weights(table.dtype) * table

    def combine(self, amounts: Array) -> Array:
        """A amounts."""
        loops, (size, encoding) = self.slots.loops, self._layout

        def add(first: Any, count: int, table: Array) -> Array:
            rows = window(self.vertices, (first,), (count, encoding.width))
            return encoding.add(loops, table, rows, window(amounts, (first,), (count,)))

        zeros = jnp.zeros(size, amounts.dtype)
        # An iteration of a loop costs more than adding one part does.
        return loops.windows(add, zeros, used=self.slots.used, size=len(amounts), least=4)

    def plus(self, table: Array, vertex: Array, amount: float) -> Array:
        """`table` plus a multiple of one vertex."""
        amounts, encoding = jnp.full(1, amount, table.dtype), self._layout[1]
        return encoding.add(self.slots.loops, table, vertex[None, : encoding.width], amounts)

    def _differences(self, origin: Array, table: Array, weigh: bool) -> Callable[[Array], Array]:
        """For some vertices, the terms of their products with `table`, less those of `origin`."""
        size, encoding = self._layout
        weights = self.polytope.weights(table.dtype, size) if weigh else jnp.ones((), table.dtype)

        def pick(rows: Array) -> Array:
            # There may be far more parts than the vertices use, so only those are weighted.
            rows = rows[:, : encoding.width]
            factors = encoding.pick(weights, rows) if weights.ndim else weights
            return factors * encoding.pick(table, rows)

        base = pick(origin[None])
        return lambda rows: pick(rows) - base

    def _sums(self, dtype: Any, *terms: Callable[[Array], Array]) -> tuple[Array, ...]:
        zeros = (jnp.zeros(len(self.vertices), dtype),) * len(terms)
        return self.slots.map(
            lambda rows: sums(*(of(rows) for of in terms), axis=1), self.vertices, zeros
        )

    def dots(self, origin: Array, table: Array, weigh: bool = False) -> Array:
        """A' table or A'W table, less the product with `origin`. Shared parts cancel exactly."""
        return self._sums(table.dtype, self._differences(origin, table, weigh))[0]

    def gram(self, amounts: Array) -> Array:
        """A'WA amounts, up to a constant."""
        hull = self._replace(narrow=True)
        return hull.dots(self.vertices[0], hull.combine(amounts), weigh=True)

    def equal_to(self, vertex: Array, like: Array) -> Array:
        """Which vertices are `vertex`, in whatever order they list their parts."""
        own = self.plus(jnp.zeros(self.polytope.size, like.dtype), vertex, 1)
        # Under these scores it is the one best vertex.
        return self.dots(vertex, 2 * own - 1) == 0

    def seen_from(
        self, scores: Array, mean: Array, probs: Array, vertex: Array
    ) -> tuple[Array, Array, Array]:
        """`dots` of the penalised parts' slope at `mean`; `Offer.products`; `Offer.distance`."""
        hull, mean = self._replace(narrow=True), mean[: self.polytope.penalised[0]]
        score = hull._differences(vertex, scores, weigh=False)
        penalty = hull._differences(vertex, mean, weigh=True)
        away = hull._differences(vertex, hull.plus(mean, vertex, -1), weigh=True)
        # Near the solution these two nearly cancel term by term, so their sum has less error.
        slopes, products = hull._sums(mean.dtype, lambda rows: score(rows) - penalty(rows), away)
        distance = total(probs * products)
        return slopes, distance - products, distance

    def project(
        self, inverse: Array, live: Array, products: Array, distance: Array, shift: Array
    ) -> tuple[Array, Array]:
        """The way from the mean to the live vertices' point that is nearest to a new vertex.

        `shift` is K `products`. The second result is the squared distance that remains.
        """
        shift = jnp.where(live, shift, 0)

        def centred(shift: Array) -> Array:
            excess, count = sums(shift, live.astype(shift.dtype))
            return jnp.where(live, shift - excess / count, 0)

        def again() -> tuple[Array, Array]:
            """With many vertices, the inverse's errors would compound."""
            first = centred(shift)
            rest = centred(jnp.where(live, products - self.gram(first), 0))
            second = centred(jnp.where(live, self.slots.times(inverse, rest)[0], 0))
            explained, size = sums((products + rest) * first + rest * second, first**2)
            height = distance - explained
            return first + second, jnp.where(height > 16 * epsilon(size.dtype) * size, height, 0)

        once = shift, distance - total(products * shift)
        if self.capacity < _FEW:
            return once
        return self.slots.loops.only_if(self.slots.used > _FEW, again, once)


def factorise(
    polytope: Polytope, loops: Loops, capacity: int, vertices: Array, support: Array, inverse: Array
) -> tuple[Hull, Array, Array]:
    """The hull, K, and which vertices of `support` are in K: those that add a direction.

    `inverse` is space for K, and may hold anything.
    """
    slot, dtype = indices(len(support)), inverse.dtype
    used, origin = jnp.max(jnp.where(support, slot + 1, 0)), first_true(support)
    at_origin, whole = slot == origin, Hull(polytope, Slots(loops, used), vertices, capacity)
    if loops.in_step:
        return whole, *_factorise_in_blocks(whole, support, origin, dtype)
    corner = whole.plus(jnp.zeros(polytope.size, dtype), at(vertices, origin), 1)

    def add_vertex(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse, live = carry
        hull = Hull(polytope, Slots(loops, index + 1), vertices, capacity)
        probs, vertex = at_origin.astype(dtype), at(vertices, index)
        _, products, distance = hull.seen_from(corner, corner, probs, vertex)
        products = jnp.where(live, products, 0)
        (shift,) = hull.slots.times(inverse, products)
        shift, height = hull.project(inverse, live, products, distance, shift)
        joins = at(support, index) & (index > origin) & (height > flatness(dtype))
        inverse = extend(hull.slots, inverse, (slot == index) - shift - at_origin, height, joins)
        return clear(loops, inverse, index + 1), put(live, joins | (index == origin), index)

    start = clear(loops, inverse, 0), jnp.zeros_like(support)
    inverse, live = loops.count(0, used, add_vertex, start)
    return whole, inverse, live


def _factorise_in_blocks(
    hull: Hull, support: Array, origin: Array, dtype: Any
) -> tuple[Array, Array]:
    """K from the products of the edges that lead from one vertex to the others."""
    hull, at_origin = hull._replace(narrow=True), indices(len(support)) == origin
    base = at(hull.vertices, origin)
    less_base = hull.plus(jnp.zeros(hull.polytope.penalised[0], dtype), base, -1)

    def products(index: Array) -> Array:
        return hull.dots(base, hull.plus(less_base, at(hull.vertices, index), 1), weigh=True)

    least = jnp.asarray(flatness(dtype), dtype)
    inverse, live = invert(hull.slots.loops, products, support & ~at_origin, least)
    # That vertex gives up what the others gain.
    inverse = jnp.where(at_origin[:, None], -jnp.sum(inverse, 0, keepdims=True), inverse)
    inverse = jnp.where(at_origin[None], -jnp.sum(inverse, 1, keepdims=True), inverse)
    return inverse, live | (at_origin & support)
