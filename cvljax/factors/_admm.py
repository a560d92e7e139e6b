"""The alternating direction method of multipliers, with Anderson's acceleration.

Each factor solves its own problem near the consensus, which then moves to their mean (Niculae and
Martins, 2020). The state is one number per slot: the consensus plus the slot's multiplier. Near the
solution a step is an affine map of it, so a mixture of the last few steps gains many digits.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax._core.loops import put, sums
from cvljax._core.mixture import Status
from cvljax._core.tracing import vary, varying_axes
from cvljax.factors._blocks import COARSEST
from cvljax.factors._network import Network

_REMEMBERED = 5
# Chosen for the fewest steps on matchings and trees, with scores of every scale from 0.1 to 1e4.
_OVER_RELAXATION, _PENALTY_SLOPE, _PENALTY_POWER = 1.5, 1.5, 0.7
_RIDGE, _OUTLIER, _REACH = 1e-5, 100, 30


class Solution(NamedTuple):
    marginals: Array
    state: Array
    memories: list[Any]
    penalty: Array
    status: Array
    steps: Array
    residual: Array


class _History(NamedTuple):
    """The changes between the last few steps, of where they led and of their residuals."""

    targets: Array
    residuals: Array
    gram: Array
    known: Array
    """Which of them an example may use."""


class _Loop(NamedTuple):
    state: Array
    memories: list[Any]
    history: _History
    target: Array
    """Where the last step that was kept led, without acceleration."""
    residual: Array
    size: Array
    """That residual's squared length."""
    marginals: Array
    error: Array
    running: Array
    steps: Array
    turn: Array


def _outliers(scores: Array, allowed: Array) -> Array:
    """Scores such as -1e9, which hold a variable at one end and are no guide to the others."""
    best = jnp.max(scores, axis=0, where=allowed, initial=-jnp.inf)
    low = scores < -_OUTLIER * (1 + jnp.abs(best))[None]
    logs = jnp.log1p(jnp.abs(scores))
    usual = jnp.exp(jnp.mean(logs, axis=0, where=allowed & ~low))
    return low | (jnp.abs(scores) > _OUTLIER * usual[None])


def _penalty(scores: Array, counted: Array) -> Array:
    """It grows with the scores, so that the multipliers stay near the size of a marginal."""
    scores = jnp.where(counted, scores, 0)
    spread = jnp.where(counted.any(0), jnp.std(scores, axis=0, where=counted), 0)
    # The last term is for a large common offset, which would take the state's digits.
    return 1 + _PENALTY_SLOPE * spread**_PENALTY_POWER + jnp.abs(scores).max(0) / 1000


def _mixture(history: _History, products: Array) -> Array:
    """The weights of the remembered changes that best cancel the residual, by elimination."""
    known, own = history.known, jnp.eye(_REMEMBERED, dtype=bool)[..., None]
    gram = jnp.where(known[:, None] & known[None], history.gram, 0)
    gram = jnp.where(own, jnp.where(gram > 0, gram * (1 + _RIDGE), 1), gram)
    system = jnp.concatenate([gram, jnp.where(known, products, 0)[:, None]], axis=1)

    def eliminate(i: Array, system: Array) -> Array:
        row = system[i] / system[i, i][None]
        return put(system - system[:, i][:, None] * row[None], row, i)

    weights = lax.fori_loop(0, _REMEMBERED, eliminate, system)[:, -1]
    return jnp.where(jnp.isfinite(weights).all(0)[None], weights, 0)


