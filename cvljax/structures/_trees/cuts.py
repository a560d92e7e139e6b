"""The constraints of non-projective trees: arcs of total weight 1 enter every set of words.

Tables are `[modifier, head]`, with the root's arcs on the diagonal. A code is a set's members.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.loops import Loops, at, indices, put, sums, total, window
from cvljax.structures._trees.arborescence import Cycles

T = TypeVar("T")


def _diagonal(size: int) -> Array:
    return indices(size)[:, None] == indices(size)[None]


@dataclasses.dataclass(frozen=True)
class Cuts:
    words: int
    single_root: bool
    bound: ClassVar[float] = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.words, self.words

    @property
    def equalities(self) -> int:
        return int(self.single_root)

    def _entering(self, members: Array, first: Any, count: int) -> Array:
        """Some rows of a set's normal."""
        own = (first + indices(count))[:, None] == indices(self.words)[None]
        return jnp.logical_and(window(members, (first,), (count,))[:, None], ~members[None] | own)

    def _normals(self, codes: Array) -> Array:
        return jax.vmap(lambda members: self._entering(members, 0, self.words))(codes)

    def _each_member(self, loops: Loops, members: Array, body: Callable[..., T], start: T) -> T:
        if loops.rows != 1:
            return body(0, self.words, start)
        return loops.where(members, lambda word, carry: body(word, 1, carry), start)

    def blank_duals(self, dtype: Any) -> Cycles:
        return Cycles.none(self.words, dtype)

    def first(self, duals: Any, length: Array) -> tuple[Array, Array, Array]:
        """The whole sentence, and then the cycles that Chu-Liu/Edmonds contracted."""
        sizes, prices = jnp.sum(lax.population_count(duals.members), axis=1), duals.prices
        whole = sizes == length.astype(sizes.dtype)
        sentence = indices(self.words) < length, length > 0, jnp.sum(prices, where=whole)
        cycles = duals.masks(), (sizes > 0) & ~whole, jnp.where(whole, 0, prices)
        # Sets that cross each other may need room together, on the way to the solution.
        codes, present, prices = (
            jnp.concatenate([one[None], many, jnp.zeros_like(many)])
            for one, many in zip(sentence, cycles, strict=True)
        )
        return codes, present, prices

    def measure(
        self, loops: Loops, codes: Array, length: Array, table: Array, wanted: Array
    ) -> Array:
        if loops.in_step:
            totals = jnp.sum(jnp.where(self._normals(codes), table[None], 0), axis=(1, 2))
            return jnp.where(wanted, totals, 0)

        def one(index: Array, totals: Array) -> Array:
            members = at(codes, index)

            def add(first: Any, count: int, inflow: Array) -> Array:
                rows = window(table, (first,), (count,))
                return inflow + jnp.where(self._entering(members, first, count), rows, 0).sum(0)

            inflow = self._each_member(loops, members, add, jnp.zeros_like(table[0]))
            return put(totals, total(inflow), index)

        return loops.where(wanted, one, jnp.zeros(len(codes), table.dtype))

    def spread(self, loops: Loops, codes: Array, length: Array, amounts: Array) -> Array:
        if loops.in_step:
            return jnp.sum(jnp.where(self._normals(codes), amounts[:, None, None], 0), axis=0)

        def one(index: Array, table: Array) -> Array:
            members, amount = at(codes, index), at(amounts, index)

            def add(first: Any, count: int, table: Array) -> Array:
                change = jnp.where(self._entering(members, first, count), amount, 0)
                return put(table, window(table, (first,), (count,)) + change, first)

            return self._each_member(loops, members, add, table)

        return loops.where(amounts != 0, one, jnp.zeros(self.shape, amounts.dtype))

    def violated(self, loops: Loops, x: Array, length: Array, tol: float) -> tuple[Array, Array]:
        """For each word, a flow of 1 must reach it from the root and the words before it."""
        word = indices(self.words)

        def serve(target: Array, carry: tuple[_Flow, Array, Array]) -> tuple[_Flow, Array, Array]:
            flow, codes, count = carry

            def short(flow: _Flow) -> Array:
                return jnp.sum(at(flow.arcs, target)) > tol

            flow, reached, _ = loops.repeat(
                lambda wave: wave[2] & short(wave[0]),
                lambda wave: _draw_nearer(loops, wave[0], target),
                (flow, word < 0, jnp.array(True)),
            )
            codes, count = put(codes, reached, count), count + short(flow)
            # A word that has been served supplies the others, as the root does.
            stock = flow.stock + lax.dynamic_index_in_dim(flow.arcs, target, 1, keepdims=False)
            own = word == target
            flow = _Flow(jnp.where(own[:, None] | own[None], 0, flow.arcs), stock)
            return flow, codes, count

        own = _diagonal(self.words)
        flow = _Flow(jnp.where(own, 0, x), jnp.sum(jnp.where(own, x, 0), axis=0))
        _, sets, count = loops.count(0, length, serve, (flow, jnp.zeros_like(own), jnp.int32(0)))
        return sets, count


