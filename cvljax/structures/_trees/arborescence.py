"""The best non-projective tree: Chu-Liu/Edmonds in Tarjan's O(n^2) form, with no recursion.

Words pick their best head in turn. When a pick closes a cycle, the cycle becomes one group, named
after the word whose turn it is, and picks again. A group's row of the table then holds its best
way in from each word, and from the root on the diagonal, just as a word's row does.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.loops import Loops, at, indices, put
from cvljax.structures._log_space import finite_or_zero


class Cycles(NamedTuple):
    """The groups that were contracted, one per row. The other rows are blank."""

    members: Array
    """One bit per word, in chunks of 32."""
    prices: Array
    """What the group's best way in costs: the multiplier of "one arc enters it"."""

    @classmethod
    def none(cls, words: int, dtype: Any) -> "Cycles":
        return cls(jnp.zeros((words, -(-words // 32)), jnp.uint32), jnp.zeros(words, dtype))

    @classmethod
    def of(cls, masks: Array, prices: Array) -> "Cycles":
        bits = _own_bits(len(masks))[None]
        return cls(jnp.sum(jnp.where(masks[:, :, None], bits, 0), 1, dtype=jnp.uint32), prices)

    def masks(self) -> Array:
        """Shape `(cycles, words)`."""
        return jax.vmap(lambda members: _unpack(members, len(self.members)))(self.members)


class _Groups(NamedTuple):
    """One row per group. Rows that no cycle has written are the words' own."""

    scores: Array
    targets: Array
    """The member that each arc lands on, less the group's name."""
    members: Array
    picks: Array
    best: Array
    """The score of the pick."""
    of_word: Array


class _Picks(NamedTuple):
    """The arcs that the cycles picked; a head of -1 is the root."""

    cycles: Cycles
    heads: Array
    targets: Array
    size: Array


def _bit(word: Array, chunks: int) -> Array:
    word = word.astype(jnp.uint32)
    return jnp.where(lax.iota(jnp.uint32, chunks) == word >> 5, jnp.uint32(1) << (word & 31), 0)


def _own_bits(words: int) -> Array:
    return jax.vmap(lambda word: _bit(word, -(-words // 32)))(indices(words))


def _unpack(members: Array, words: int) -> Array:
    word = lax.iota(jnp.uint32, words)
    chunk = lax.select_n((word >> 5).astype(jnp.int32), *(jnp.full(words, x) for x in members))
    return (chunk >> (word & 31)) & 1 > 0


def best_heads(
    loops: Loops, table: Array, length: Array, single_root: bool
) -> tuple[Array, Cycles]:
    """Each word's head, from `table[modifier, head]`, and the cycles that it took."""
    size = len(table)
    word, blank = indices(size), Cycles.none(size, table.dtype)
    chunks = blank.members.shape[1]

    def pick(scores: Array, root: Array) -> tuple[Array, Array]:
        """From `scores` with -inf for the group's own words."""
        best, head = loops.first_max(scores)
        # Taking the root only as a last resort gives the best tree with the fewest root arcs.
        to_root = best == -jnp.inf if single_root else root >= best
        return jnp.where(to_root, -1, head), finite_or_zero(jnp.where(to_root, root, best))

    def contract(
        turn: Array, closes_cycle: Callable[[Array], Array], carry: tuple[Array, _Groups, _Picks]
    ) -> tuple[Array, _Groups, _Picks]:
        head, groups, picks = carry

        def absorb(cycle: tuple[Array, ...]) -> tuple[Array, ...]:
            other, scores, targets, root, under_root, members = cycle
            theirs, aims = at(groups.scores, other), at(groups.targets, other)
            less = at(groups.best, other)
            their_root = at(groups.scores, other, other) - less
            better = theirs - less > scores
            after = at(groups.of_word, at(groups.picks, other))
            return (
                # Should rounding or NaN break the chain, the root ends it.
                jnp.where((other == turn) | (at(groups.picks, other) < 0), -1, after),
                jnp.where(better, theirs - less, scores),
                jnp.where(better, aims + (other - turn), targets),
                jnp.where(their_root > root, their_root, root),
                jnp.where(their_root > root, at(groups.targets, other, other) + other, under_root),
                members | at(groups.members, other),
            )

        none = jnp.full_like(table[0], -jnp.inf)
        # An example that runs in step comes here without a cycle, too.
        first = jnp.where(closes_cycle(head), at(groups.of_word, head), -1)
        start: tuple[Array, ...] = first, none, 0 * word, none[0], turn, blank.members[0]
        _, scores, targets, root, under_root, members = loops.repeat(
            lambda cycle: cycle[0] >= 0, absorb, start
        )
        of_word = jnp.where(_unpack(members, size), turn, groups.of_word)
        head, best = pick(jnp.where(of_word == turn, -jnp.inf, scores), root)
        target = jnp.where(head < 0, under_root, at(targets, jnp.maximum(head, 0)) + turn)
        groups = _Groups(
            put(groups.scores, put(scores, root, turn), turn),
            put(groups.targets, put(targets, under_root - turn, turn), turn),
            put(groups.members, members, turn),
            put(groups.picks, head, turn),
            put(groups.best, best, turn),
            of_word,
        )
        new = Cycles(members, -best), head, target
        cycles, heads, targets = _append(picks[:3], new, picks.size)
        return head, groups, _Picks(cycles, heads, targets, picks.size + 1)

    def take_turn(turn: Array, carry: tuple[_Groups, _Picks, Array, Array]) -> tuple[Any, ...]:
        groups, picks, top, firsts = carry
        arcs = at(table, turn)
        if single_root:
            head, best = pick(put(arcs, -jnp.inf, turn), at(table, turn, turn))
        else:
            # With ties in the table's own order, flat scores are a mixture of just n trees.
            best, head = loops.first_max(arcs)
            head, best = (
                jnp.where((head == turn) | (best == -jnp.inf), -1, head),
                finite_or_zero(best),
            )
        firsts = put(firsts, head, turn)
        groups = groups._replace(
            picks=put(groups.picks, head, turn), best=put(groups.best, best, turn)
        )

        def closes_cycle(head: Array) -> Array:
            return (head >= 0) & (at(top, head) == turn)

        head, groups, picks = loops.repeat(
            lambda carry: closes_cycle(carry[0]),
            functools.partial(contract, turn, closes_cycle),
            (head, groups, picks),
        )
        # `top` is the word that each word's chain of picks ends in, or -1 for the root.
        return (
            groups,
            picks,
            jnp.where(top == turn, jnp.where(head < 0, -1, at(top, head)), top),
            firsts,
        )

    zeros = jnp.zeros(size, jnp.int32)
    own = _own_bits(size)
    groups = _Groups(table, jnp.zeros((size, size), jnp.int32), own, zeros, blank.prices, word)
    start = groups, _Picks(blank, zeros, zeros, zeros[0]), word, zeros
    _, picks, _, firsts = loops.count(0, length, take_turn, start)

    def expand(back: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # A group keeps its pick unless a larger group's arc has entered it.
        heads, entered = carry
        index = picks.size - 1 - back
        target = at(picks.targets, index)
        keeps = jnp.all(at(picks.cycles.members, index) & entered == 0)
        head = jnp.where(keeps, at(picks.heads, index), at(heads, target))
        return put(heads, head, target), jnp.where(keeps, entered | _bit(target, chunks), entered)

    heads, _ = loops.count(0, picks.size, expand, (firsts, blank.members[0]))
    return jnp.where(heads < 0, word, heads), picks.cycles


def _append(lists: Any, items: Any, index: Array) -> Any:
    return jax.tree.map(lambda x, item: put(x, item, index), tuple(lists), items)
