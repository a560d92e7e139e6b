"""The polytope of a structure whose outcomes have few of many parts. A vertex lists them."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from cvljax.structures._examples import layout
from cvljax.structures._polytopes.indicators import Indicators
from cvljax.structures._polytopes.polytope import Problem
from cvljax.structures._polytopes.vertices import Listed


def spread(parts: Array, scores: Any, batch_rank: int) -> Array:
    """The flat indicators of a list of parts, in which a negative entry is unused."""
    size = sum(math.prod(x.shape[batch_rank:]) for x in jax.tree.leaves(scores))
    vertex = jnp.where(parts < 0, size, parts)
    return Listed(parts.shape[-1]).indicators(vertex, jnp.zeros(size + 1))[..., :size]


@dataclasses.dataclass(frozen=True)
class Parts(Indicators):
    """Unused entries all name one more part, which scores nothing and costs nothing."""

    width: int

    @classmethod
    def of(
        cls,
        scores: Any,
        batch: tuple[int, ...],
        penalties: tuple[float, ...],
        structure: Any,
        width: int,
    ) -> Self:
        tree, shapes = layout((scores, jax.ShapeDtypeStruct((*batch, 1), float)), batch)
        return cls(tree, shapes, (*penalties, 0.0), structure, width)

    @property
    def encoding(self) -> Listed:
        return Listed(self.width)

    @property
    def real_size(self) -> int:
        return self.size - 1

    def _vertex(self, parts: Array) -> Array:
        return jnp.where(parts < 0, self.size - 1, parts).astype(jnp.uint32)

    def _is_empty(self, vertex: Array) -> Array:
        return jnp.all(vertex == self.size - 1)

    def _shaped(self, scores: Array) -> Any:
        return self.unflatten(jnp.pad(scores, (0, self.size - len(scores))))[0]

    def problem(self, scores: Any, lengths: Any) -> Problem:
        nothing = jnp.zeros((*self.batch(scores), 1), jax.tree.leaves(scores)[0].dtype)
        return super().problem((scores, nothing), lengths)

    def marginals(self, flat: Array, problem: Problem) -> Any:
        return self.unflatten(flat)[0]

    def outcomes(self, vertices: Array, problem: Problem) -> Array:
        return jnp.where(vertices == self.size - 1, -1, vertices.astype(jnp.int32))
