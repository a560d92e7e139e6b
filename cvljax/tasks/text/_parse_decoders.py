"""From a parser's scores to its loss, its best tree and its likely ones.

Scores are `[sentence, head, modifier]`. For labelled arcs they end with an axis of roles, and a
tree has each word's head and role.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.arrays import below
from cvljax._io.errors import InputError
from cvljax.factors import (
    Budget,
    FactorGraph,
    Structured,
    lp_sparsemap,
    variables,
)
from cvljax.solvers import ActiveSet, sparsemap, sparsemap_loss
from cvljax.solvers._loss import regularised_gain
from cvljax.solvers._sparsemap import sparse_marginals
from cvljax.structures import DependencyTree

Likely = tuple[Array, Array, Array]
"""Some trees' probabilities, their heads, and whether they are all there are."""

_TREES = DependencyTree(single_root=True)
_SHOWN = 5
# So large a factor leaves the penalty little say, and the solution is nearly always one tree.
_SHARPNESS = 30.0
_MOST_STEPS, _TOLERANCE = 100, 1e-3


@dataclasses.dataclass(frozen=True)
class CRF:
    labelled: bool

    @property
    def trees(self) -> DependencyTree:
        return dataclasses.replace(_TREES, labelled=self.labelled)

    def loss(self, scores: Array, gold: Array, lengths: Array, training: bool) -> tuple[Array, Any]:
        wanted = (scores * self.trees.to_indicators(gold, scores)).reshape(len(scores), -1)
        return self.trees.log_partition(scores, lengths) - wanted.sum(1), {}

    def best(self, scores: Array, lengths: Array) -> Array:
        return self.trees.to_outcome(self.trees.argmax(scores, lengths))

    def likely(self, scores: Array, lengths: Array) -> Likely:
        arcs = jax.nn.logsumexp(scores, -1) if self.labelled else scores
        heads, totals = _TREES.top_k(arcs, _SHOWN, lengths)
        probs = jnp.exp(totals - _TREES.log_partition(arcs, lengths)[:, None])
        return probs, heads, jnp.ones_like(lengths, bool)


@dataclasses.dataclass(frozen=True)
class SparseMAP(CRF):
    steps: int

    def loss(self, scores: Array, gold: Array, lengths: Array, training: bool) -> tuple[Array, Any]:
        # The flat scores of the first steps have a vast support, and need no exact gradient.
        capped = ActiveSet(max_steps=self.steps, capacity=self.steps + 1)
        solver = capped if training else ActiveSet()
        loss, trees = sparsemap_loss(
            scores, gold, self.trees, lengths=lengths, solver=solver, has_aux=True
        )
        return loss, {
            "decoder_calls": trees.support_size,
            "stopped_early": 100.0 * ~trees.exact,
            # The loss's gradient is the marginals themselves.
            "inexact_gradient": 100.0 * ~jnp.asarray(trees.exact_marginals),
        }

    def _marginals(self, scores: Array, lengths: Array) -> tuple[Array, Array]:
        return sparse_marginals(scores, self.trees, lengths, ActiveSet())

    def likely(self, scores: Array, lengths: Array) -> Likely:
        exact = jnp.ones_like(lengths, bool)
        if self.labelled:
            # A mean of trees is its own projection, so SparseMAP finds trees with that mean.
            marginals, exact = self._marginals(scores, lengths)
            scores = marginals.sum(-1)
        trees = sparsemap(scores, _TREES, lengths=lengths)
        return trees.probs, trees.outcomes, exact & trees.exact


@dataclasses.dataclass(frozen=True)
class Valency(SparseMAP):
    """A head has at most `most[i]` dependents of role i + 1, and any number of role 0."""

    most: tuple[int, ...]

    def _used(self, arcs: Array) -> Array:
        """Each head's dependents `[sentence, head, role]`, for the roles that have a budget."""
        inner = ~np.eye(arcs.shape[1], dtype=bool)[None, :, :, None]
        return jnp.sum(arcs[..., 1:], axis=2, where=inner)

    def _limited(
        self, scores: Array, lengths: Array, free: Array, most: Any, steps: int = _MOST_STEPS
    ) -> tuple[Array, Array]:
        """`free`, or LP-SparseMAP's marginals where it breaks a budget; and which are exact."""
        u, used = variables(*scores.shape[1:]), self._used(free)
        most, size = jnp.broadcast_to(most, used.shape), len(u)
        over = jnp.any(used > most + _TOLERANCE, axis=(1, 2))
        if size == 1:
            return free, ~over
        dependents = u[~np.eye(size, dtype=bool)].reshape(size, size - 1, -1).swapaxes(1, 2)

        def solve(scores: Array, length: Array, most: Array) -> tuple[Array, Array]:
            tree, words = Structured(u, self.trees, lengths=length), below(length, size)
            found = lp_sparsemap(
                scores,
                FactorGraph(u, [tree, Budget(dependents[:, 1:], most)]),
                where=jnp.outer(words, words)[..., None],
                max_steps=steps,
                tol=_TOLERANCE,
            )
            return found.marginals, found.converged

        def one(row: Any) -> Any:
            return lax.cond(row[0], solve, lambda *_: (row[1], ~row[0]), *row[2:])

        # Few sentences need the graph, so they take turns.
        return tuple(lax.map(one, lax.stop_gradient((over, free, scores, lengths, most))))

    def loss(self, scores: Array, gold: Array, lengths: Array, training: bool) -> tuple[Array, Any]:
        target = self.trees.to_indicators(gold, scores)
        # The loss has no lower bound for a tree that the graph rules out.
        most = jnp.maximum(self._used(target), np.array([[self.most]]))
        free, exact = super()._marginals(lax.stop_gradient(scores), lengths)
        steps = self.steps if training else _MOST_STEPS
        marginals, converged = self._limited(scores, lengths, free, most, steps)
        terms = scores, marginals - target, (marginals + target) / 2
        loss = regularised_gain(*(x.reshape(len(x), -1) for x in terms))
        return loss, {
            "stopped_early": 100.0 * ~(exact & converged),
            "budget_binds": 100.0 * jnp.any(marginals != free, axis=(1, 2, 3)),
        }

    def _marginals(self, scores: Array, lengths: Array) -> tuple[Array, Array]:
        free, exact = super()._marginals(scores, lengths)
        marginals, converged = self._limited(scores, lengths, free, np.array(self.most))
        return marginals, exact & converged

    def best(self, scores: Array, lengths: Array) -> Array:
        most, free = np.array(self.most), self.trees.argmax(scores, lengths)
        marginals, _ = self._limited(_SHARPNESS * scores, lengths, free, most)
        heads, roles = jnp.unstack(super().best(marginals, lengths), axis=-1)
        # Rounding a fractional solution may still break a budget. The later words then give way.
        inner = heads != jnp.arange(heads.shape[1])[None]
        rivals = (heads[:, :, None] == heads[:, None]) & (roles[:, :, None] == roles[:, None])
        place = jnp.tril(rivals & inner[:, None]).sum(-1) * inner
        kept = (roles <= 0) | (place <= jnp.asarray(most)[roles - 1])
        return jnp.stack([heads, jnp.where(kept, roles, 0)], axis=-1)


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
