"""SparseMAP where it needs no iteration: over classes, and over bits."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax._core.mixture import Mixture, Status, assemble, unless_failed
from cvljax.simplex import sparsemax


def _exact(probs: Array, outcomes: Array, marginals: Array, bad: Array) -> Mixture:
    status = jnp.select(
        [bad, jnp.all(probs == 0, axis=-1)],
        [Status.BAD_SCORES.value, Status.INFEASIBLE.value],
        Status.EXACT.value,
    )
    zeros = jnp.zeros_like(probs[..., 0])
    gap, steps = unless_failed(zeros, status), zeros.astype(jnp.int32)
    return assemble(probs, outcomes, unless_failed(marginals, status), status, gap=gap, steps=steps)


def _along_last(x: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)


def over_classes(scores: Array, bad: Array) -> Mixture:
    """For scores with -inf in padding."""
    probs = sparsemax(scores)
    return _exact(probs, _along_last(probs), probs, bad)


def over_bits(scores: Array, bad: Array, real: Array, budget: int | None, spent: bool) -> Mixture:
    """For scores with -inf in padding, and a budget that can bind, or that must be `spent`."""
    enough = _total(scores > -jnp.inf) >= (budget or 0) * spent
    marginals, binds = _capped(jnp.where(enough, scores, 0), budget, spent)
    probs, bits = _systematic(marginals, binds, budget)
    probs = jnp.where(enough, probs, 0)
    return _exact(probs, jnp.where(real[..., None, :], bits, -1), marginals, bad)


def _between_0_and_1(x: Array) -> Array:
    # Unlike `clip`, this gives a bit at either end no gradient.
    return jnp.where((x > 0) & (x < 1), x, x >= 1)


def _total(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def _capped(scores: Array, budget: int | None, spent: bool) -> tuple[Array, Array]:
    """`clip(scores - tau, 0, 1)` with the tau nearest 0 that meets the budget, and if it binds."""
    free = _between_0_and_1(scores)
    if not budget:
        return free * (budget is None), jnp.zeros_like(free[..., :1], bool)
    binds = (_total(free) > budget) | spent
    # Then tau is at most 1 below the last score within the budget, which keeps it precise.
    bar = lax.top_k(lax.stop_gradient(scores), budget)[0][..., -1:]
    scores -= jnp.where(binds, bar, 0)
    fixed = lax.stop_gradient(scores)

    def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        over = _total(jnp.clip(fixed - middle, 0, 1)) > budget
        return jnp.where(over, middle, bounds[0]), jnp.where(over, bounds[1], middle)

    bounds = jnp.full_like(bar, -1), jnp.zeros_like(bar)
    tau = lax.fori_loop(0, np.finfo(scores.dtype).nmant + 1, bisect, bounds)[1]
    partly = (fixed > tau) & (fixed < tau + 1)
    excess = _total(jnp.where(partly, scores - tau, 0)) + (_total(fixed >= tau + 1) - budget)
    lowered = scores - tau - excess / jnp.maximum(_total(partly), 1)
    capped = jnp.where(partly, _between_0_and_1(lowered), fixed >= tau + 1)
    return jnp.where(binds, capped, free), binds


def _systematic(marginals: Array, binds: Array, budget: int | None) -> tuple[Array, Array]:
    """A mixture with these marginals, by systematic sampling.

    The marginals lie end to end around a circle of length 1. Each point switches on the bits that
    cover it, so each arc between two ends is an outcome. Positions are integers, which makes the
    number of bits exact.
    """
    whole = jnp.int64 if marginals.dtype == jnp.float64 else jnp.int32
    unit = round(1 / epsilon(marginals.dtype))
    arcs = jnp.round(lax.stop_gradient(marginals) * unit).astype(whole)
    if budget:
        arcs = _fit_budget(arcs, unit, binds, budget)

    def ends(x: Array) -> Array:
        return jnp.concatenate([jnp.zeros_like(x[..., :1]), jnp.cumsum(x, -1, x.dtype)], axis=-1)

    # Overflow wraps around by a multiple of the unit, so it does no harm.
    positions = ends(arcs) & (unit - 1)
    partly = (arcs > 0) & (arcs < unit)
    # Ends with no fractional bit between them move together. So do the first and the last, when
    # the budget is used up.
    group = ends(partly.astype(jnp.int32))
    if budget:
        spent = (positions[..., -1:] == 0) & (_total(arcs / unit) > budget - 0.5)
        group = jnp.where(spent & (group == group[..., -1:]), 0, group)
    order = jnp.lexsort((group, positions), axis=-1)
    rank, slot = jnp.argsort(order, axis=-1)[..., None, :], _along_last(order)[..., None]
    first, last = rank[..., :-1], rank[..., 1:]
    covers = jnp.where(
        first < last, (first <= slot) & (slot < last), (first <= slot) | (slot < last)
    )
    bits = jnp.where(partly[..., None, :], covers, arcs[..., None, :] > 0)

    def sizes(x: Array, last: int) -> Array:
        cuts = jnp.take_along_axis(x, order, axis=-1)
        return jnp.diff(cuts, axis=-1, append=jnp.full_like(cuts[..., :1], last))

    # Ends that merely coincide have an outcome between them, which the gradient needs.
    least = epsilon(marginals.dtype) / order.shape[-1]
    probs = jnp.maximum(sizes(positions, unit).astype(marginals.dtype) / unit, least)
    probs += sizes(ends(marginals - lax.stop_gradient(marginals)), 0)
    return jnp.where(sizes(group, -1) != 0, probs, 0), bits.astype(jnp.int32)


def _fit_budget(arcs: Array, unit: int, binds: Array, budget: int) -> Array:
    """Move the rounding error into the fractional bits, so that no outcome has a bit too many."""
    whole = arcs.dtype
    close = _total(arcs / unit) > budget - 0.5
    excess = (jnp.sum(arcs, -1, whole, keepdims=True) + unit // 2 & (unit - 1)) - unit // 2
    excess = jnp.where(binds | (close & (excess > 0)), excess, 0)
    room = jnp.where(excess > 0, arcs, unit - arcs) * ((arcs > 0) & (arcs < unit))
    room = jnp.minimum(room, jnp.abs(excess))
    before = jnp.cumsum(room, -1, whole) - room
    return arcs - jnp.sign(excess) * jnp.clip(jnp.abs(excess) - before, 0, room)
