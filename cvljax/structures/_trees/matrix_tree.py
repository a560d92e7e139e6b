"""The sum over non-projective trees: the Matrix-Tree theorem, with no subtraction.

A determinant of exp(scores) underflows and cancels in float32. Gaussian elimination of the
Laplacian can instead be read as removing a word and linking its heads to its modifiers, which
only adds positive numbers, and so works in log space (Grassmann, Taksar and Heyman, 1985).
`linear_tree` needs no logs and is far faster, so it goes first.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.loops import Loops, at, first_true, indices
from cvljax._core.tracing import keep_rule, varying_axes
from cvljax.structures._log_space import finite_or_zero, log_add, log_sum, rescale
from cvljax.structures._trees import linear_tree


def _with_root(table: Array) -> tuple[Array, Array]:
    """`table[modifier, head]` with the root as one more head, and no word as its own.

    Every tree has a root arc, however low they all score, so those get a scale of their own.
    """
    own, (root, root_scale) = jnp.eye(len(table), dtype=bool), rescale(jnp.diagonal(table))
    return jnp.column_stack([jnp.where(own, -jnp.inf, table), root]), root_scale


def _remove(
    arcs: Array, root_scale: Array, left: Array, word: Array, single_root: bool
) -> tuple[Array, Array, Array]:
    """The pivot, its terms' shares, and the arcs that bypass `word` among the nodes `left`."""
    node = indices(len(left))
    heads = jnp.where(left, at(arcs, word), -jnp.inf)
    counted = heads + jnp.where(node == len(arcs), root_scale, 0)
    if single_root:
        # Trees with one root arc are the first-order term as the root's weights tend to zero.
        counted = jnp.where((node == len(arcs)) & jnp.any(left[:-1]), -jnp.inf, counted)
    pivot = log_sum(counted)
    scale = finite_or_zero(pivot)
    bypass = jnp.take(arcs, word, axis=1)[:, None] + (heads - scale)[None]
    possible = left[:-1, None] & (node[:-1, None] != node[None])
    return pivot, jnp.exp(counted - scale), jnp.where(possible, bypass, -jnp.inf)


def _eliminate(table: Array, single_root: bool) -> tuple[Array, Array, Array]:
    """The log-partition, each arc's weight when it was removed, and the order of removal."""

    def step(carry: tuple[Array, Array], _: Any) -> tuple[tuple[Array, Array], Any]:
        arcs, left = carry
        # A word that the others can hardly head would give a tiny pivot, so it waits.
        best = jnp.max(arcs[:, :-1], axis=1, where=left[None, :-1], initial=-jnp.inf)
        word = first_true(left[:-1] & (best >= jnp.max(best, where=left[:-1], initial=-jnp.inf)))
        left &= indices(len(left)) != word
        pivot, _, bypass = _remove(arcs, root_scale, left, word, single_root)
        return (log_add(arcs, bypass), left), (pivot, word)

    arcs, root_scale = _with_root(table)
    start = arcs, jnp.ones_like(table, bool, shape=len(table) + 1)
    (arcs, _), (pivots, order) = lax.scan(step, start, length=len(table))
    return jnp.sum(pivots), arcs, order


def _marginals(table: Array, single_root: bool) -> tuple[Array, Array]:
    """The log-partition and its gradient, by undoing the removals. It takes O(n^2) memory."""
    total, arcs, order = _eliminate(table, single_root)
    given, root_scale = _with_root(table)
    node, scale = indices(len(table) + 1), finite_or_zero(arcs)

    def step(carry: tuple[Array, Array], word: Array) -> tuple[tuple[Array, Array], None]:
        usage, left = carry
        _, shares, bypass = _remove(arcs, root_scale, left, word, single_root)
        through = usage * jnp.exp(bypass - scale)
        heads = through.sum(0) + (1 - through.sum()) * shares
        usage = jnp.where(node[None] == word, through.sum(1)[:, None], usage)
        usage = jnp.where((node[:-1, None] == word) & left[None], heads[None], usage)
        return (usage, left | (node == word)), None

    start = jnp.zeros_like(arcs), jnp.zeros_like(arcs[0], bool) | (node == len(table))
    (usage, _), _ = lax.scan(step, start, order, reverse=True)
    usage = jnp.maximum(usage, 0) * jnp.exp(given - scale)
    marginals = jnp.where(jnp.eye(len(table), dtype=bool), usage[:, -1:], usage[:, :-1])
    return total, jnp.where(total == -jnp.inf, 0, marginals)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _solved(table: Array, single_root: bool) -> tuple[Array, Array]:
    total, means, holds = linear_tree.solve(table, single_root)
    loops = Loops(None, varying_axes(table))
    return loops.only_if(~holds, lambda: _marginals(table, single_root), (total, means))


@_solved.defjvp
def _solved_jvp(single_root: bool, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    total, means = marginals(primals[0], single_root)
    moved = jax.jvp(lambda table: _marginals(table, single_root)[1], primals, tangents)[1]
    return (total, means), (jnp.sum(means * tangents[0]), moved)


def marginals(table: Array, single_root: bool) -> tuple[Array, Array]:
    """The log-partition of `table[modifier, head]` and its gradient, quickly where that is safe."""
    found: tuple[Array, Array] = keep_rule(_solved, (1,))(table, single_root)
    return found


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_partition(table: Array, single_root: bool) -> Array:
    """With a rule of its own, so that its gradient does not trace the marginals'."""
    return marginals(table, single_root)[0]


@log_partition.defjvp
def _log_partition_jvp(
    single_root: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    total, means = marginals(primals[0], single_root)
    return total, jnp.sum(means * tangents[0])
