"""From a parser's scores to its loss, its best tree and its likely ones.

Scores are `[sentence, head, modifier]`. For labelled arcs they end with an axis of relations, and a
tree has each word's head and relation.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax.solvers import ActiveSet, sparsemap, sparsemap_loss
from cvljax.solvers._sparsemap import sparse_marginals
from cvljax.structures import DependencyTree

Likely = tuple[Array, Array, Array]
"""Some trees' probabilities, their heads, and whether they are all there are."""

_TREES = DependencyTree(single_root=True)
_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class CRF:
    labelled: bool

    @property
    def trees(self) -> DependencyTree:
        return dataclasses.replace(_TREES, labelled=self.labelled)

    def loss(self, scores: Array, gold: Array, lengths: Array, training: bool) -> tuple[Array, Any]:
        return -self.trees.log_prob(scores, gold, lengths), {}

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
        # With labels, solving to the end would take most of a run's time even in evaluation.
        capped = ActiveSet(max_steps=self.steps, capacity=self.steps + 1)
        solver = capped if training or self.labelled else ActiveSet()
        loss, trees = sparsemap_loss(
            scores, gold, self.trees, lengths=lengths, solver=solver, has_aux=True
        )
        return loss, {
            "decoder_calls": trees.support_size,
            "stopped_early": 100.0 * ~trees.exact,
            # The loss's gradient is the marginals themselves.
            "inexact_gradient": 100.0 * ~jnp.asarray(trees.exact_marginals),
        }

    def likely(self, scores: Array, lengths: Array) -> Likely:
        exact = jnp.ones_like(lengths, bool)
        if self.labelled:
            # A mean of trees is its own projection, so SparseMAP finds trees with that mean.
            marginals, exact = sparse_marginals(scores, self.trees, lengths, ActiveSet())
            scores = marginals.sum(-1)
        trees = sparsemap(scores, _TREES, lengths=lengths)
        return trees.probs, trees.outcomes, exact & trees.exact
