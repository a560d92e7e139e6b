"""Tag sequences: the forward recursion, and Viterbi tuned for SparseMAP."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import as_float, broadcast
from cvljax._core.loops import Loops, at, indices, larger, put, window
from cvljax.structures._gibbs import Gibbs
from cvljax.structures._log_space import finite_or_zero, rescale
from cvljax.structures._programs import passes
from cvljax.structures._programs.recursion import Recursion
from cvljax.structures._tabular import Tables

_UNROLLED_TAGS = 16
# Joining halves takes log T steps in place of T, but K times the arithmetic.
_HALVED_TAGS = 32


@dataclasses.dataclass(frozen=True)
class Sequence(Gibbs):
    """One of K tags at each of T steps. An outcome is the tags, `(*batch, T)`.

    Scores are a pair `(unary, transition)`. `unary` is `(*batch, T, K)`. `transition[..., a, b]`
    scores tag a followed by b, and is `(K, K)`, or anything else that broadcasts to
    `(*batch, T - 1, K, K)`; its indicators and marginals always have that whole shape. `lengths`
    gives the real number of steps.

    SparseMAP penalises the unary marginals alone, so only those are unique.

    Examples:
        >>> scores = (jnp.array([[1.0, 0.0], [0.0, 0.5]]), 2 * jnp.eye(2))
        >>> outcomes, best = Sequence().top_k(scores, 2)
        >>> outcomes.tolist(), best.tolist()
        ([[0, 0], [1, 1]], [3.0, 2.5])
    """

    def _arrange(self, scores: Any) -> Tables:
        if not isinstance(scores, tuple | list) or len(scores) != 2:
            raise ValueError("scores must be a pair (unary, transition) for a Sequence.")
        unary = as_float(scores[0], "unary")
        if unary.ndim < 2 or 0 in unary.shape[-2:]:
            raise ValueError(f"unary must have shape (*batch, T, K), not {unary.shape}.")
        *batch, steps, tags = unary.shape
        transition = as_transitions(scores[1], tuple(batch), steps, tags)
        transition = transition.reshape(*batch, steps - 1, tags * tags)
        # Row t holds the moves into step t, so the first row is a blank.
        return unary, jnp.pad(transition, [*[(0, 0)] * len(batch), (1, 0), (0, 0)])

    def _restore(self, tables: Tables) -> tuple[Array, Array]:
        unary, moves = tables
        return unary, moves.reshape(*unary.shape, unary.shape[-1])[..., 1:, :, :]

    def _options(self, outcome: Array, width: int) -> tuple[Array, ...]:
        before = jnp.concatenate([jnp.zeros_like(outcome[..., :1]), outcome[..., :-1]], axis=-1)
        return outcome, before * width + outcome

    def _best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Any]:
        unary, moves = _square(tables)
        steps, tags = unary.shape
        if loops.in_step and tags <= _HALVED_TAGS:
            return _best_by_halves(unary, moves, length), None

        def forward(t: Array, reach: Array) -> Array:
            def through(tag: Any) -> Array:
                return at(reach, t - 1, tag) + at(moves, t, tag)

            if loops.rows != 1:
                best = jnp.max(at(reach, t - 1)[:, None] + at(moves, t), axis=0)
            elif tags <= _UNROLLED_TAGS:
                best = functools.reduce(larger, map(through, range(tags)))
            else:
                best = loops.count(1, tags, lambda tag, x: larger(x, through(tag)), through(0))
            best += at(unary, t)
            return put(reach, best - finite_or_zero(loops.first_max(best)[0]), t)

        def backward(back: Array, path: Array) -> Array:
            # Finding the best path's pointers again beats storing every tag's.
            t = length - back
            into = window(moves, (t, 0, at(path, t)), (1, tags, 1)).ravel()
            return loops.put(path, loops.first_max(at(reach, t - 1) + into)[1], t - 1)

        reach = loops.up_to(1, length, steps, forward, unary)
        last = loops.first_max(at(reach, jnp.maximum(length - 1, 0)))[1]
        return loops.up_to(1, length, steps, backward, jnp.full(steps, last)), None

    def _k_best_size(self, k: int, positions: int) -> None:
        return None

    def _k_best(self, loops: Loops, tables: Tables, length: Array, k: int) -> tuple[Array, Array]:
        (unary, _), scores = passes.k_best(self._bound(length), tables, k)
        return lax.argmax(unary, 2, jnp.int32), scores

    def _program(self, recursion: Recursion, tables: Tables, length: Array) -> Array:
        unary, moves = _square(tables)

        def forward(reach: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            return rescale(recursion.choose(reach[:, None] + step[1]) + step[0])

        reach, scales = recursion.scan(forward, unary[0], (unary[1:], moves[1:]))
        return recursion.choose(reach) + jnp.sum(scales)


def as_transitions(scores: Any, batch: tuple[int, ...], steps: int, tags: int) -> Array:
    transition, shape = as_float(scores, "transition"), (*batch, steps - 1, tags, tags)
    if transition.shape[-2:] != (tags, tags):
        raise ValueError(
            f"transition must have shape {shape[-2:]} or {shape}, not {transition.shape}."
        )
    return broadcast(transition, shape, "transition")


def _best_by_halves(unary: Array, moves: Array, length: Array) -> Array:
    """Viterbi as a tree of products. `links[i, a, b]` scores stretch i from after a up to b."""
    step = indices(len(unary))[:, None, None]
    links = jnp.where(step < length, jnp.where(step > 0, moves, 0) + unary[:, None], 0)
    levels = []
    while len(links) > 1:
        count, even = len(links), jnp.pad(links, ((0, len(links) % 2), (0, 0), (0, 0)))
        left, right = even[0::2], even[1::2]
        levels.append((count, left, right))
        links = jnp.max(left[:, :, :, None] + right[:, None], axis=2)
        links -= finite_or_zero(jnp.max(links, axis=(1, 2), keepdims=True))

    def middle(left: Array, right: Array, before: Array, end: Array) -> Array:
        return lax.argmax(at(left, before) + at(right.T, end), 0, jnp.int32)

    ends = lax.argmax(links[:, 0], 1, jnp.int32)
    for count, left, right in reversed(levels):
        middles = jax.vmap(middle)(left, right, jnp.pad(ends[:-1], (1, 0)), ends)
        ends = jnp.stack([middles, ends], axis=1).ravel()[:count]
    return ends


def _square(tables: Tables) -> tuple[Array, Array]:
    unary, moves = tables
    return unary, moves.reshape(*unary.shape, -1)
