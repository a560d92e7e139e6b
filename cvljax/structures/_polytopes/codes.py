"""The polytope of a tabular structure. A vertex lists one part per position in each table."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.arrays import below
from cvljax._core.loops import Loops
from cvljax.structures._polytopes.polytope import (
    Best,
    Constraints,
    Polytope,
    Problem,
    Target,
    check_integers,
    flatten,
    found_if,
)
from cvljax.structures._polytopes.vertices import Listed

if TYPE_CHECKING:
    from cvljax.structures._tabular import Tabular


@dataclasses.dataclass(frozen=True)
class Codes(Polytope):
    structure: "Tabular"

    @property
    def _positions(self) -> int:
        return self.shapes[0][0]

    @property
    def _row_starts(self) -> np.ndarray[Any, Any]:
        """The index of each position's first option, table after table."""
        ends = itertools.accumulate(map(math.prod, self.shapes))
        pairs = zip(ends, self.shapes, strict=True)
        return np.concatenate([np.arange(end - n * m, end, m) for end, (n, m) in pairs], dtype="i4")

    @property
    def encoding(self) -> Listed:
        return Listed(len(self.shapes) * self._positions, self.shapes)

    @property
    def penalised(self) -> tuple[int, Listed]:
        return math.prod(self.shapes[0]), Listed(self._positions, self.shapes[:1])

    @property
    def dimension(self) -> int:
        return math.prod(self.shapes[0]) - self._positions

    @property
    def longest(self) -> int:
        return max(self.encoding.width, *self.shapes[0]) + 1

    @property
    def constraints(self) -> Constraints | None:
        return self.structure._constraints(*self.shapes[0])

    def weights(self, dtype: Any, parts: int | None = None) -> Array:
        if not (free := self.structure._unpenalised_options):
            return super().weights(dtype, parts)
        return jnp.asarray((np.arange(self.size) % self.shapes[0][1] >= free)[:parts], dtype)

    def _real(self, problem: Problem) -> Array:
        return below(problem.lengths, self._positions)

    def _vertex(self, outcome: Array) -> Array:
        options = jnp.concatenate(self.structure._options(outcome, self.shapes[0][1]), axis=-1)
        return (options + lax.broadcast(self._row_starts, options.shape[:-1])).astype(jnp.uint32)

    def _padded(self, outcome: Array, real: Array) -> tuple[Array, Array]:
        """The vertex, and which entries of the outcome are options."""
        known = (outcome >= 0) & (outcome < self.shapes[0][1])
        return self._vertex(jnp.where(real & known, outcome, 0).astype(jnp.int32)), known

    def problem(self, scores: Any, lengths: Any) -> Problem:
        prepared = self.structure._clean(scores, *lengths)
        return Problem(flatten(prepared.tables, prepared.batch), prepared.length, prepared.bad)

    def best(self, loops: Loops, scores: Array, lengths: Any) -> Best:
        outcome, duals = self.structure._padded_best(loops, self.unflatten(scores), lengths)
        return Best(self._vertex(jnp.maximum(outcome, 0)), found_if(jnp.all(outcome >= 0)), duals)

    def blank_duals(self, dtype: Any) -> Any:
        return self.constraints and self.constraints.blank_duals(dtype)

    def marginals(self, flat: Array, problem: Problem) -> Any:
        real = self._real(problem)[..., None]
        return self.structure._restore(tuple(jnp.where(real, t, 0) for t in self.unflatten(flat)))

    def outcomes(self, vertices: Array, problem: Problem) -> Array:
        parts = vertices[..., : self._positions].astype(jnp.int32)
        options = parts - lax.broadcast(self._row_starts[: self._positions], parts.shape[:-1])
        options = jnp.where(self._real(problem)[..., None, :], options, -1)
        return self.structure._shown(options, self.shapes[0])

    def vertices(self, outcomes: Array, problem: Problem) -> tuple[Array, Array]:
        real = self._real(problem)[..., None, :]
        vertices, known = self._padded(self.structure._taken(outcomes, self.shapes[0]), real)
        return vertices, jnp.all(known == real, axis=-1)

    def target(self, outcome: Array, problem: Problem) -> Target:
        check_integers(outcome)
        real, options = self._real(problem), self.structure._taken(outcome, self.shapes[0])
        vertex, known = self._padded(options, real)
        labelled, agrees = self.structure._agreeing(outcome, self.shapes[0])
        labelled &= real
        first, *others = self.unflatten(problem.scores)
        first = jnp.where(labelled[..., None] & ~agrees, -jnp.inf, first)
        return Target(
            indicators=self.encoding.indicators(vertex, problem.scores),
            ignored=~labelled.any(-1),
            invalid=jnp.any(real & (options >= 0) & ~known, axis=-1),
            partial=jnp.any(real & (options < 0), axis=-1),
            scores=flatten((first, *others), problem.bad.shape),
        )