def solve(
    network: Network, start: tuple[Array, Array] | None, max_steps: int, tol: float
) -> Solution:
    """`start` holds earlier marginals and multipliers."""
    scores, linked = network.scores, network.linked
    masked = _outliers(scores, network.allowed)
    penalty = _penalty(scores, network.allowed & ~masked)
    degree, givens = network.totals(linked.astype(scores.dtype)), network.scaled(penalty)
    cold = network.copies(scores / jnp.maximum(degree, 1)) / penalty[None]
    state, counted, own_end = cold, linked & ~network.copies(masked), network.copies(scores > 0)

    def largest(x: Array) -> Array:
        return jnp.max(jnp.abs(x), axis=0, where=counted, initial=0)

    # If the factors contradict each other, the state grows for ever. Beyond this it may only creep,
    # or its rounding error would come to hide the residual.
    own = (jnp.max(jnp.abs(x.scores), (0, 1), where=x.scores > -jnp.inf, initial=0) for x in givens)
    reach = _REACH * (1 + largest(cold) + sum(own))
    if start is not None:
        warm = network.copies(start[0]) + start[1] / penalty[None]
        state = jnp.where((largest(warm) <= reach)[None] & counted, warm, cold)

    blocks = zip(network.kinds, givens, network.to_blocks(state), strict=True)
    memories, empty, wrong = zip(*(kind.start(*rest) for kind, *rest in blocks), strict=True)  # type: ignore[arg-type]
    bad = jnp.concatenate([*wrong, ~jnp.isfinite(scores)]).any(0)
    infeasible = jnp.concatenate(empty).any(0)

    def step(old: _Loop) -> _Loop:
        blocks = zip(network.kinds, givens, network.to_blocks(old.state), old.memories, strict=True)
        own, memories, exact = zip(
            *(kind.solve(given, x, memory, old.running) for kind, given, x, memory in blocks),
            strict=True,
        )
        z = network.from_blocks(list(own))
        pull = network.totals(jnp.where(linked, 2 * z - old.state, 0))
        marginals = (scores + penalty[None] * pull) / (1 + penalty[None] * degree)
        residual = jnp.where(linked, network.copies(marginals) - z, 0)
        noise = 2 * epsilon(z.dtype) * jnp.abs(old.state)
        # An outlier at its own end has a huge state, whose rounding must not reach the others.
        away = network.copies(network.totals(linked * jnp.abs(z - (old.state > 0))))
        rests = ~counted & (away == 0) & (z == own_end) & (jnp.abs(residual) < 4 * noise)
        residual = jnp.where(rests, 0, residual)
        size, error = jnp.sum(residual**2, axis=0), jnp.max(jnp.abs(residual), axis=0)
        rounding = jnp.minimum(jnp.max(noise, axis=0, where=linked & ~rests, initial=0), COARSEST)
        done = (error <= jnp.maximum(tol, rounding)) & jnp.concatenate(exact).all(0)
        # A plain step never lengthens the residual, so a mixture that does is undone.
        kept = (size <= old.size) | ~old.history.known.any(0)
        target, change = old.state + _OVER_RELAXATION * residual, residual - old.residual
        slot = old.turn % _REMEMBERED
        residuals = put(old.history.residuals, change, slot)
        row, products = sums(residuals * change[None], residuals * residual[None], axis=1)
        history = _History(
            put(old.history.targets, target - old.target, slot),
            residuals,
            put(put(old.history.gram, row, slot), row[:, None], 0, slot),
            put(old.history.known, jnp.broadcast_to(old.turn > 0, kept.shape), slot) & kept[None],
        )
        weights = _mixture(history, products)
        mixed = target - sum(weights[i][None] * history.targets[i] for i in range(_REMEMBERED))
        mixed = jnp.where((largest(mixed) <= reach)[None], mixed, target)
        running = old.running & ~done
        moves = running & (old.turn + 1 < max_steps)
        return _Loop(
            state=jnp.where(moves[None], jnp.where(kept[None], mixed, old.target), old.state),
            memories=list(memories),
            history=history,
            target=jnp.where(kept[None], target, old.target),
            residual=jnp.where(kept[None], residual, old.residual),
            size=jnp.where(kept, size, old.size),
            marginals=jnp.where(old.running[None], marginals, old.marginals),
            error=jnp.where(old.running, error, old.error),
            running=running,
            steps=old.steps + old.running,
            turn=old.turn + 1,
        )

    zeros, batch = jnp.zeros((_REMEMBERED, *state.shape), state.dtype), bad.shape
    gram = jnp.zeros((_REMEMBERED, _REMEMBERED, *batch), state.dtype)
    first = _Loop(
        jnp.where(linked & ~bad[None], state, 0),
        list(memories),
        _History(zeros, zeros, gram, gram[0] > 0),
        zeros[0],
        zeros[0],
        gram[0, 0],
        jnp.zeros_like(scores),
        gram[0, 0],
        ~bad & ~infeasible,
        jnp.zeros(batch, jnp.int32),
        jnp.int32(0),
    )
    end = lax.while_loop(
        lambda loop: loop.running.any() & (loop.turn < max_steps),
        step,
        vary(first, varying_axes((network, start))),
    )
    status = jnp.select(
        [bad, infeasible, end.running],
        [Status.BAD_SCORES.value, Status.INFEASIBLE.value, Status.OUT_OF_STEPS.value],
        Status.EXACT.value,
    ).astype(jnp.int32)
    return Solution(end.marginals, end.state, end.memories, penalty, status, end.steps, end.error)
