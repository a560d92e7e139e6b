"""SparseMAP's derivative, from the solution's support alone.

With the support A held fixed, a change t of the scores changes the probabilities by K A't and the
marginals by A K A't, where K is the inverse that the active set method keeps. K is symmetric, so
one function serves both modes. It is rebuilt here, because storing it would take capacity^2
numbers per example, and the Frank-Wolfe methods never have it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._arrays import epsilon
from cvljax._loops import TILE, Loops, at, each_example, first_max, indices, put
from cvljax.solvers._active_set import extend, flatness, project
from cvljax.solvers._iterate import Solution
from cvljax.solvers._polytope import Polytope
from cvljax.solvers._slots import Slots, allocation, resize
from cvljax.structures._tabular import Tables

_MAX_PASSES = 12


class _Refining(NamedTuple):
    change: Array
    moved: Tables
    unit: Array
    direction: Array
    power: Array
    gain: Array
    """How much the last pass improved the solution; `total` sums this."""
    total: Array
    passes: Array


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom == 0, 0, top / bottom)


def _respond(polytope: Polytope, loops: Loops, example: Any) -> tuple[Array, Tables]:
    """x = K (A't + bonus), and A x."""
    support = example[1]
    early = _respond_within(TILE, polytope, loops, example)
    if len(support) <= TILE:
        return early
    in_full = functools.partial(_respond_within, allocation(len(support)), polytope, loops, example)
    return loops.only_if(jnp.any(support[TILE:]), in_full, early)


def _respond_within(
    size: int, polytope: Polytope, loops: Loops, example: Any
) -> tuple[Array, Tables]:
    vertices, support, tangents, bonus = example
    capacity, dtype = len(support), bonus.dtype
    # A support that does not fit is not worth a start.
    support &= ~jnp.any(support[size:])
    support, bonus = resize(support, size), resize(bonus, size)
    if capacity < size:
        vertices = jnp.pad(vertices, ((0, size - capacity), (0, 0)))
    slot = indices(size)
    slots = Slots(loops, jnp.max(jnp.where(support, slot + 1, 0)))
    origin = first_max(support.astype(jnp.int32))[1]
    at_origin = (slot == origin).astype(dtype)

    def distances_to(index: Array, slots: Slots) -> Array:
        vertex = at(vertices, index)
        return slots.map(lambda rows: polytope.distances(rows, vertex), vertices, bonus)

    from_origin = distances_to(origin, slots)

    def add_vertex(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inverse, distances, live = carry
        so_far = Slots(loops, index + 1)
        row = distances_to(index, so_far)
        if size > TILE:
            distances = so_far.set_cross(distances, row, index)
        nearest, height = project(
            so_far, inverse, at_origin, live, from_origin, distances, row, index
        )
        # A Frank-Wolfe mixture may hold dependent vertices. Their probabilities stay as they are.
        joins = at(support, index) & (height > flatness(dtype))
        inverse = extend(so_far, inverse, (slot == index) - nearest, height, joins)
        return inverse, distances, put(live, joins, index)

    square = jnp.zeros((size, size), dtype)
    start = square, square, slot == origin
    inverse, _, live = loops.count(origin + 1, slots.used, add_vertex, start)

    def refine(old: _Refining) -> _Refining:
        """Conjugate gradients. The inverse is rounded, so it serves as the preconditioner."""
        rest = polytope.lower(tangents, old.moved[0])
        score = jax.vmap(lambda vertex: jnp.sum(polytope.parts(rest, vertex)))
        slopes = slots.map(score, vertices, bonus) + bonus
        slopes = jnp.where(live, slopes - at(slopes, origin), 0)
        # Squares of a very small or very large cotangent would leave the range of floats.
        unit = jnp.where(old.passes == 0, jnp.max(jnp.abs(slopes)), old.unit)
        slopes = _ratio(slopes, unit)
        guess = jnp.where(live, slots.times(inverse, slopes), 0)
        power = jnp.sum(guess * slopes)
        direction = guess + _ratio(power, old.power) * old.direction
        direction -= at_origin * jnp.sum(direction)
        further = polytope.combine(loops, tangents, vertices, direction, slots.used)
        slope = jnp.sum(direction * slopes)
        rate = _ratio(slope, polytope.squared_norm(loops, further[0]))
        moved = tuple(a + rate * unit * b for a, b in zip(old.moved, further, strict=True))
        change, gain = old.change + rate * unit * direction, rate * slope
        return _Refining(
            change, moved, unit, direction, power, gain, old.total + gain, old.passes + 1
        )

    zeros, zero = jnp.zeros_like(bonus), jnp.zeros((), dtype)
    still = tuple(map(jnp.zeros_like, tangents))
    end = loops.repeat(
        lambda now: (now.gain > epsilon(dtype) * now.total) & (now.passes < _MAX_PASSES),
        refine,
        _Refining(zeros, still, zero, zeros, zero, zero + 1, zero, jnp.int32(0)),
    )
    return resize(end.change, capacity), end.moved


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _respond_all(
    polytope: Polytope, vertices: Array, support: Array, tangents: Tables, bonus: Array
) -> tuple[Array, Tables]:
    result: tuple[Array, Tables] = each_example(
        functools.partial(_respond, polytope),
        (vertices, support, tangents, bonus),
        support.shape[:-1],
        longest=polytope.longest(tangents, allocation(support.shape[-1])),
    )
    return result


@_respond_all.defjvp
def _respond_is_linear(polytope: Polytope, primals: Any, tangents: Any) -> Any:
    return _respond_all(polytope, *primals), _respond_all(polytope, *primals[:2], *tangents[2:])


def _solved(polytope: Polytope, tables: Tables, solution: Solution) -> tuple[Array, Tables]:
    return solution.probs, solution.marginals


differentiable = jax.custom_vjp(_solved, nondiff_argnums=(0,))
"""The solution's probabilities and marginals, as functions of the `tables` that it solves."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_tangents(polytope: Polytope, tables: Tables, solution: Solution) -> Any:
    """`jax.hessian` differentiates the forward rule, and without this would find a constant."""
    # JAX 0.10 drops the rule below inside a scan. This makes that an error, not a zero.
    return differentiable(polytope, tables, solution)


@_with_tangents.defjvp
def _jvp(polytope: Polytope, primals: Any, tangents: Any) -> Any:
    solution = primals[1]
    zeros = jnp.zeros_like(solution.probs)
    change = _respond_all(polytope, solution.vertices, solution.probs > 0, tangents[0], zeros)
    return _solved(polytope, *primals), change


def _forward(polytope: Polytope, tables: Tables, solution: Solution) -> Any:
    return _with_tangents(polytope, tables, solution), (solution.vertices, solution.probs > 0)


def _backward(polytope: Polytope, saved: Any, cotangents: Any) -> tuple[Tables, None]:
    on_probs, on_marginals = cotangents
    return _respond_all(polytope, *saved, on_marginals, on_probs)[1], None


differentiable.defvjp(_forward, _backward)
