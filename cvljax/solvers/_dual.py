"""SparseMAP's marginals from a polytope's constraints, with no mixture.

Given a multiplier for each constraint, the marginals are a sparsemax of each row of a table. A
damped Newton method moves the multipliers, from those that the oracle left, and the constraints
that it ends with describe the solution's face. After an optimal mixture it takes a step or none.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import epsilon
from cvljax._core.loops import (
    Loops,
    at,
    first_true,
    gather,
    indices,
    put,
    sums,
    total,
    whole_tiles,
    window,
)
from cvljax.solvers._face import Face, compliance, normal_equations, resolution
from cvljax.solvers._slots import resize
from cvljax.structures._polytopes.polytope import Polytope

_MAX_ITERATIONS = 400


class Start(NamedTuple):
    scores: Array
    length: Array
    mean: Array
    """Any point of the polytope."""
    duals: Any
    wanted: Array
    proven: Array
    """Whether `mean` is the solution, so that `duals` hold every constraint that matters."""


class Multipliers(NamedTuple):
    codes: Array
    present: Array
    prices: Array


def first_multipliers(polytope: Polytope, duals: Any, length: Array) -> Multipliers:
    """From the oracle's dual variables."""
    assert polytope.constraints is not None
    first = polytope.constraints.first(duals, length)
    return Multipliers(*(resize(x, whole_tiles(len(x))) for x in first))


class _Point(NamedTuple):
    table: Array
    """The scores under the multipliers, less each row's threshold."""
    prices: Array
    slack: Array


class _State(NamedTuple):
    point: _Point
    codes: Array
    present: Array
    step: Array
    fresh: Array
    """Whether the constraints have changed, so that there is nothing to compare the step with."""
    damping: Array
    least_error: Array
    converged: Array
    iterations: Array


