"""The loop that all solvers share, as `init`, `step` and `finish` for one example.

A step asks the oracle for the best vertex under the objective's slope, measures the duality gap,
and lets the solver move. Once the mixture is optimal, further steps make it span its face.
"""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import epsilon
from cvljax._core.loops import Loops, at, first_true, indices, put, sums, total
from cvljax._core.mixture import Status
from cvljax.solvers import _spanning
from cvljax.solvers._hull import Hull, factorise
from cvljax.solvers._slots import Slots, allocation, clear, resize
from cvljax.solvers._solver import Offer, Solver
from cvljax.structures._polytopes.polytope import Best, Polytope, Problem

_RUNNING = -1
# A gap of this many rounding errors counts as exact. The derivative needs it down to one, which
# rounding may not allow, so the solver tries that for only so many steps.
_EXACT_GAP, _PATIENCE = 4, 48


class Plan(NamedTuple):
    """The static half of a solve."""

    polytope: Polytope
    solver: Solver
    capacity: int

    @property
    def size(self) -> int:
        return allocation(self.capacity)

    def hull(self, slots: Slots, vertices: Array) -> Hull:
        return Hull(self.polytope, slots, vertices, self.capacity)

    @property
    def longest(self) -> int:
        """For `Loops.fused`."""
        return max(self.size, self.polytope.encoding.width)


class Phase(enum.IntEnum):
    """What the oracle is asked."""

    NUDGED = 0
    """The best vertex, with ties broken by a fixed preference."""
    PROBING = 1
    """The best vertex, with a slight bonus for unused parts. It shows if one nearly ties."""
    PLAIN = 2
    """The best vertex."""
    SPANNING = 3
    """A vertex that ties with the mixture's, and lies outside their hull."""


class State(NamedTuple):
    vertices: Array
    values: Array
    """Each vertex's score for the parts after the penalised ones, less that of `anchor`."""
    anchor: Array
    """The terms of the first vertex's score. Those that another shares cancel, however large."""
    probs: Array
    used: Array
    """The slots from here on have never held a vertex."""
    inverse: Array
    mean: Array
    duals: Any
    phase: Array
    tilt: Array
    noise: Array
    spanned: Array
    status: Array
    gap: Array
    steps: Array
    extra_steps: Array
    """Those taken since the gap counted as exact."""


class Solution(NamedTuple):
    vertices: Array
    probs: Array
    mean: Array
    duals: Any
    """The oracle's, under the slope at `mean`."""
    status: Array
    gap: Array
    steps: Array
    noise: Array
    """The size of the rounding errors in the gap."""
    optimal: Array
    """Whether the gap is down to a few of those, whatever the solver's `tol`."""
    spanned: Array
    """Whether the vertices span the solution's face, and no other one nearly ties with them."""


def init(plan: Plan, loops: Loops, problem: Problem, start: Any, inverse: Array) -> State:
    """An empty mixture, or what is still allowed of `start`, a pair of vertices and weights."""
    polytope, scores = plan.polytope, problem.scores
    encoding, zeros = polytope.encoding, jnp.zeros(plan.size, scores.dtype)
    first_phase = Phase.PROBING if plan.solver._keeps_inverse else Phase.PLAIN
    state = State(
        vertices=jnp.zeros((plan.size, encoding.width), encoding.dtype),
        values=zeros,
        anchor=jnp.zeros(encoding.width, scores.dtype),
        probs=zeros,
        used=jnp.int32(0),
        inverse=clear(loops, inverse, 0),
        mean=jnp.zeros_like(scores),
        duals=polytope.blank_duals(scores.dtype),
        phase=jnp.int32(Phase.NUDGED if plan.solver._breaks_ties else first_phase),
        tilt=zeros[0],
        noise=zeros[0],
        spanned=jnp.array(plan.solver._keeps_inverse),
        status=jnp.where(problem.bad, jnp.int32(Status.BAD_SCORES), _RUNNING),
        gap=zeros[0],
        steps=jnp.int32(0),
        extra_steps=jnp.int32(0),
    )
    if start is None:
        return state
    vertices, probs = (resize(x, plan.size) for x in start)
    live, used = probs > 0, jnp.max(jnp.where(probs > 0, indices(plan.size) + 1, 0))
    hull, origin = plan.hull(Slots(loops, used), vertices), at(vertices, first_true(live))
    if plan.solver._keeps_inverse:
        _, inverse, live = factorise(polytope, loops, plan.capacity, vertices, live, inverse)
    probs = jnp.where(live, probs, 0)
    later = jnp.where(indices(polytope.size) < polytope.penalised[0], 0, scores)
    return state._replace(
        vertices=vertices,
        values=jnp.where(live, hull.dots(origin, later), 0),
        anchor=encoding.pick(scores, origin),
        probs=probs / jnp.where(used > 0, jnp.sum(probs), 1),
        used=used,
        inverse=inverse,
    )


