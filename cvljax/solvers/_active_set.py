"""The active set method.

Its state is the inverse of the objective's curvature over mixtures of the live vertices. That
inverse is updated by rank one and drifts, so it only ever solves for a correction to the
probabilities, from slopes that are computed afresh. Drift then costs steps, not accuracy.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._arrays import epsilon
from cvljax._loops import TILE, at, first_max, indices
from cvljax.solvers._iterate import Offer, Solver
from cvljax.solvers._slots import Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActiveSet(Solver):
    """Solve SparseMAP exactly, in a finite number of steps (Niculae et al., 2018).

    Each step asks the MAP oracle for one outcome, finds the best mixture of the outcomes so far,
    and drops those that get no probability. At the optimum it adds, with a negligible probability
    each, the tied outcomes that the gradient needs, as far as the capacity allows.

    Attributes:
        max_steps: The most steps; by default 20 per slot.
        capacity: The mixture's slots. By default 4 * (the sum of one example's axis lengths) + 32,
            which is 8n + 32 for a tree, or one more than the penalised parts if that is less.
            On a CPU, slots that stay unused cost little.
        tol: The duality gap that counts as exact; by default a few times its rounding error.
        break_ties: Whether a fixed preference, and not rounding, chooses among outcomes that tie.
            The marginals stay the same, and a small mixture then rarely depends on the device.
    """

    break_ties: bool = False
    _spans: ClassVar[bool] = True

    @property
    def _breaks_ties(self) -> bool:
        return self.break_ties

    def _limits(self, usual: int, parts: int) -> tuple[int, int]:
        capacity = self.capacity or min(usual, parts + 1)
        return capacity, 20 * capacity if self.max_steps is None else self.max_steps

    def _start(self, probs: Array) -> Array:
        return jnp.zeros((len(probs), len(probs)), probs.dtype)

    def _move(self, state: Array, offer: Offer) -> tuple[Array, Array, Array]:
        slots, live = offer.slots, offer.live
        gains = jnp.where(live & ~offer.solved, offer.gains, 0)
        correction = jnp.where(live, slots.times(state, gains), 0)
        nearest, height = project(
            slots, state, offer.probs, live, offer.spreads, offer.distances, offer.row, offer.slot
        )
        gain = jnp.where(offer.solved, 0, at(offer.gains, offer.slot) - jnp.sum(nearest * gains))
        face = _Face(state, offer.probs, live, correction, nearest, height, gain, 0 * gain)
        face, plan = slots.loops.repeat(
            lambda carry: carry[1].blocked,
            lambda carry: _planned(_drop(slots, *carry), offer.noise),
            _planned(face, offer.noise),
        )
        weight = jnp.where(offer.solved, offer.spare_weight, face.weight + plan.rate)
        # A tilt finds a vertex far from the others' hull, if it finds one outside it at all.
        joins = (weight > 0) & (face.height > jnp.where(offer.solved, 1 / 32, flatness(gain.dtype)))
        new = (indices(len(live)) == offer.slot) & joins
        probs = jnp.where(offer.solved, offer.probs, face.probs + plan.direction)
        probs = jnp.maximum(jnp.where(new, weight, probs), 0)
        probs = jnp.where(face.live, jnp.maximum(probs, offer.spare_weight), probs)
        inverse = extend(slots, face.inverse, new - face.nearest, face.height, joins)
        return inverse, probs / jnp.sum(probs), face.live | new


def flatness(dtype: Any) -> float:
    """A vertex whose squared distance from the others' affine hull is less than this lies in it."""
    return math.sqrt(epsilon(dtype))


def project(
    slots: Slots,
    inverse: Array,
    probs: Array,
    live: Array,
    spreads: Array,
    distances: Array,
    row: Array,
    slot: Array,
) -> tuple[Array, Array]:
    """The affine combination of live vertices nearest to `slot`'s, and its squared distance.

    Measuring from the mixture's mean, not from the origin, keeps the terms small.
    """
    own, mean = at(spreads, slot), jnp.sum(probs * spreads)
    products = jnp.where(live, spreads - row + (own - mean), 0)
    shift = jnp.where(live, slots.times(inverse, products), 0)
    if len(live) <= TILE:
        return probs + shift, 2 * own - mean - jnp.sum(products * shift)

    def unexplained(shift: Array) -> Array:
        rest = products + slots.times(distances, shift, jnp.round(mean))
        return jnp.where(live, rest - jnp.sum(probs * rest), 0)

    # With many vertices the inverse's errors would compound. So project twice, and measure the
    # distance to the point that was really found.
    shift -= probs * jnp.sum(shift)
    shift += jnp.where(live, slots.times(inverse, unexplained(shift)), 0)
    shift -= probs * jnp.sum(shift)
    height = 2 * own - mean - jnp.sum((products + unexplained(shift)) * shift)
    rounding = 16 * epsilon(shift.dtype) * jnp.sum(shift**2)
    return probs + shift, jnp.where(height > rounding, height, 0)


def extend(slots: Slots, inverse: Array, normal: Array, height: Array, joins: Array) -> Array:
    """The inverse with one more vertex, if it `joins`; `normal` is it less its projection."""
    return slots.add_outer(inverse, normal, jnp.where(joins, 1 / height, 0))


class _Face(NamedTuple):
    """The live vertices, and the new one, which joins the inverse once it is independent."""

    inverse: Array
    probs: Array
    live: Array
    correction: Array
    """The way to the best mixture of the live vertices."""
    nearest: Array
    height: Array
    gain: Array
    """The slope of trading `nearest` for the new vertex."""
    weight: Array
    """The new vertex's probability."""


class _Plan(NamedTuple):
    direction: Array
    rate: Array
    """The new vertex's part of the direction."""
    blocked: Array
    blocker: Array
    reach: Array
    """The share of the way at which the blocker's probability is zero."""


def _planned(face: _Face, noise: Array) -> tuple[_Face, _Plan]:
    # A dependent vertex has no optimum of its own. A rate of 2 is sure to push another out.
    swap = jnp.where((face.gain > noise) | (face.weight > 0), 2, 0)
    newton = jnp.maximum(face.gain / face.height, -face.weight)
    rate = jnp.where(face.height > flatness(noise.dtype), newton, swap)
    direction = face.correction - rate * face.nearest
    falls = face.live & (face.probs + direction < 0)
    closest, blocker = first_max(jnp.where(falls, face.probs / direction, -1))
    blocked = (closest > -1) & (jnp.sum(face.live, dtype=jnp.int32) > 1)
    return face, _Plan(direction, rate, blocked, blocker, -closest)


def _drop(slots: Slots, face: _Face, plan: _Plan) -> _Face:
    """Move until the blocker has no probability, and take it out."""
    live = face.live & (indices(len(face.live)) != plan.blocker)
    column = slots.row(face.inverse, plan.blocker)
    scale = 1 / jnp.maximum(at(column, plan.blocker), epsilon(column.dtype))
    correction, moved = (1 - plan.reach) * face.correction, plan.reach * plan.rate
    lost, share = at(correction, plan.blocker), at(face.nearest, plan.blocker)
    return _Face(
        inverse=slots.add_outer(face.inverse, column, -scale),
        probs=jnp.where(live, jnp.maximum(face.probs + plan.reach * plan.direction, 0), 0),
        live=live,
        correction=jnp.where(live, correction - column * (lost * scale), 0),
        nearest=jnp.where(live, face.nearest - column * (share * scale), 0),
        height=face.height + share * share * scale,
        gain=face.gain - moved * face.height + share * lost * scale,
        weight=face.weight + moved,
    )
