"""Blocks of factors that are structures. Their own problem is SparseMAP."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.batches import each_example
from cvljax._core.loops import Loops
from cvljax._core.mixture import Mixture, Status
from cvljax.factors._blocks import Given, Kind
from cvljax.solvers import ActiveSet, _dual, _face, sparsemap
from cvljax.solvers._derivative import differentiable, through_face
from cvljax.solvers._solve import solve
from cvljax.structures._polytopes.indicators import describe
from cvljax.structures._polytopes.polytope import Polytope, Problem, flatten


def _examples_first(x: Array) -> Array:
    return jnp.moveaxis(x, (-2, -1), (0, 1))


@dataclasses.dataclass(frozen=True)
class ByOracle(Kind):
    """The memory is the last mixture. A block's settings are the structure's lengths."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    """Those of the variables and, if it has any, of the structure's further scores."""
    solver: ActiveSet

    def _scores(self, given: Given, x: Array) -> Any:
        pairs = zip((x, given.scores), self.shapes, strict=False)
        leaves = tuple(_examples_first(y).reshape(*x.shape[1:], *shape) for y, shape in pairs)
        return leaves if len(leaves) > 1 else leaves[0]

    def _parts(self, parts: Any, batch: tuple[int, ...]) -> tuple[Array, Array]:
        flat, width = jnp.moveaxis(flatten(parts, batch), -1, 0), math.prod(self.shapes[0])
        return flat[:width], flat[width:]

    def _problem(self, given: Given, x: Array) -> tuple[Polytope, Problem]:
        lengths = jax.tree.map(_examples_first, given.settings)
        polytope, scores, lengths = describe(self.structure, self._scores(given, x), lengths)
        if polytope.batch(scores) != x.shape[1:]:
            raise ValueError(
                f"{self.structure!r} does not take variables of shape {self.shapes[0]}."
            )
        return polytope, polytope.problem(scores, lengths)

    def _mixture(self, given: Given, x: Array, start: Any, wanted: Array) -> Mixture:
        polytope, problem = self._problem(given, x)
        # A bad example costs nothing.
        skipped = problem._replace(bad=problem.bad | ~wanted[None])
        mixture = solve(polytope, self.solver, skipped, start)[0]
        return dataclasses.replace(
            mixture, marginals=polytope.marginals(mixture.marginals, problem)
        )

    def start(self, given: Given, x: Array) -> tuple[Any, Array, Array]:
        lengths = jax.tree.map(_examples_first, given.settings)
        first = sparsemap(
            self._scores(given, x), self.structure, lengths=lengths, solver=self.solver
        )
        failures = (first.status == code.value for code in (Status.INFEASIBLE, Status.BAD_SCORES))
        return (first.outcomes, first.probs), *failures  # type: ignore[return-value]

    def solve(self, given: Given, x: Array, memory: Any, wanted: Array) -> tuple[Array, Any, Array]:
        mixture = self._mixture(given, x, memory, wanted)

        def renewed(new: Array, old: Array) -> Array:
            return jnp.where(wanted.reshape(1, -1, *[1] * (new.ndim - 2)), new, old)

        memory = jax.tree.map(renewed, (mixture.outcomes, mixture.probs), memory)
        return self._parts(mixture.marginals, x.shape[1:])[0], memory, mixture.exact

    def near(self, given: Given, x: Array, memory: Any) -> tuple[Array, Array]:
        mixture = self._mixture(given, x, memory, jnp.ones_like(x[0, 0], bool))
        return self._parts(mixture.marginals, x.shape[1:])

    def implied(self, given: Given, z: Array) -> Array:
        if len(self.shapes) == 1:
            return given.scores
        scores = self._scores(given, z)
        parts = self.structure.to_indicators(self.structure.to_outcome(scores), scores)
        return self._parts(parts, z.shape[1:])[1]


@dataclasses.dataclass(frozen=True)
class ByConstraints(ByOracle):
    """Where the constraints are known, their multipliers are a cheaper memory than a mixture."""

    def start(self, given: Given, x: Array) -> tuple[Any, Array, Array]:
        polytope, problem = self._problem(given, x)

        def first(loops: Loops, example: Problem) -> Any:
            best = polytope.best(loops, example.scores, example.lengths)
            blocked = jnp.sum(polytope.encoding.pick(example.scores, best.vertex)) == -jnp.inf
            duals = _dual.first_multipliers(polytope, best.duals, example.lengths)
            return (jnp.exp(example.scores), duals), blocked | (best.status != Status.EXACT.value)

        memory, infeasible = each_example(first, problem, x.shape[1:], longest=polytope.longest)
        return memory, infeasible, problem.bad

    def solve(self, given: Given, x: Array, memory: Any, wanted: Array) -> tuple[Array, Any, Array]:
        polytope, problem = self._problem(given, x)
        wanted = jnp.broadcast_to(wanted, x.shape[1:])
        point, duals, converged = each_example(
            functools.partial(_dual.improve, polytope),
            _dual.Start(
                problem.scores,
                problem.lengths,
                memory[0],
                memory[1],
                wanted,
                jnp.zeros_like(wanted),
            ),
            x.shape[1:],
            longest=_face.longest(polytope),
        )
        duals = duals._replace(prices=jnp.where(wanted[..., None], duals.prices, memory[1].prices))
        z = self._parts(polytope.marginals(point, problem), x.shape[1:])[0]
        return z, (point, duals), converged

    def near(self, given: Given, x: Array, memory: Any) -> tuple[Array, Array]:
        (polytope, problem), (point, duals) = self._problem(given, x), lax.stop_gradient(memory)
        face = _face.Face(point, duals.codes, duals.present, problem.lengths)
        (point,) = differentiable(through_face, polytope, problem.scores, face, (point,))
        return self._parts(polytope.marginals(point, problem), x.shape[1:])
