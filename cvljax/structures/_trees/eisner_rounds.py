"""The best projective tree in few, wide steps: one round per width, and no queue.

The spans, their three kinds and their splits are those of `_eisner`. Here the second parts move
up and along by one after each width, so that every split is at the same place in both charts.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.loops import Loops, first_maxima, gather, indices
from cvljax._core.tracing import vary
from cvljax.structures._trees.eisner import divide

_WIDTHS_PER_TURN, _LEVELS_PER_TURN = 4, 6


def _best_splits(loops: Loops, table: Array, single_root: bool) -> Array:
    """Shape `(width - 1, kind, start)`."""
    words = len(table)
    split, start = indices(words)[:, None], indices(words + 1)
    # Word i is token i + 1, and the root's arcs are on the diagonal.
    low, high = jnp.maximum(start - 1, 0)[None], jnp.minimum(start[None] + split, words - 1)
    rightward = table[high, jnp.where(start[None] == 0, high, low)]
    leftward = jnp.where(start[None] == 0, -jnp.inf, table[low, high])

    def moved(seconds: Array) -> Array:
        return jnp.roll(seconds, (1, -1), (0, 1))

    def fill(charts: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], Array]:
        (firsts, seconds), (width, right_arc, left_arc) = charts, inputs
        (under, right, left), splits = first_maxima(firsts + seconds, 1)
        # The sums lack the splits that use an arc of this width.
        right_arc, left_arc = under + right_arc, under + left_arc
        to_right = jnp.where(right_arc > right, width - 1, splits[1])
        to_left = jnp.where(left_arc >= left, 0, splits[2])
        right, left = jnp.maximum(right, right_arc), jnp.maximum(left, left_arc)
        open_ = jnp.where(start == 0, -jnp.inf, right) if single_root else right
        firsts = jnp.stack(
            [
                jnp.where(split == width, open_[None], firsts[0]),
                jnp.where(split == width - 1, right_arc[None], firsts[1]),
                jnp.where(split == width, left[None], firsts[2]),
            ]
        )
        arcs = jnp.where(split == 0, left_arc[None], seconds[2])
        seconds = jnp.stack(
            [
                jnp.where(split == 0, jnp.roll(left, -1)[None], moved(seconds[0])),
                jnp.where(split == 0, jnp.roll(right, -1)[None], moved(seconds[1])),
                jnp.where(split == 0, -jnp.inf, moved(arcs)),
            ]
        )
        return (firsts, seconds), jnp.stack([splits[0], to_right, to_left])

    none = jnp.full_like(rightward, -jnp.inf)
    single = jnp.where(split == 0, 0, none)
    charts = jnp.stack([single, none, single]), jnp.stack([single, single, none])
    inputs = indices(words) + 1, rightward, leftward
    return lax.scan(fill, vary(charts, loops.axes), inputs, unroll=_WIDTHS_PER_TURN)[1]


def best_heads(loops: Loops, table: Array, length: Array, single_root: bool) -> Array:
    """Each word's head, from `table[modifier, head]`."""
    splits, token = _best_splits(loops, table, single_root), indices(len(table)) + 1

    def best_split(kind: Any, start: Array, width: Array) -> Array:
        found = gather(splits.ravel(), ((width - 1) * 3 + kind) * (len(table) + 1) + start)
        return jnp.minimum(found, width - 1)

    def descend(span: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        """Each word follows the finished spans that hold it, down to the one of its own arc."""
        head, end = span
        child, low, middle, high = divide(best_split, head, end)
        found, beyond = (token == child) | (token > length), (token < low) | (token > high)
        parts = (
            jnp.where(token <= middle, low, high),
            jnp.where(token <= middle, middle, middle + 1),
        )
        head = jnp.where(found, head, jnp.where(beyond, child, parts[0]))
        return (head, jnp.where(found | beyond, end, parts[1])), ~found.all()

    whole = jnp.zeros_like(token), jnp.full_like(token, jnp.maximum(length, 1))
    head, _ = loops.settle(descend, whole, unroll=_LEVELS_PER_TURN)
    return jnp.where(head == 0, token, head) - 1
