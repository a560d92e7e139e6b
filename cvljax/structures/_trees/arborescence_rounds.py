"""The best non-projective tree in few, wide steps: Chu-Liu/Edmonds on all cycles at once.

In each round every group of words picks its best way in, and each cycle of picks becomes one
group, named after its first word. A word remembers the heads that its group would take if it were
entered at that word, so no group has to be opened again at the end.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cvljax._core.loops import Loops, first_maxima, gather, indices
from cvljax.structures._log_space import finite_or_zero
from cvljax.structures._pointers import follow
from cvljax.structures._trees.arborescence import Cycles


class _Round(NamedTuple):
    table: Array
    """The scores, less those of the picks of all groups that have held the modifier."""
    group: Array
    inside: Array
    """Row w holds the heads of the other words of w's group, if the arc into it lands on w."""
    heads: Array
    """The heads under the last round's picks."""
    fresh: Array
    """One word for each new group. It names no group again, so its row of the duals is free."""
    members: Array
    prices: Array


def best_heads(loops: Loops, table: Array, single_root: bool) -> tuple[Array, Cycles]:
    """Each word's head, from `table[modifier, head]`, and the cycles that it took."""
    word = indices(len(table))
    own = word[:, None] == word[None]

    def pick(old: _Round, same: Array) -> tuple[Array, Array, Array]:
        """For each word, the score, modifier and head of the best arc into its group."""
        closed = same if single_root else same & ~own
        scores, heads = first_maxima(jnp.where(closed, -jnp.inf, old.table), 1)
        best, target = first_maxima(jnp.where(same, scores[None], -jnp.inf), 1)
        head, found = gather(heads, target), best > -jnp.inf
        if single_root:
            # Taking the root only as a last resort gives the best tree with the fewest root arcs.
            root, under = first_maxima(jnp.where(same, jnp.diagonal(old.table)[None], -jnp.inf), 1)
            best, target = jnp.where(found, best, root), jnp.where(found, target, under)
        target = jnp.where(best > -jnp.inf, target, old.group)
        return finite_or_zero(best), target, jnp.where(found, head, target)

    def contract(old: _Round) -> tuple[_Round, Array]:
        same = old.group[:, None] == old.group[None]
        best, target, head = pick(old, same)
        heads = jnp.where(
            target == word, head, gather(old.inside.ravel(), target * len(word) + word)
        )
        above = gather(old.group, head)
        passes = follow(above)[1]
        in_cycle = (above != old.group) & jnp.any(passes & same, axis=1)
        group = jnp.where(in_cycle, jnp.argmax(passes, axis=1).astype(jnp.int32), old.group)
        new = _Round(
            table=old.table - best[:, None],
            group=group,
            inside=jnp.where(same, old.inside, heads[None]),
            heads=heads,
            fresh=in_cycle & (gather(above, group) == word),
            members=jnp.where(old.fresh[:, None], same, old.members),
            prices=jnp.where(old.fresh, -best, old.prices),
        )
        return new, in_cycle.any()

    blank = jnp.zeros_like(own)
    start = _Round(
        table, word, blank.astype(jnp.int32), word, blank[0], blank, jnp.zeros_like(table[0])
    )
    end = loops.settle(contract, start, unroll=2)
    return end.heads, Cycles.of(end.members, end.prices)