def step(plan: Plan, loops: Loops, problem: Problem, budget: Array, state: State) -> State:
    # A user's oracle may hold anything, but the work on either side of it can be one kernel.
    # The kernel makes a new mean, and would have the old one copied if it were given that.
    asked = state._replace(mean=state.gap), problem.scores
    mean, slope = loops.fused(functools.partial(_ask, plan), asked, plan.longest)
    best = plan.polytope.best(loops, slope, problem.lengths)
    answered = state._replace(mean=mean), best, problem.scores, budget
    return loops.fused(functools.partial(_absorb, plan), answered, plan.longest, in_place=True)


def _ask(plan: Plan, loops: Loops, args: tuple[State, Array]) -> tuple[Array, Array]:
    """The mixture's mean, and the scores for the oracle."""
    (state, scores), real = args, plan.polytope.real_size
    hull = plan.hull(Slots(loops, state.used), state.vertices)
    mean = hull.combine(state.probs)
    # For 0/1 vectors the penalty is linear, so halves give the best single vertex.
    slope = scores - hull.weighted(jnp.where(state.used == 0, 0.5, mean))
    if plan.solver._breaks_ties:
        nudged = (state.phase == Phase.NUDGED.value) & (state.used > 0)
        slope -= jnp.where(nudged, _spanning.preference(plan.polytope, mean.dtype), 0)
    if not plan.solver._keeps_inverse:
        return mean, slope[:real]
    probing = jnp.where(mean == 0, slope + _bonus(state), slope)

    def tilted() -> Array:
        tilt = _spanning.tilt(hull, state.inverse, state.probs > 0, mean, state.tilt)
        return (probing + tilt)[:real]

    return mean, loops.only_if(state.phase == Phase.SPANNING.value, tilted, probing[:real])


def _bonus(state: State) -> Array:
    return jnp.where(state.phase == Phase.PROBING.value, 2 * state.noise, 0)


def _ends(plan: Plan, old: State, budget: Array, gap: Array, tolerance: Array) -> Array:
    if plan.solver.tol is not None:
        return gap <= plan.solver.tol
    room = (old.extra_steps < _PATIENCE) & (old.steps < budget) & (old.used < plan.capacity)
    return gap <= jnp.where(room & plan.solver._keeps_inverse, 1, _EXACT_GAP) * tolerance


