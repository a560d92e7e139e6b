"""The best labelled tree in which no head has too many dependents of a relation.

A relation's role is the number of the budget that it counts against, from 1; or 0 if it has none.
"""

import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.arrays import below
from cvljax._io.errors import InputError
from cvljax.factors import Budget, FactorGraph, Structured, lp_sparsemap, variables
from cvljax.solvers import ActiveSet
from cvljax.structures import DependencyTree

_TREES = DependencyTree(single_root=True, labelled=True)
# So large a factor leaves the penalty little say, and the solution is nearly always one tree.
_SHARPNESS = 30.0


def read_valency(entries: Sequence[str]) -> dict[str, int]:
    """The most dependents for each relation, from entries such as `nsubj` and `obl=2`."""
    found = [re.fullmatch(r"([^=]+)(?:=([0-9]+))?", entry) for entry in entries]
    if None in found:
        wrong = entries[found.index(None)]
        raise InputError(f"valency takes RELATION or RELATION=COUNT, not {wrong!r}.")
    return {each[1].lower(): int(each[2] or 1) for each in found if each}


def valency_roles(entries: Sequence[str], labels: Sequence[str]) -> tuple[int, ...]:
    """Each relation's role. A subtype such as `nsubj:pass` counts as its type, unless named."""
    roles = {name: role for role, name in enumerate(read_valency(entries), 1)}
    found = tuple(roles.get(x, roles.get(x.split(":")[0], 0)) for x in map(str.lower, labels))
    if missing := [name for name, role in roles.items() if role not in found]:
        raise InputError(f"valency names {missing[0]}, but the relations are {', '.join(labels)}.")
    if 0 not in found:
        raise InputError("valency must leave at least one relation without a limit.")
    return found


def _excess(tree: Array, most: Sequence[int]) -> Array:
    """The words of one sentence that come after their head's budget is spent."""
    heads, roles = tree.T
    inner = heads != jnp.arange(len(heads))
    rivals = jnp.all(tree[:, None] == tree[None], -1) & jnp.outer(inner, inner)
    return jnp.logical_and(roles > 0, jnp.tril(rivals).sum(-1) > jnp.asarray(most)[roles - 1])


def _relaxed(scores: Array, length: Array, most: Sequence[int]) -> Array:
    u, size = variables(*scores.shape), len(scores)
    dependents = u[~np.eye(size, dtype=bool)].reshape(size, size - 1, -1).swapaxes(1, 2)
    factors = (
        Structured(u, _TREES, lengths=length, solver=ActiveSet()),
        Budget(dependents[:, 1:], np.array(most)),
    )
    real = jnp.outer(below(length, size), below(length, size))[..., None]
    found = lp_sparsemap(
        _SHARPNESS * scores, FactorGraph(u, factors), where=real, max_steps=100, tol=1e-2
    )
    tree = _TREES.to_outcome(_TREES.argmax(found.marginals, length))
    # Rounding a fractional solution may still break a budget. The later words then give way.
    return tree.at[:, 1].multiply(~_excess(tree, most))


def within_budgets(scores: Array, lengths: Array, most: Sequence[int]) -> Array:
    """Each word's head and role, from scores `[sentence, head, modifier, role]`."""
    best = _TREES.to_outcome(_TREES.argmax(scores, lengths))
    if scores.shape[1] == 1:
        return best

    def mend(row: tuple[Array, Array, Array]) -> Array:
        tree, scores, length = row
        over = _excess(tree, most).any()
        return jnp.asarray(lax.cond(over, lambda: _relaxed(scores, length, most), lambda: tree))

    # Few sentences need the graph, so they take turns.
    return jnp.asarray(lax.map(mend, (best, scores, lengths)))
