"""SparseMAP's derivative, which depends on the solution alone and never on the solver's steps.

Near given scores the solution is an affine function of them. With the support A held fixed, a
change t of the scores changes the probabilities by K A't and the marginals by A K A't, where K is
the inverse of `_hull`. It is rebuilt here, because storing it would take capacity^2 numbers per
example. Where a polytope has constraints, the marginals take theirs from `_face` instead.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax._core.batches import each_example
from cvljax._core.loops import Loops, at, first_true, indices, sums
from cvljax._core.tracing import keep_rule
from cvljax.solvers import _face
from cvljax.solvers._hull import factorise
from cvljax.solvers._slots import allocation, resize, scratch, trial
from cvljax.structures._polytopes.polytope import Polytope

_MAX_PASSES = 12

Response = Callable[[Polytope, Any, Any], Any]
"""A symmetric linear map from `(scores, ...)`, or one array like the scores, to the same."""


class _Refining(NamedTuple):
    change: Array
    moved: Array
    unit: Array
    direction: Array
    power: Array
    gain: Array
    """How much the last pass improved the solution; `total` sums this."""
    total: Array
    passes: Array


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom == 0, 0, top / bottom)


def _respond(polytope: Polytope, loops: Loops, example: Any, inverse: Array) -> tuple[Any, Array]:
    """A x and x, for x = K (A't + bonus)."""
    (vertices, support), (tangent, bonus) = example
    capacity, dtype = len(support), bonus.dtype
    vertices, support, bonus = (resize(x, allocation(capacity)) for x in (vertices, support, bonus))
    # A Frank-Wolfe mixture may hold dependent vertices. Their probabilities stay as they are.
    hull, inverse, live = factorise(polytope, loops, capacity, vertices, support, inverse)
    origin, at_origin = at(vertices, first_true(live)), indices(len(live)) == first_true(live)
    bonus = jnp.where(live, bonus - jnp.sum(jnp.where(at_origin, bonus, 0)), 0)

    def refine(old: _Refining) -> _Refining:
        """Conjugate gradients. The inverse is rounded, so it serves as the preconditioner."""
        slopes = jnp.where(live, hull.dots(origin, tangent - hull.weighted(old.moved)) + bonus, 0)
        # Squares of a very small or very large cotangent would leave the range of floats.
        unit = jnp.where(old.passes == 0, jnp.max(jnp.abs(slopes)), old.unit)
        slopes = _ratio(slopes, unit)
        guess = jnp.where(live, hull.slots.times(inverse, slopes)[0], 0)
        power, excess = sums(guess * slopes, guess)
        direction = guess - at_origin * excess + _ratio(power, old.power) * old.direction
        further = hull.combine(direction)
        bent = hull.dots(origin, further, weigh=True)
        slope, curvature = sums(direction * slopes, direction * bent)
        rate = _ratio(slope, curvature)
        change, gain = old.change + rate * unit * direction, rate * slope
        moved = old.moved + rate * unit * further
        return _Refining(
            change, moved, unit, direction, power, gain, old.total + gain, old.passes + 1
        )

    zeros, zero = jnp.zeros_like(bonus), jnp.zeros((), dtype)
    end = loops.repeat(
        lambda now: (now.gain > epsilon(dtype) * now.total) & (now.passes < _MAX_PASSES),
        refine,
        _Refining(zeros, jnp.zeros_like(tangent), zero, zeros, zero, zero + 1, zero, jnp.int32(0)),
    )
    return (end.moved, end.change[:capacity]), inverse


def _respond_in(
    polytope: Polytope, capacity: int, loops: Loops, example: Any, inverse: Array
) -> tuple[Any, Array]:
    """`_respond` from the first slots, and whether those are all that are in use."""
    (vertices, support), (tangent, bonus) = example
    first = (vertices[:capacity], support[:capacity]), (tangent, bonus[:capacity])
    (moved, change), _ = _respond(polytope, loops, first, inverse)
    return (moved, resize(change, len(support))), ~jnp.any(support[capacity:])


@functools.partial(jax.jit, static_argnums=0)
def through_vertices(polytope: Polytope, support: tuple[Array, Array], pushes: Any) -> Any:
    """The `Response` of the mean and the probabilities."""
    *batch, capacity = support[1].shape
    return each_example(
        functools.partial(_respond, polytope),
        (support, pushes),
        tuple(batch),
        longest=max(allocation(capacity), polytope.encoding.width),
        scratch=scratch(capacity, pushes[0].dtype),
        trial=trial(functools.partial(_respond_in, polytope), capacity, pushes[0].dtype),
    )


@functools.partial(jax.jit, static_argnums=0)
def through_face(polytope: Polytope, face: _face.Face, pushes: tuple[Array]) -> tuple[Array]:
    """The `Response` of the marginals."""
    moved = each_example(
        functools.partial(_face.project, polytope),
        (face, pushes[0]),
        face.length.shape,
        longest=_face.longest(polytope),
    )
    return (moved,)


def _linear(response: Response, polytope: Polytope, fixed: Any, pushes: Any) -> Any:
    """`response`, as an operation that JAX can differentiate and transpose, loops and all."""
    cuts, fixed = np.cumsum([x.shape[-1] for x in pushes[:-1]], dtype=int), lax.stop_gradient(fixed)

    def solve(_: Any, joined: Array) -> Array:
        return jnp.concatenate(response(polytope, fixed, tuple(jnp.split(joined, cuts, -1))), -1)

    # They go as one array, because JAX fails on a solve of which only some inputs have tangents.
    joined = lax.custom_linear_solve(
        lambda x: x, jnp.concatenate(pushes, -1), solve, symmetric=True
    )
    return tuple(jnp.split(joined, cuts, -1))


def _solved(response: Response, polytope: Polytope, scores: Array, fixed: Any, values: Any) -> Any:
    return values


differentiable = jax.custom_vjp(_solved, nondiff_argnums=(0, 1))
"""`values`, as functions of `scores` whose derivative is `response` at `fixed`."""


def _forward(response: Response, polytope: Polytope, scores: Array, fixed: Any, values: Any) -> Any:
    """A second derivative differentiates this rule, and must not find a constant."""

    @jax.custom_jvp
    def attached(scores: Array, fixed: Any, values: Any) -> Any:
        # Should JAX drop the rule below, this makes forward mode an error, and not a zero.
        return differentiable(response, polytope, scores, fixed, values)

    @attached.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        pushes = (tangents[0], *map(jnp.zeros_like, primals[2][1:]))
        return keep_rule(attached)(*primals), _linear(response, polytope, primals[1], pushes)

    return keep_rule(attached)(scores, fixed, values), fixed


def _backward(response: Response, polytope: Polytope, fixed: Any, cotangents: Any) -> Any:
    return _linear(response, polytope, fixed, cotangents)[0], None, None


differentiable.defvjp(_forward, _backward)
