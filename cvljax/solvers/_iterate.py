"""The loop that all solvers share: ask the oracle, measure the gap, and let the solver move.

With f the objective at each vertex and D half the squared distances between vertices, SparseMAP
maximises `p.f + p.D.p / 2` over mixtures p. D holds small integers or halves, which float32 keeps
exactly, and the solvers need nothing else of the structure.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvljax._arrays import check_count, check_range, epsilon
from cvljax._loops import TILE, Loops, at, first_true, put
from cvljax._mixture import Status
from cvljax.solvers._polytope import Polytope
from cvljax.solvers._slots import Slots, allocation, resize
from cvljax.solvers._spanning import FIRST_TILT, tilted
from cvljax.structures._tabular import Tables

_RUNNING = -1
_NUDGE = 2e-3


class Offer(NamedTuple):
    """The mixture so far, and the oracle's vertex, which waits in a slot that is not live."""

    slots: Slots
    probs: Array
    live: Array
    slot: Array
    distances: Array
    row: Array
    """The distances from the new vertex."""
    spreads: Array
    """Each vertex's mean distance to the mixture's vertices: D p."""
    gains: Array
    """The objective's slope towards each vertex. The new one's is the duality gap."""
    noise: Array
    """The size of the rounding errors in `gains`."""
    solved: Array
    """Whether the mixture is optimal already."""
    spare_weight: Array
    """If so, and this is positive, the probability to give the vertex if it adds a direction."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Solver(abc.ABC):
    max_steps: int | None = None
    capacity: int | None = None
    tol: float | None = None
    _spans: ClassVar[bool] = False
    """Whether its state is the inverse that `_spanning` needs."""

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            check_count(self.max_steps, "max_steps", minimum=0)
        if self.capacity is not None:
            check_count(self.capacity, "capacity")
        if self.tol is not None:
            check_range(self.tol, "tol", 0)

    @property
    def _breaks_ties(self) -> bool:
        return False

    @abc.abstractmethod
    def _limits(self, usual: int, parts: int) -> tuple[int, int]:
        """The capacity and the most steps, from the shape's usual capacity and its parts."""

    def _start(self, probs: Array) -> Any:
        """The solver's own state."""
        return ()

    @abc.abstractmethod
    def _move(self, state: Any, offer: Offer) -> tuple[Any, Array, Array]:
        """The next state, probabilities and live slots."""


class Solution(NamedTuple):
    vertices: Array
    probs: Array
    marginals: Tables
    status: Array
    gap: Array
    steps: Array


class _Carry(NamedTuple):
    vertices: Array
    probs: Array
    used: Array
    status: Array
    gap: Array
    steps: Array
    values: Array
    distances: Array
    live: Array
    state: Any
    tilt: Array
    """Positive while the solved mixture is being made to span its face."""
    nudged: Array
    """Whether ties are still being broken. Once that finds nothing, the true scores decide."""


def _preference(like: Array) -> Array:
    """A cost for each option, far above rounding. It is not linear, so that sums rarely tie."""
    return jnp.asarray(_NUDGE * np.sqrt(np.linspace(0.1, 1, like.shape[-1])), like.dtype)


