"""The best non-projective tree: Chu-Liu/Edmonds in Tarjan's O(n^2) form, with no recursion.

Words pick their best head in turn. When a pick closes a cycle, the cycle becomes one group,
which picks again. Here node 0 is the root and node i + 1 is word i.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._loops import Loops, at, first_max, indices, put
from cvljax.structures._log_space import finite_or_zero


class _Entry(NamedTuple):
    """The ways into a group, one from each node."""

    scores: Array
    """Relative to the arc that the group picked: what a switch would cost."""
    targets: Array
    """The member that each arc lands on."""


class _Cycles(NamedTuple):
    """The groups in the order that they formed, and the arcs that they picked."""

    members: Array
    heads: Array
    targets: Array
    size: Array


_Turn = tuple[Array, _Entry, Array, _Cycles]
"""The latest pick, the ways into the picking group, each node's group, and the cycles."""


class _Forest(NamedTuple):
    entries: _Entry
    """One row per group, under the name of the node whose turn formed it."""
    picks: Array
    first_picks: Array
    group: Array
    top: Array
    """The node that each node's chain of picks ends in."""
    cycles: _Cycles


def best_heads(loops: Loops, table: Array, length: Array, single_root: bool) -> Array:
    """Each word's head, from `table[modifier, head]`."""
    size = len(table) + 1
    node = indices(size)

    def pick(scores: Array) -> tuple[Array, Array]:
        # Taking the root only as a last resort gives the best tree with the fewest root arcs.
        best, head = first_max(jnp.where(node == 0, -jnp.inf, scores) if single_root else scores)
        return head, scores - finite_or_zero(best)

    def take_turn(turn: Array, forest: _Forest) -> _Forest:
        def contract(carry: _Turn) -> _Turn:
            head, entry, group, cycles = carry

            def absorb(carry: tuple[Array, _Entry, Array]) -> tuple[Array, _Entry, Array]:
                other, entry, merged = carry
                theirs = _Entry(*(at(x, other) for x in forest.entries))
                better = theirs.scores > entry.scores
                entry = _Entry(*(jnp.where(better, *x) for x in zip(theirs, entry, strict=True)))
                after = at(group, at(forest.picks, other))
                return after, entry, jnp.where(group == other, turn, merged)

            start = at(group, head), entry, group
            _, entry, group = loops.repeat(lambda c: (c[0] != turn) & (c[0] != 0), absorb, start)
            head, scores = pick(jnp.where(group == turn, -jnp.inf, entry.scores))
            cycles = _Cycles(
                put(cycles.members, group == turn, cycles.size),
                put(cycles.heads, head, cycles.size),
                put(cycles.targets, at(entry.targets, head), cycles.size),
                cycles.size + 1,
            )
            return head, _Entry(scores, entry.targets), group, cycles

        arcs = at(table, turn - 1)
        from_nodes = jnp.concatenate([at(arcs, turn - 1)[None], arcs])
        scores = jnp.where(node == turn, -jnp.inf, from_nodes)
        if single_root:
            first, scores = pick(scores)
        else:
            # With ties in the table's own order, flat scores are a mixture of just n trees.
            best, option = first_max(arcs)
            first = jnp.where((option == turn - 1) | (best == -jnp.inf), 0, option + 1)
            scores -= finite_or_zero(best)
        head, entry, group, cycles = loops.repeat(
            lambda carry: at(forest.top, carry[0]) == turn,
            contract,
            (first, _Entry(scores, jnp.full(size, turn)), forest.group, forest.cycles),
        )
        return _Forest(
            _Entry(*(put(*x, turn) for x in zip(forest.entries, entry, strict=True))),
            put(forest.picks, head, turn),
            put(forest.first_picks, first, turn),
            group,
            jnp.where(forest.top == turn, at(forest.top, head), forest.top),
            cycles,
        )

    zeros, square = jnp.zeros(size, jnp.int32), (size, size)
    entries = _Entry(jnp.zeros(square, table.dtype), jnp.zeros(square, jnp.int32))
    cycles = _Cycles(jnp.zeros(square, bool), zeros, zeros, zeros[0])
    forest = loops.count(
        1, length + 1, take_turn, _Forest(entries, zeros, zeros, node, node, cycles)
    )

    def expand(back: Array, heads: Array) -> Array:
        # A group keeps its pick unless a larger group's arc has entered it.
        members, head, target = (at(x, forest.cycles.size - 1 - back) for x in forest.cycles[:3])
        entered = jnp.any(members & (heads >= 0))
        return put(heads, jnp.where(entered, at(heads, target), head), target)

    heads = loops.count(0, forest.cycles.size, expand, zeros - 1)
    heads = jnp.where(heads < 0, forest.first_picks, heads)[1:]
    words = jnp.where(heads == 0, node[:-1], heads - 1)
    if single_root:
        return jnp.where(jnp.sum((heads == 0) & (node[:-1] < length)) > 1, -1, words)
    return words
