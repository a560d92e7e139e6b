"""Draws of non-projective trees.

Every word draws a head, and the words of each cycle draw again (Propp and Wilson, 1998). The tree
is independent of the time that this takes. So an example that runs out of rounds can start afresh
with a slower method of bounded cost, and the draw stays exact.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.batches import each_example
from cvljax._core.loops import Loops, at, first_maxima, flat_batch, gather, indices, put
from cvljax._core.tracing import varying_axes
from cvljax.structures._log_space import finite_or_zero
from cvljax.structures._trees import matrix_tree

_ROUNDS_PER_WORD = 32


def _draw(key: Array, probs: Array) -> Array:
    return jnp.asarray(jax.random.categorical(key, jnp.log(probs)), jnp.int32)


def _fixed(table: Array, word: Array, head: Array) -> Array:
    return put(table, jnp.where(indices(len(table)) == head, 0, -jnp.inf), word)


def _by_popping(loops: Loops, key: Array, table: Array, wanted: Array) -> tuple[Array, Array]:
    """Heads, with any number of roots, and whether they still have a cycle."""
    word = indices(len(table))
    weights = jnp.exp(table - finite_or_zero(table.max(axis=1, keepdims=True)))
    ends, likeliest = lax.associative_scan(jnp.add, weights, axis=1), first_maxima(weights, 1)[1]
    # Rounding must not give a forbidden head a share.
    ends = jnp.where(weights > 0, ends, 0)

    def pop(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, heads, cyclic = carry
        uniform = jax.random.uniform(jax.random.fold_in(key, turn), word.shape, table.dtype)
        reached = ends > (uniform * ends.max(axis=1))[:, None]
        drawn = jnp.min(jnp.where(reached, word[None], len(word)), axis=1)
        heads = end = jnp.where(cyclic, jnp.where(drawn < len(word), drawn, likeliest), heads)
        for _ in range((len(word) - 1).bit_length()):
            end = gather(end, end)
        return turn + 1, heads, jnp.any(end[:, None] == word[None], axis=0) & (heads != word)

    _, heads, cyclic = loops.repeat(
        lambda carry: carry[2].any() & (carry[0] < _ROUNDS_PER_WORD * len(word)),
        pop,
        (jnp.int32(0), word, jnp.broadcast_to(wanted, word.shape)),
    )
    return heads, cyclic.any()


def _by_conditioning(loops: Loops, example: Any) -> Array:
    """Each word's head from its marginals, given the heads before it. It takes O(n^4)."""
    key, table, heads, wanted = example

    def fix(word: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        probs = at(matrix_tree.marginals(carry[0], False)[1], word)
        head = _draw(jax.random.fold_in(key, word), probs)
        return _fixed(carry[0], word, head), put(carry[1], head, word)

    return jnp.asarray(loops.count(0, jnp.where(wanted, len(table), 0), fix, (table, heads))[1])


def draw_heads(keys: Array, tables: Array, single_root: bool) -> Array:
    """For tables `[*batch, modifier, head]`. An example with no tree gets -1."""
    loops = Loops(None, varying_axes((keys, tables)))

    def start(key: Array, table: Array) -> Any:
        first, second, third = jax.random.split(key, 3)
        total, marginals = matrix_tree.marginals(table, single_root)
        if single_root:
            root, own = _draw(first, jnp.diagonal(marginals)), jnp.eye(len(table), dtype=bool)
            table = _fixed(jnp.where(own, -jnp.inf, table), root, root)
        heads, failed = _by_popping(loops, second, table, total > -jnp.inf)
        return third, table, jnp.where(total > -jnp.inf, heads, -1), failed

    begun = flat_batch(lambda args: jax.vmap(start)(*args), (keys, tables), keys.shape)
    heads: Array = each_example(_by_conditioning, begun, keys.shape, longest=None)
    return heads