def solve(
    polytope: Polytope,
    solver: Solver,
    capacity: int,
    max_steps: int,
    loops: Loops,
    example: tuple[Tables, Any],
) -> Solution:
    tables, lengths = example
    dtype, size = tables[0].dtype, allocation(capacity)
    # For 0/1 vectors the penalty is linear, so this is the best single vertex.
    first, usable = polytope.best(
        loops, polytope.lower(tables, jnp.full_like(tables[0], 0.5)), lengths
    )
    anchor = polytope.parts(tables, first)

    def value(vertex: Array) -> Array:
        # Parts that it shares with the first vertex cancel exactly, however large they are.
        score = jnp.sum(polytope.parts(tables, vertex) - anchor)
        return score - jnp.asarray(polytope.penalty(vertex) - polytope.penalty(first), dtype)

    def step(old: _Carry) -> _Carry:
        (point,) = polytope.combine(loops, tables[:1], old.vertices, old.probs, old.used)
        if solver._spans:
            known = Slots(loops, old.used), old.state, old.vertices, old.live, point
            point = loops.only_if(old.tilt > 0, lambda: tilted(polytope, *known, old.tilt), point)
        # The last look only measures the gap, so it must be exact.
        nudged = old.nudged & (old.steps < max_steps)
        if solver._breaks_ties:
            point += jnp.where(nudged, _preference(point), 0)
        vertex, _ = polytope.best(loops, polytope.lower(tables, point), lengths)
        slot = first_true(~old.live)
        slots = Slots(loops, jnp.maximum(old.used, slot + 1))
        vertices, values = put(old.vertices, vertex, slot), put(old.values, value(vertex), slot)
        row = slots.map(lambda rows: polytope.distances(rows, vertex), vertices, values)
        distances = slots.set_cross(old.distances, row, slot)

        # Most distances are alike. Summing their differences keeps another digit or two.
        usual = jnp.round(jnp.sum(row * old.probs))
        spreads = slots.times(distances, old.probs, usual)
        gains, spreads = values + spreads, spreads + usual
        gains -= jnp.sum(old.probs * jnp.where(old.live, gains, 0))
        gap = at(gains, slot)
        noise = epsilon(dtype) * (1 + at(spreads, slot) + jnp.abs(at(values, slot)))
        # In float64 a wide margin costs no accuracy that matters, and rules out a stall.
        tolerance = noise * (1024 if dtype == jnp.float64 else 4)
        spanning = old.tilt > 0
        solved = spanning | (gap <= (tolerance if solver.tol is None else solver.tol))
        on_face = gap > -3 * tolerance
        spare_weight = jnp.where(spanning & on_face, epsilon(dtype) / capacity, 0).astype(dtype)
        offer = Offer(
            slots,
            old.probs,
            old.live,
            slot,
            distances,
            row,
            spreads,
            gains,
            noise,
            solved,
            spare_weight,
        )
        state, probs, live = solver._move(old.state, offer)
        count = jnp.sum(live, dtype=jnp.int32)

        tilt = old.tilt
        if solver._spans:
            # Too steep a tilt leaves the face. An outcome that adds no direction ends the search.
            tilt = jnp.where(on_face, old.tilt * at(live, slot), old.tilt / 4)
            tilt = jnp.where(spanning, tilt, FIRST_TILT * (solved & (count > 1) & ~nudged))
            tilt = jnp.where((tilt > 8 * tolerance) & (count < capacity), tilt, 0).astype(dtype)

        status = jnp.int32(_RUNNING)
        for stop, code in (
            (count > capacity, Status.OUT_OF_CAPACITY.value),
            (old.steps >= max_steps, Status.OUT_OF_STEPS.value),
            (jnp.isnan(gap + jnp.sum(probs)), Status.BAD_SCORES.value),
            (solved, jnp.where((tilt > 0) | nudged, _RUNNING, Status.EXACT.value)),
        ):
            status = jnp.where(stop, jnp.int32(code), status)
        # The last move is not kept, so the gap is that of the mixture that is returned.
        moved = (status == _RUNNING) & ~solved
        probs, steps = jnp.where(moved | spanning, probs, old.probs), old.steps + moved
        gap = jnp.where(spanning, old.gap, gap)
        rest = values, distances, live, state, tilt, nudged & ~solved
        return _Carry(vertices, probs, slots.used, status, gap, steps, *rest)

    zeros = jnp.zeros(TILE, dtype)
    probs = put(zeros, 1, 0)
    start = _Carry(
        vertices=put(jnp.zeros((size, *first.shape), first.dtype), first, 0),
        probs=probs,
        used=jnp.int32(1),
        status=jnp.where(usable == Status.EXACT.value, _RUNNING, usable),
        gap=zeros[0],
        steps=jnp.int32(0),
        values=zeros,
        distances=jnp.zeros((TILE, TILE), dtype),
        live=probs > 0,
        state=solver._start(probs),
        tilt=zeros[0],
        nudged=jnp.asarray(solver._breaks_ties),
    )

    def running(carry: _Carry) -> Array:
        return carry.status == _RUNNING

    def outcome(carry: _Carry) -> Any:
        return carry.vertices, resize(carry.probs, size), *carry[2:6]

    def go_on() -> Any:
        rest = jax.tree.map(lambda x: resize(x, size), early[1:])
        larger = _Carry(early.vertices, *rest)
        return outcome(loops.repeat(running, step, larger))

    # Most inputs fit in one tile, and never pay for the rest of the capacity.
    early = loops.repeat(lambda c: running(c) & ((c.used < TILE) | (size == TILE)), step, start)
    end = outcome(early)
    if size > TILE:
        end = loops.only_if(running(early), go_on, end)
    vertices, probs, used, status, gap, steps = end
    marginals = polytope.combine(loops, tables, vertices, probs, used)

    def vacate_spare(_: Array, columns: Any) -> Any:
        # When the spare slot is in use, another is free.
        return tuple(put(x, x[capacity], first_true(columns[1] == 0)) for x in columns)

    in_use = (probs[capacity] > 0).astype(jnp.int32)
    vertices, probs = (
        x[:capacity] for x in loops.count(0, in_use, vacate_spare, (vertices, probs))
    )
    return Solution(vertices, probs, marginals, status, jnp.maximum(gap, 0), steps)