def by_label(table: Array) -> Array:
    """Tables `[modifier, head * labels + label]` as `[modifier, head, label]`."""
    *batch, words, options = table.shape
    return table.reshape(*batch, words, words, options // words)


@dataclasses.dataclass(frozen=True)
class LabelledCuts:
    """The same constraints, on each arc's total over its labels."""

    cuts: Cuts
    labels: int
    bound: ClassVar[float] = Cuts.bound

    @property
    def shape(self) -> tuple[int, int]:
        return self.cuts.words, self.cuts.words * self.labels

    @property
    def equalities(self) -> int:
        return self.cuts.equalities

    def blank_duals(self, dtype: Any) -> Cycles:
        return self.cuts.blank_duals(dtype)

    def first(self, duals: Any, length: Array) -> tuple[Array, Array, Array]:
        return self.cuts.first(duals, length)

    def measure(
        self, loops: Loops, codes: Array, length: Array, table: Array, wanted: Array
    ) -> Array:
        return self.cuts.measure(loops, codes, length, by_label(table).sum(2), wanted)

    def spread(self, loops: Loops, codes: Array, length: Array, amounts: Array) -> Array:
        return jnp.repeat(self.cuts.spread(loops, codes, length, amounts), self.labels, axis=1)

    def violated(self, loops: Loops, x: Array, length: Array, tol: float) -> tuple[Array, Array]:
        return self.cuts.violated(loops, by_label(x).sum(2), length, tol)


class _Flow(NamedTuple):
    arcs: Array
    """What can still pass from each head to each modifier."""
    stock: Array
    """What has come from the root and rests at each word. With its row of `arcs` it sums to 1."""


def _draw_nearer(loops: Loops, flow: _Flow, target: Array) -> tuple[_Flow, Array, Array]:
    """Move all stock one arc towards `target`. Also the words that reach it, and if any moved."""
    far = len(flow.stock)

    def widen(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        level, distance, _ = search
        heads = jnp.sum(jnp.where((distance == level)[:, None], flow.arcs, 0), axis=0) > 0
        new = heads & (distance == far)
        return level + 1, jnp.where(new, level + 1, distance), jnp.any(new)

    start = jnp.int32(0), jnp.where(indices(far) == target, jnp.int32(0), far), jnp.array(True)
    distance = loops.repeat(lambda search: search[2], widen, start)[1]
    reached = distance < far
    room = jnp.where((distance[:, None] < distance[None]) & reached[None], flow.arcs, 0)
    outlet = jnp.sum(room, axis=0)
    # Either every arc fills up or the stock runs out, with no remainder from rounding.
    full = flow.stock >= outlet
    sent = room * jnp.where(full, 1, flow.stock / outlet)[None]
    received, moved = sums(sent, (sent > 0).astype(jnp.int32), axis=1)
    stock = jnp.where(full, flow.stock - outlet, 0) + received
    return _Flow(flow.arcs - sent + sent.T, stock), reached, jnp.any(moved > 0)
