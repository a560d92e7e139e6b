"""The active set method.

Its state is the inverse of the objective's curvature over mixtures of the live vertices. That
inverse is updated by rank one and drifts, so it only ever solves for a correction to the
probabilities, from slopes that are computed afresh. Drift then costs steps, not accuracy.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import epsilon
from cvljax._core.loops import at, indices, sums, total
from cvljax.solvers._hull import extend, flatness
from cvljax.solvers._slots import Slots
from cvljax.solvers._solver import Offer, Solver


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActiveSet(Solver):
    """Solve SparseMAP exactly, in a finite number of steps (Niculae et al., 2018).

    Each step asks the MAP oracle for one outcome, finds the best mixture of the outcomes so far,
    and drops those that get no probability. At the optimum it adds, with a negligible probability
    each, the tied outcomes that the gradient needs, as far as the capacity allows.

    Attributes:
        max_steps: The most steps; by default 20 per slot.
        capacity: The mixture's slots. By default 8 * (the sum of one example's axis lengths) + 32,
            which is 16n + 32 for a tree, or as many as any face can need if that is less.
            On a CPU, slots that stay unused cost little.
        tol: The duality gap that counts as exact; by default a few times its rounding error.
        break_ties: Whether a fixed preference, and not rounding, chooses among outcomes that tie.
            The marginals stay the same, and a small mixture then rarely depends on the device.
    """

    break_ties: bool = False
    _keeps_inverse: ClassVar[bool] = True

    @property
    def _breaks_ties(self) -> bool:
        return self.break_ties

    def _limits(self, usual: int) -> tuple[int, int]:
        capacity = self.capacity or usual
        return capacity, 20 * capacity if self.max_steps is None else self.max_steps

    def _move(self, inverse: Array, offer: Offer) -> tuple[Array, Array]:
        slots, live = offer.hull.slots, offer.probs > 0
        gains = jnp.where(live & ~offer.solved, offer.gains, 0)
        correction, shift = slots.times(inverse, gains, offer.products)
        shift, height = offer.hull.project(inverse, live, offer.products, offer.distance, shift)
        nearest, correction = offer.probs + shift, jnp.where(live, correction, 0)
        gain = jnp.where(offer.solved, 0, offer.gap - total(nearest * gains))
        face = _Face(inverse, offer.probs, live, correction, nearest, height, gain, 0 * gain)
        face, plan = slots.loops.repeat(
            lambda carry: carry[1].blocked,
            lambda carry: _planned(_drop(slots, *carry), offer.noise),
            _planned(face, offer.noise),
        )
        # A tilt finds a vertex far from the others' hull, if it finds one outside it at all.
        joins = jnp.where(
            offer.solved,
            offer.spare & (face.height > 1 / 32),
            (face.weight + plan.rate > 0) & (face.height > flatness(gain.dtype)),
        )
        new = (indices(len(live)) == offer.slot) & joins
        probs = jnp.where(new, face.weight + plan.rate, face.probs + plan.direction)
        probs = jnp.where(offer.solved, offer.probs, probs)
        inverse = extend(slots, face.inverse, new - face.nearest, face.height, joins)
        # A vertex that is in the inverse must keep some probability.
        return inverse, jnp.where(face.live | new, jnp.maximum(probs, offer.least), 0)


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


def _falls(face: _Face, direction: Array) -> Array:
    return face.live & (direction < 0) & (face.probs + direction <= 0)


def _planned(face: _Face, noise: Array) -> tuple[_Face, _Plan]:
    # A dependent vertex has no optimum of its own. A rate of 2 is sure to push another out.
    swap = jnp.where((face.gain > noise) | (face.weight > 0), 2, 0)
    newton = jnp.maximum(face.gain / face.height, -face.weight)
    rate = jnp.where(face.height > flatness(noise.dtype), newton, swap)
    direction = face.correction - rate * face.nearest
    falling, count = sums(_falls(face, direction).astype(jnp.int32), face.live.astype(jnp.int32))
    return face, _Plan(direction, rate, (falling > 0) & (count > 1))


def _drop(slots: Slots, face: _Face, plan: _Plan) -> _Face:
    """Move until a vertex has no probability, and take it out."""
    falls = _falls(face, plan.direction)
    closest, blocker = slots.loops.first_max(jnp.where(falls, face.probs / plan.direction, -2))
    reach, live = -closest, face.live & (indices(len(face.live)) != blocker)
    column = slots.row(face.inverse, blocker)
    scale = 1 / jnp.maximum(at(column, blocker), epsilon(column.dtype))
    correction, moved = (1 - reach) * face.correction, reach * plan.rate
    lost, share = at(correction, blocker), at(face.nearest, blocker)
    return _Face(
        inverse=slots.add_outer(face.inverse, column, -scale),
        probs=jnp.where(live, jnp.maximum(face.probs + reach * plan.direction, 0), 0),
        live=live,
        correction=jnp.where(live, correction - column * (lost * scale), 0),
        nearest=jnp.where(live, face.nearest - column * (share * scale), 0),
        height=face.height + share * share * scale,
        gain=face.gain - moved * face.height + share * lost * scale,
        weight=face.weight + moved,
    )
