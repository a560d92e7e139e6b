"""Dependency trees."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import as_float
from cvljax._core.loops import Loops, indices
from cvljax.structures._tabular import Gibbs, Tables
from cvljax.structures._trees import (
    arborescence,
    arborescence_rounds,
    eisner,
    eisner_rounds,
    matrix_tree,
)
from cvljax.structures._trees.cuts import Cuts


@dataclasses.dataclass(frozen=True)
class DependencyTree(Gibbs):
    """A head for each of n words, with no cycle. An outcome is the heads, `(*batch, n)`.

    Scores are `(*batch, n, n)`, where `scores[..., h, m]` is for the arc from head h to modifier
    m. The diagonal holds the root's arcs, and a word whose head is itself hangs from the root.
    `lengths` gives the real number of words.

    Attributes:
        projective: No two arcs may cross. The root stands to the left of the first word.
        single_root: Exactly one word hangs from the root.

    Examples:
        >>> scores = jnp.array([[1.0, 0.2], [0.0, 1.0]])
        >>> for tree in (DependencyTree(), DependencyTree(single_root=True)):
        ...     print(tree.to_outcome(tree.argmax(scores)))
        [0 1]
        [0 0]
    """

    projective: bool = False
    single_root: bool = False

    def _arrange(self, scores: Any) -> Tables:
        arcs = as_float(scores, "scores")
        if arcs.ndim < 2 or not 0 < arcs.shape[-2] == arcs.shape[-1]:
            raise ValueError(f"scores must have shape (*batch, n, n), not {arcs.shape}.")
        return (jnp.swapaxes(arcs, -1, -2),)

    def _restore(self, tables: Tables) -> Array:
        return jnp.swapaxes(tables[0], -1, -2)

    def _sizes(self, lengths: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
        length, _ = super()._sizes(lengths, shape)
        return length, length

    def _best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Any]:
        if self.projective:
            chart = eisner_rounds if loops.in_step else eisner
            return chart.best_heads(loops, tables[0], length, self.single_root), None
        if loops.in_step:
            heads, cycles = arborescence_rounds.best_heads(loops, tables[0], self.single_root)
        else:
            heads, cycles = arborescence.best_heads(loops, tables[0], length, self.single_root)
        if self.single_root:
            word = indices(len(heads))
            heads = jnp.where(jnp.sum((heads == word) & (word < length)) > 1, -1, heads)
        return heads, cycles

    def _constraints(self, positions: int, options: int) -> Cuts | None:
        return None if self.projective else Cuts(positions, self.single_root)

    def _log_partition(self, tables: Tables, length: Array) -> Array:
        if self.projective:
            return eisner.log_partition(tables[0], length, self.single_root)
        return matrix_tree.log_partition(tables[0], self.single_root)