def _thresholded(loops: Loops, table: Array, support: Array, give: Array) -> Array:
    """`table` less each row's sparsemax threshold, by Newton's method from a guessed support."""

    give = jnp.broadcast_to(give, table.shape)

    def rows(first: Any, count: int, table: Array) -> Array:
        gives = window(give, (first,), (count,))

        def lower(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            rows, support, _, rounds = carry
            inside = jnp.where(support, gives, 0)
            mass, slope = sums(jnp.where(support, rows, 0) * inside, inside, axis=1)
            # Rounding may have left a row of huge scores with nothing above its threshold.
            shift = jnp.where(slope > 0, (mass - 1) / slope, jnp.max(rows, axis=1) - 1)
            rows -= shift[:, None]
            return rows, rows > 0, jnp.any(jnp.abs(shift) > epsilon(rows.dtype)), rounds + 1

        some, guess = (window(x, (first,), (count,)) for x in (table, support))
        start = some, guess, jnp.array(True), jnp.int32(0)
        lowered = loops.repeat(lambda carry: carry[2] & (carry[3] < 64), lower, start)[0]
        return put(table, lowered, first)

    return loops.each_row(rows, table, len(table))


def _admit(
    loops: Loops, codes: Array, kept: Array, new: Array, count: Array
) -> tuple[Array, Array]:
    """`codes`, with `count` new ones in place of those that are not kept, and which are in use."""
    if loops.in_step:
        known = jnp.any(kept[None] & jnp.all(new[:, None] == codes[None], axis=2), axis=1)
        wanted = (indices(len(new)) < count) & ~known
        # The i-th code that is wanted takes the i-th free slot.
        takes = jnp.cumsum(~kept)[:, None] == jnp.cumsum(wanted)[None]
        takes &= jnp.outer(~kept, wanted)
        taken = takes.any(axis=1)
        return jnp.where(taken[:, None], gather(new, takes.argmax(axis=1)), codes), kept | taken

    def one(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        codes, present = carry
        slot, code = first_true(~present), at(new, index)
        known = loops.where(
            present, lambda i, found: found | jnp.all(at(codes, i) == code), at(present, slot)
        )
        code = jnp.where(known, at(codes, slot), code)
        return put(codes, code, slot), put(present, at(present, slot) | ~known, slot)

    return loops.count(0, count, one, (codes, kept))


def solve_dual(polytope: Polytope, loops: Loops, start: Start) -> tuple[Face, Array]:
    """The face, and whether it is the solution's. If not, it is that of `start.mean`."""
    first = first_multipliers(polytope, start.duals, start.length)
    point, last, converged = improve(polytope, loops, start._replace(duals=first))
    return Face(point, last.codes, last.present, start.length), converged


def improve(polytope: Polytope, loops: Loops, start: Start) -> tuple[Array, Multipliers, Array]:
    """The marginals, their multipliers and whether they converged, from `Multipliers` as duals."""
    constraints, length, dtype = polytope.constraints, start.length, start.scores.dtype
    assert constraints is not None
    tol, give = resolution(dtype), compliance(polytope, dtype)
    codes, present, prices = start.duals
    equality = indices(len(codes)) < constraints.equalities

    def marginals(table: Array) -> Array:
        return jnp.where(table > 0, table * give, 0)

    def error(point: _Point) -> Array:
        binding = equality | (point.prices > 0)
        return jnp.max(jnp.where(binding, jnp.abs(point.slack), -point.slack))

    def attempt(state: _State) -> tuple[_Point, Array]:
        """Where the step leads, and whether the dual objective is lower there."""
        old, present = state.point, state.present
        table = old.table + constraints.spread(loops, state.codes, length, state.step)
        support = jnp.where(state.iterations == 0, start.mean.reshape(table.shape), old.table) > 0
        table = _thresholded(loops, table, support, give)
        x = marginals(table)
        slack = constraints.measure(loops, state.codes, length, x, present) - constraints.bound
        new = _Point(table, old.prices + state.step, jnp.where(present, slack, 0))
        # This form of the change has none of the cancellation of a difference of two values.
        bend = (x - marginals(old.table)) ** 2 / give / 2
        bend -= jnp.where(x > 0, x * jnp.minimum(old.table, 0), 0)
        after, before = sums(new.slack * state.step, old.slack * state.step)
        return new, after - total(bend.ravel()) < jnp.minimum(before, 0) / 16

    def newton(point: _Point, codes: Array, present: Array, damping: Array) -> Array:
        free = present & (equality | (point.prices * (1 + damping) > point.slack))
        support = jnp.where(point.table > 0, give, 0)
        solve = normal_equations(constraints, loops, codes, length, free, support, damping)
        step = -solve(jnp.where(free, point.slack, 0))
        return jnp.where(
            equality, step, jnp.where(free & (step > -point.prices), step, -point.prices)
        )

    def separate(point: _Point, codes: Array, present: Array) -> tuple[Array, Array, Array]:
        """The codes with those of violated constraints, which are in use, and if any is new."""
        found = constraints.violated(loops, marginals(point.table), length, 4 * tol)
        if found is None:
            return codes, present, jnp.array(False)
        spare = (point.prices == 0) & (indices(len(codes)) > 0) & (point.slack > tol)
        return *_admit(loops, codes, present & ~spare, *found), found[1] > 0

    def iterate(state: _State) -> _State:
        new, lower = attempt(state)
        new_error = error(new)
        accept = state.fresh | lower | (new_error < state.least_error / 2)
        point = _Point(*(jnp.where(accept, *pair) for pair in zip(new, state.point, strict=True)))
        solved = accept & (new_error <= tol)
        damping = jnp.where(accept, jnp.minimum(state.damping / 4, new_error), 8 * state.damping)
        damping = jnp.maximum(jnp.where(state.fresh, jnp.minimum(new_error, 0.25), damping), 1e-4)
        codes, present, more = loops.only_if(
            solved & ~start.proven,
            lambda: separate(point, state.codes, state.present),
            (state.codes, state.present, jnp.array(False)),
        )
        step = loops.only_if(
            ~solved, lambda: newton(point, codes, present, damping), jnp.zeros_like(prices)
        )
        least = jnp.where(state.fresh, new_error, jnp.minimum(new_error, state.least_error))
        return _State(
            point, codes, present, step, more, damping, least, solved & ~more, state.iterations + 1
        )

    zeros, no = jnp.zeros_like(prices), jnp.array(False)
    point = _Point(start.scores.reshape(constraints.shape), zeros, zeros)
    end = loops.repeat(
        lambda state: start.wanted & ~state.converged & (state.iterations < _MAX_ITERATIONS),
        iterate,
        _State(point, codes, present, prices, ~no, zeros[0], zeros[0], no, jnp.int32(0)),
    )
    found = jnp.where(end.converged, marginals(end.point.table).ravel(), start.mean)
    return found, Multipliers(end.codes, end.present, end.point.prices), end.converged
