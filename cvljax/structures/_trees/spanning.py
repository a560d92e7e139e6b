"""Undirected spanning trees, each of which is one dependency tree under its first node."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import as_float, as_lengths, below, widen
from cvljax._core.loops import Loops
from cvljax.structures._distribution import Batch
from cvljax.structures._listing import Listing
from cvljax.structures._trees.tree import DependencyTree

_DIRECTED = DependencyTree()


@dataclasses.dataclass(frozen=True)
class SpanningTree(Listing):
    """Undirected edges that connect n nodes, with no cycle.

    Scores are `(*batch, n, n)`, where `scores[..., i, j]` with i < j is for an edge. The other
    entries are ignored, and their indicators are zero. An outcome is the edges,
    `(*batch, n - 1, 2)`. `lengths` gives the real number of nodes.

    Examples:
        >>> scores = jnp.array([[0.0, -1.0, 2.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]])
        >>> SpanningTree().to_outcome(SpanningTree().argmax(scores)).tolist()
        [[0, 2], [1, 2]]
    """

    def _batched(self, scores: Any, lengths: Any) -> Batch:
        edges = as_float(scores, "scores")
        if edges.ndim < 2 or not 0 < edges.shape[-2] == edges.shape[-1]:
            raise ValueError(f"scores must have shape (*batch, n, n), not {edges.shape}.")
        batch = edges.shape[:-2]
        return Batch(edges, as_lengths(lengths, batch, edges.shape[-1]), batch)

    def _most_parts(self, shape: tuple[int, ...]) -> int:
        return shape[0] - 1

    def _real_parts(self, scores: Array, lengths: Array) -> Array:
        nodes = below(lengths, scores.shape[-1])
        return jnp.triu(nodes[..., :, None] & nodes[..., None, :], 1)

    def _fits(self, outcome: Array, lengths: Array) -> Array:
        return jnp.sum(outcome[..., 0] >= 0, -1) == jnp.maximum(lengths[..., None] - 1, 0)

    def _arcs(self, scores: Any) -> Array:
        edges = jnp.triu(self._batched(scores, None).scores, 1)
        node = jnp.arange(edges.shape[-1])
        head, modifier = (jnp.broadcast_to(x, edges.shape) for x in (node[:, None], node[None]))
        # Only the first node hangs from the root, and from nothing else.
        return jnp.where((head == modifier) != (modifier == 0), -jnp.inf, edges + edges.mT)

    def _edges(self, heads: Array, like: Array) -> Array:
        return self.to_outcome(_undirected(_DIRECTED.to_indicators(heads, like)))

    def _oracle(self, loops: Loops, scores: Any, lengths: Any) -> tuple[Array, Array]:
        arcs = _DIRECTED.argmax(self._arcs(scores), lengths)
        return _undirected(arcs), (arcs[0, 0] > 0) | (lengths == 0)

    def _sample(self, keys: Array, scores: Any, lengths: Any) -> Array:
        return self._edges(_DIRECTED.sample(keys, self._arcs(scores), lengths), scores)

    def argmax(self, scores: Any, lengths: Any = None) -> Array:
        """The best tree as 0/1 indicators; all zero if the allowed edges leave a node out."""
        return _undirected(_DIRECTED.argmax(self._arcs(scores), lengths))

    def marginals(self, scores: Any, lengths: Any = None) -> Array:
        """Each edge's probability under p(z) ~ exp(score(z)); zero if no tree is allowed."""
        arcs = self._arcs(scores)
        return _undirected(_DIRECTED.marginals(widen(arcs), lengths)).astype(arcs.dtype)

    def log_partition(self, scores: Any, lengths: Any = None) -> Array:
        """The log of the sum of exp(score); -inf, with zero gradient, if no tree is allowed."""
        return _DIRECTED.log_partition(self._arcs(scores), lengths)

    def top_k(self, scores: Any, k: int, lengths: Any = None) -> tuple[Array, Array]:
        """The k best trees `(*batch, k, n - 1, 2)` and their scores, best first."""
        arcs = self._arcs(scores)
        heads, best = _DIRECTED.top_k(arcs, k, lengths)
        return self._edges(heads, arcs), best


def _undirected(arcs: Array) -> Array:
    return jnp.triu(arcs + arcs.mT, 1)
