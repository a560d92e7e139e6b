"""A face of a polytope with known constraints, and the projection onto it.

The face is zero off a support, its rows sum to 1, and a few constraints hold with equality.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import epsilon
from cvljax._core.loops import Loops, at, indices, put, sums, total, whole_tiles, window
from cvljax.solvers._hull import extend, flatness
from cvljax.solvers._slots import Slots
from cvljax.solvers._sweep import invert
from cvljax.structures._polytopes.polytope import Constraints, Polytope


class Face(NamedTuple):
    point: Array
    """Flat marginals in the face's interior."""
    codes: Array
    """Constraints, among which are those that define the face."""
    present: Array
    """Which codes are in use."""
    length: Array


def resolution(dtype: Any) -> float:
    """A marginal or a slack below this counts as zero."""
    return epsilon(dtype) * (1024 if dtype == jnp.float64 else 12)


def compliance(polytope: Polytope, dtype: Any) -> Array:
    """1 / W, as a table or a scalar."""
    weights = polytope.weights(dtype)
    return 1 / (weights.reshape(polytope.shapes[0]) if weights.ndim else weights)


def _within_rows(loops: Loops, give: Array, push: Array) -> Array:
    """How the rows' sparsemax moves under a change of scores; `give` is 1 / W on the support."""

    def centre(first: Any, count: int, table: Array) -> Array:
        gives, pushes = (window(x, (first,), (count,)) for x in (give, push))
        moved = jnp.where(gives > 0, gives * pushes, 0)
        mass, size = sums(moved, gives, axis=1)
        return put(table, moved - gives * jnp.where(size > 0, mass / size, 0)[:, None], first)

    return loops.each_row(centre, jnp.zeros_like(push), len(push))


def normal_equations(
    constraints: Constraints,
    loops: Loops,
    codes: Array,
    length: Array,
    chosen: Array,
    give: Array,
    damping: Array | float,
) -> Callable[[Array], Array]:
    """A function from changes of the `chosen` constraints' slack to the multipliers that make them.

    Without damping, a constraint that the others imply is left out.
    """
    slot, dtype = indices(len(codes)), give.dtype
    least = jnp.where(damping > 0, 0, flatness(dtype)).astype(dtype)

    def response(own: Array, wanted: Array) -> Array:
        moved = _within_rows(loops, give, constraints.spread(loops, codes, length, own))
        return constraints.measure(loops, codes, length, moved, wanted)

    def damped(index: Array) -> Array:
        own = (slot == index).astype(dtype)
        return response(own, chosen) + damping * own

    def add(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse, live = carry
        slots, own = Slots(loops, index + 1), (slot == index).astype(dtype)
        row = response(own, live | (slot == index))
        (shift,) = slots.times(inverse, row)
        height = jnp.maximum(at(row, index) - total(row * shift), 0) + damping
        joins = height > least
        return extend(slots, inverse, own - shift, height, joins), put(live, joins, index)

    if loops.in_step:
        inverse, _ = invert(loops, damped, chosen, least + damping / 2)
    else:
        start = jnp.zeros((len(codes), len(codes)), dtype), jnp.zeros_like(chosen)
        inverse, _ = loops.where(chosen, add, start)
    slots = Slots(loops, jnp.max(jnp.where(chosen, slot + 1, 0)))
    return lambda slack: slots.times(inverse, slack)[0]


def project(polytope: Polytope, loops: Loops, example: tuple[Face, Array]) -> Array:
    """The change of the marginals under a change of the scores. The map is symmetric."""
    (point, codes, present, length), push = example
    constraints = polytope.constraints
    assert constraints is not None
    point, tol = point.reshape(constraints.shape), resolution(push.dtype)
    slack = constraints.measure(loops, codes, length, point, present) - constraints.bound
    support, tight = point > tol, present & (slack <= tol)
    give = jnp.where(support, compliance(polytope, push.dtype), 0)
    multipliers = normal_equations(constraints, loops, codes, length, tight, give, 0.0)

    def correct(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = carry[0] + _within_rows(loops, give, carry[1])
        slack = constraints.measure(loops, codes, length, moved, tight)
        return moved, constraints.spread(loops, codes, length, -multipliers(slack))

    # The second pass meets the constraints, and the third removes its rounding errors.
    passes = jnp.where(jnp.any(tight), 3, 1)
    start = jnp.zeros_like(give), push.reshape(point.shape)
    return loops.up_to(0, passes, 3, correct, start)[0].ravel()


def longest(polytope: Polytope) -> int:
    """The argument of `each_example`, for work on constraints: a table, or a number for each."""
    rows, columns = polytope.shapes[0]
    return max(polytope.size, whole_tiles(2 * max(rows, columns) + 1))
