"""Dependency trees."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import as_float
from cvljax._core.keys import noise
from cvljax._core.loops import Loops, first_maxima, indices
from cvljax.structures._gibbs import Gibbs
from cvljax.structures._log_space import finite_or_zero, log_sum
from cvljax.structures._polytopes.polytope import Constraints
from cvljax.structures._programs.recursion import Recursion
from cvljax.structures._tabular import Tables
from cvljax.structures._trees import (
    arborescence,
    arborescence_rounds,
    eisner,
    eisner_rounds,
    matrix_tree,
    wilson,
)
from cvljax.structures._trees.cuts import Cuts, LabelledCuts, by_label


@dataclasses.dataclass(frozen=True)
class DependencyTree(Gibbs):
    """A head for each of n words, with no cycle. An outcome is the heads, `(*batch, n)`.

    Scores are `(*batch, n, n)`, where `scores[..., h, m]` is for the arc from head h to modifier
    m. The diagonal holds the root's arcs, and a word whose head is itself hangs from the root.
    `lengths` gives the real number of words.

    Attributes:
        projective: No two arcs may cross. The root stands to the left of the first word.
        single_root: Exactly one word hangs from the root.
        labelled: Each arc takes a label. Scores are then `(*batch, n, n, labels)`, and an outcome
            is each word's head and label, `(*batch, n, 2)`.

    Examples:
        >>> scores = jnp.array([[1.0, 0.2], [0.0, 1.0]])
        >>> for tree in (DependencyTree(), DependencyTree(single_root=True)):
        ...     print(tree.to_outcome(tree.argmax(scores)))
        [0 1]
        [0 0]
    """

    projective: bool = False
    single_root: bool = False
    labelled: bool = False

    def _arrange(self, scores: Any) -> Tables:
        arcs, rank = as_float(scores, "scores"), 2 + self.labelled
        batch, shape = arcs.shape[:-rank], arcs.shape[-rank:]
        if arcs.ndim < rank or 0 in shape or shape[0] != shape[1]:
            wanted = "n, n, labels" if self.labelled else "n, n"
            raise ValueError(f"scores must have shape (*batch, {wanted}), not {arcs.shape}.")
        # A word's option is its head, times the number of labels, plus its label.
        table = jnp.swapaxes(arcs, -rank, 1 - rank)
        return (table.reshape(*batch, shape[0], math.prod(shape[1:])),)

    def _restore(self, tables: Tables) -> Array:
        return jnp.swapaxes(by_label(tables[0]), -3, -2) if self.labelled else tables[0].mT

    def _shown(self, options: Array, shape: tuple[int, ...]) -> Array:
        if not self.labelled:
            return options
        pairs = jnp.stack(jnp.divmod(options, shape[-1] // shape[-2]), axis=-1)
        return jnp.where(options[..., None] < 0, -1, pairs)

    def _taken(self, outcome: Array, shape: tuple[int, ...]) -> Array:
        if not self.labelled:
            return outcome
        (head, label), labels = jnp.unstack(outcome, axis=-1), shape[-1] // shape[-2]
        options = jnp.where((head < 0) | (label < 0), -1, head * labels + label)
        return jnp.where((label >= labels) | (head >= shape[-2]), shape[-1], options)

    def _agreeing(self, outcome: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        if not self.labelled:
            return super()._agreeing(outcome, shape)
        wanted = outcome[..., None, :]
        each = lax.broadcast(self._shown(indices(shape[-1]), shape), outcome.shape[:-1])
        return jnp.any(outcome >= 0, -1), jnp.all((wanted < 0) | (wanted == each), -1)

    def _sizes(self, lengths: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
        length, _ = super()._sizes(lengths, shape)
        return length, length * (shape[-1] // shape[-2])

    def _best(self, loops: Loops, tables: Tables, length: Array) -> tuple[Array, Any]:
        if not self.labelled:
            return self._best_heads(loops, tables[0], length)
        arcs = by_label(tables[0])
        heads, duals = self._best_heads(loops, first_maxima(arcs, 2)[0], length)
        return _with_labels(heads, first_maxima(_under(arcs, heads), 1)[1], arcs), duals

    def _best_heads(self, loops: Loops, table: Array, length: Array) -> tuple[Array, Any]:
        if self.projective:
            chart = eisner_rounds if loops.in_step else eisner
            return chart.best_heads(loops, table, length, self.single_root), None
        if loops.in_step:
            heads, cycles = arborescence_rounds.best_heads(loops, table, self.single_root)
        else:
            heads, cycles = arborescence.best_heads(loops, table, length, self.single_root)
        if self.single_root:
            word = indices(len(heads))
            heads = jnp.where(jnp.sum((heads == word) & (word < length)) > 1, -1, heads)
        return heads, cycles

    def _constraints(self, positions: int, options: int) -> Constraints | None:
        if self.projective:
            return None
        cuts = Cuts(positions, self.single_root)
        return LabelledCuts(cuts, options // positions) if self.labelled else cuts

    def _program(self, recursion: Recursion, tables: Tables, length: Array) -> Array:
        table = recursion.choose(by_label(tables[0]), 2) if self.labelled else tables[0]
        return eisner.inside(recursion, table, length, self.single_root)

    def _unlabelled(self, table: Array) -> Array:
        return log_sum(by_label(table), -1) if self.labelled else table

    def _log_partition(self, tables: Tables, length: Array) -> Array:
        if self.projective:
            return super()._log_partition(tables, length)
        return matrix_tree.log_partition(self._unlabelled(tables[0]), self.single_root)

    def _draw(self, keys: Array, tables: Tables, length: Array) -> Array:
        if self.projective:
            return super()._draw(keys, tables, length)
        heads = wilson.draw_heads(keys, self._unlabelled(tables[0]), self.single_root)
        if not self.labelled:
            return heads
        arcs = by_label(tables[0])
        scores = _under(arcs, heads)
        scores -= finite_or_zero(scores.max(-1, keepdims=True))
        # The heads were drawn with keys that were split from these.
        labels = jnp.argmax(scores + noise(_other_gumbel, keys, scores), -1)
        return _with_labels(heads, labels, arcs)


def _other_gumbel(key: Array, **options: Any) -> Array:
    return jax.random.gumbel(jax.random.split(key, 4)[3], **options)


def _under(arcs: Array, heads: Array) -> Array:
    """Each word's scores for the labels of the arc from its head."""
    chosen = jnp.maximum(heads, 0)[..., None, None].astype(jnp.uint32)
    return jnp.take_along_axis(arcs, chosen, axis=-2, mode="clip")[..., 0, :]


def _with_labels(heads: Array, labels: Array, arcs: Array) -> Array:
    return jnp.where(heads < 0, -1, heads * arcs.shape[-1] + labels).astype(jnp.int32)