def _absorb(plan: Plan, loops: Loops, args: tuple[State, Best, Array, Array]) -> State:
    """The state after the solver has seen the oracle's vertex."""
    old, best, scores, budget = args
    pick, dtype = plan.polytope.encoding.pick, scores.dtype
    first, spanning = old.used == 0, old.phase == Phase.SPANNING.value
    terms, slot = pick(scores, best.vertex), first_true(old.probs == 0)
    anchor = jnp.where(first, terms, old.anchor)
    bonus_parts = pick((old.mean == 0).astype(dtype), best.vertex)
    value, size, unused = sums(terms - anchor, jnp.abs(terms - anchor), bonus_parts)
    later = jnp.sum((terms - anchor)[plan.polytope.penalised[1].width :])
    values = loops.put(old.values, later, slot)
    slots = Slots(loops, jnp.maximum(old.used, slot + 1))
    hull = plan.hull(slots, loops.put(old.vertices, best.vertex, slot))

    slopes, products, distance = hull.seen_from(scores, old.mean, old.probs, best.vertex)
    gains = jnp.where(old.probs > 0, values - later + slopes, 0)
    gap = -total(old.probs * gains)
    noise = epsilon(dtype) * (1 + distance / 2 + jnp.maximum(jnp.abs(value), size / 2))
    # In float64 a wide margin costs no accuracy that matters, and rules out a stall.
    tolerance = noise * (256 if dtype == jnp.float64 else 1)
    close = gap <= _EXACT_GAP * tolerance
    solved = spanning | ~first & _ends(plan, old, budget, gap, tolerance)
    on_face = gap > -3 * tolerance
    offer = Offer(
        hull=hull,
        probs=old.probs,
        slot=slot,
        vertex=best.vertex,
        gains=gains + gap,
        gap=gap,
        products=jnp.where(old.probs > 0, products, 0),
        distance=distance,
        noise=noise,
        least=epsilon(dtype) / plan.capacity,
        solved=solved | first,
        spare=spanning & on_face,
    )
    inverse, probs = plan.solver._move(old.inverse, offer)
    probs = jnp.where(first, indices(plan.size) == 0, probs)
    mass, count = sums(probs, (probs > 0).astype(dtype))
    full = count > plan.capacity

    # The bonus may have hidden a better vertex, by as much as this one earned.
    earned = _bonus(old) * unused
    near_tie = solved & (earned > 0)
    nudged = old.phase == Phase.NUDGED.value
    settled = solved & ~near_tie & ~nudged
    spanned = old.spanned & ~near_tie & (spanning | ~settled | (gap <= tolerance))
    # Too steep a tilt leaves the face. A vertex that adds no direction ends the search.
    tilt = jnp.where(spanning, jnp.where(on_face, old.tilt, old.tilt / 4), _spanning.FIRST_TILT)
    spanned &= ~(spanning & (full | (tilt < 8 * tolerance)))
    goes_on = spanned & jnp.where(spanning, ~on_face | (at(probs, slot) > 0), count > 1)

    steps = old.steps + (~solved & ~first)
    phase = jnp.where(settled, Phase.SPANNING.value, old.phase + solved)
    # The last look only measures the gap, which the nudge would spoil.
    phase = jnp.where(nudged & (steps >= budget), Phase.PROBING.value, phase)
    status = jnp.int32(_RUNNING)
    for stop, code in (
        (~solved & full, Status.OUT_OF_CAPACITY.value),
        (steps > budget, Status.OUT_OF_STEPS.value),
        (settled & ~goes_on, Status.EXACT.value),
        (jnp.isnan(gap + mass + value), Status.BAD_SCORES.value),
        (total(terms) == -jnp.inf, Status.INFEASIBLE.value),
        (best.status != Status.EXACT.value, best.status),
    ):
        status = jnp.where(stop, jnp.asarray(code, jnp.int32), status)
    # The last move is not kept, so the gap is that of the mixture that is returned.
    moves = (status == _RUNNING) & (~solved | spanning) | first
    return State(
        vertices=hull.vertices,
        values=values,
        anchor=anchor,
        probs=jnp.where(moves, probs * (1 / mass), old.probs),
        used=slots.used,
        inverse=clear(loops, inverse, slots.used),
        mean=old.mean,
        duals=jax.tree.map(lambda *x: jnp.where(spanning, *x), old.duals, best.duals),
        phase=phase,
        tilt=tilt.astype(dtype),
        noise=jnp.where(spanning, old.noise, tolerance),
        spanned=spanned,
        status=status,
        gap=jnp.where(spanning, old.gap, gap + earned),
        steps=jnp.where(moves, steps, old.steps),
        extra_steps=old.extra_steps + (close & ~solved & ~first),
    )


def finish(plan: Plan, loops: Loops, problem: Problem, state: State) -> Solution:
    capacity, vertices, probs = plan.capacity, state.vertices, state.probs
    # When the spare slot is in use, another is free. Otherwise it moves onto itself.
    free = jnp.where(probs[capacity] > 0, first_true(probs == 0), capacity)
    vertices, probs = (put(x, x[capacity], free)[:capacity] for x in (vertices, probs))
    exists = plan.polytope.verdict(loops, at(vertices, first_true(probs > 0)), problem.lengths)
    status = jnp.where(
        exists | (state.status == Status.BAD_SCORES.value), state.status, Status.INFEASIBLE.value
    )
    solved = status == Status.EXACT.value
    return Solution(
        vertices=vertices,
        probs=probs,
        mean=state.mean,
        duals=state.duals,
        status=status,
        gap=jnp.maximum(state.gap, 0),
        steps=state.steps,
        noise=state.noise,
        optimal=solved & (state.gap <= _EXACT_GAP * state.noise),
        spanned=solved & state.spanned,
    )


def _run(plan: Plan, loops: Loops, example: Any, inverse: Array) -> State:
    problem, budget, start = example
    return loops.repeat(
        lambda state: state.status == _RUNNING,
        functools.partial(step, plan, loops, problem, budget),
        init(plan, loops, problem, start, inverse),
    )


def solve(plan: Plan, loops: Loops, example: Any, inverse: Array) -> tuple[Solution, Array]:
    state = _run(plan, loops, example, inverse)
    return finish(plan, loops, example[0], state), state.inverse


def solve_in(
    plan: Plan, capacity: int, loops: Loops, example: Any, inverse: Array
) -> tuple[Solution, Array]:
    """The solution from fewer slots than the plan's, and whether they never ran short."""
    (problem, budget, start), small = example, plan._replace(capacity=capacity)
    fits = start is None or ~jnp.any(start[1][capacity:] > 0)
    start = start and tuple(x[:capacity] for x in start)
    state = _run(small, loops, (problem, jnp.where(fits, budget, 0), start), inverse)
    found = finish(small, loops, problem, state)
    vertices, probs = (resize(x, plan.capacity) for x in (found.vertices, found.probs))
    return found._replace(vertices=vertices, probs=probs), fits & (state.used < capacity)
