"""Projective trees: Eisner's recursion, for the best tree and for the sum over all.

Token 0 is the root and token i + 1 is word i. A span is finished if its head, at one end, takes
no more children on that side. Two finished spans that face each other make the span under an arc,
and that with a finished span of the child makes a longer finished one.

All spans of one width, of all three kinds, are filled by one sum over splits k of
`firsts[k, lane] + seconds[width - 1 - k, lane + k + 1]`. A lane is a kind and a start, so the
work is on long contiguous vectors. Lanes of spans that overrun the sentence hold junk that no
real span reads.

    kind of the result    firsts[k]                  seconds[r]
    under an arc          finished rightward, k      finished leftward, r
    finished rightward    rightward arc, k + 1       finished rightward, r
    finished leftward     finished leftward, k       leftward arc, r + 1, one lane later
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.loops import Loops, at, indices, put, window
from cvljax.structures._polytopes.polytope import HEADROOM
from cvljax.structures._programs.recursion import Recursion


class _Charts(NamedTuple):
    firsts: Array
    seconds: Array

    def term(self, width: Array, split: Array, lane: Any, count: int) -> Array:
        first = window(self.firsts, (split, lane), (1, count))
        return (first + window(self.seconds, (width - 1 - split, lane + split + 1), (1, count)))[0]


def _start(table: Array) -> _Charts:
    size = len(table) + 1
    lanes = max(-(-3 * size // 8) * 8, 64)
    firsts, seconds = (
        jnp.full_like(table, -jnp.inf, shape=(size, length)) for length in (lanes, lanes + size)
    )
    zeros = jnp.zeros(size, table.dtype)
    return _store_finished(_Charts(firsts, seconds), 0, zeros, zeros, zeros)


def _store_finished(
    charts: _Charts, width: Any, open_: Array, right: Array, left: Array
) -> _Charts:
    """`open_` is `right` for the spans whose head may take another child."""
    size = len(right)
    firsts = put(put(charts.firsts, open_, width), left, width, 2 * size)
    return _Charts(firsts, put(put(charts.seconds, left, width), right, width, size))


def _flat_arcs(table: Array) -> Array:
    """The table, flat and with junk after it, so that a diagonal may start in any row."""
    return jnp.pad(table.ravel(), (0, table.size))


def _fill(
    charts: _Charts,
    arcs: Array,
    width: Array,
    joined: Array,
    single_root: bool,
    add: Callable[[Array, Array], Array],
) -> _Charts:
    """Store one width's spans. `joined` lacks only the splits that use an arc of this width."""
    size = len(charts.firsts)

    def by_start(at_root: Array, corner: Array) -> Array:
        diagonal = window(arcs, (corner,), ((size - 1) * size,)).reshape(size - 1, size)[:, 0]
        return jnp.concatenate([at_root[None], diagonal])

    under, right, left = joined[: 3 * size].reshape(3, size)
    rightward = under + by_start(at(arcs, (width - 1) * size), width * (size - 1))
    leftward = under + by_start(jnp.full_like(under[0], -jnp.inf), width)
    charts = _Charts(
        put(charts.firsts, rightward, width - 1, size),
        put(charts.seconds, leftward, width - 1, 2 * size + 1),
    )
    right, left = add(right, rightward), add(left, leftward)
    open_ = jnp.where(indices(size) == 0, -jnp.inf, right) if single_root else right
    return _store_finished(charts, width, open_, right, left)


def _terms(charts: _Charts, width: Array) -> Array:
    splits, lanes = indices(len(charts.firsts) - 1), charts.firsts.shape[1]
    terms = jax.vmap(lambda split: charts.term(width, split, 0, lanes))(splits)
    return jnp.where(splits[:, None] < width, terms, -jnp.inf)


def inside(recursion: Recursion, table: Array, length: Array, single_root: bool) -> Array:
    """The dynamic program, on `table[modifier, head]`."""
    arcs = _flat_arcs(table)

    def step(charts: _Charts, width: Array) -> tuple[_Charts, None]:
        joined = recursion.choose(_terms(charts, width))
        return _fill(charts, arcs, width, joined, single_root, recursion.either), None

    charts, _ = recursion.scan(step, _start(table), indices(len(table)) + 1)
    return at(charts.seconds[:, len(table) + 1], length)


def _larger(a: Array, b: Array) -> Array:
    """The maximum of numbers that are not positive, in one instruction where floats take four."""
    bits = [lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in (a, b)]
    return lax.bitcast_convert_type(jnp.minimum(*bits), a.dtype)


def divide(best_split: Callable[..., Array], head: Array, end: Array) -> tuple[Array, ...]:
    """A finished span's outermost child, and the ends of the arc to it with the split between."""
    rightward, start = (head < end).astype(jnp.int32), jnp.minimum(head, end)
    child = start + best_split(2 - rightward, start, jnp.abs(end - head)) + rightward
    low, high = jnp.minimum(head, child), jnp.maximum(head, child)
    return child, low, low + best_split(0, low, high - low), high


def best_heads(loops: Loops, table: Array, length: Array, single_root: bool) -> Array:
    """Each word's head, from `table[modifier, head]`, which has no entry above `HEADROOM`."""
    size, arcs = len(table) + 1, _flat_arcs(table - HEADROOM)

    def step(width: Array, charts: _Charts) -> _Charts:
        def improve(split: Array, best: Array) -> Array:
            return _larger(best, charts.term(width, split, 0, len(best)))

        if loops.rows == 1:
            joined = loops.count(0, width, improve, jnp.full_like(charts.firsts[0], -jnp.inf))
        else:
            joined = jnp.max(_terms(charts, width), axis=0)
        return _fill(charts, arcs, width, joined, single_root, _larger)

    charts = loops.count(1, length + 1, step, _start(table))

    def best_split(kind: Any, start: Array, width: Array) -> Array:
        # Few spans are in the tree, so finding their splits again beats storing every span's.
        lane = kind * size + start
        return loops.best(lambda k: charts.term(width, k, lane, 1)[0], used=width, size=size - 1)[1]

    def unfold(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Take a finished span off the queue. It gives one arc and three smaller spans."""
        heads, queue, queued = carry
        head, end = at(queue, turn, 0), at(queue, turn, 1)
        child, low, middle, high = divide(best_split, head, end)
        for span in ((low, middle), (high, middle + 1), (child, end)):
            queue = put(queue, jnp.stack(span), queued)
            queued += span[0] != span[1]
        return put(heads, jnp.where(head == 0, child, head) - 1, child - 1), queue, queued

    queue = put(jnp.zeros((size, 2), jnp.int32), length, 0, 1)
    return loops.count(0, length, unfold, (jnp.zeros(size - 1, jnp.int32), queue, jnp.int32(1)))[0]
