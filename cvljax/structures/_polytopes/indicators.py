"""The polytope of any structure, from its public methods. A vertex is its indicators."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import as_float_tree, expand_like, widen
from cvljax._core.loops import Loops, flat_batch
from cvljax._core.mixture import Status
from cvljax.structures._examples import batch_shape, has_bad_score, layout, penalties, per_example
from cvljax.structures._polytopes.polytope import (
    Best,
    Described,
    Polytope,
    Problem,
    Target,
    flatten,
)
from cvljax.structures._polytopes.vertices import Dense, Encoding
from cvljax.structures._structure import available, require


@dataclasses.dataclass(frozen=True)
class Indicators(Polytope):
    structure: Any

    @property
    def encoding(self) -> Encoding:
        return Dense(self.size)

    def problem(self, scores: Any, lengths: Any) -> Problem:
        batch = self.batch(scores)
        return Problem(
            widen(flatten(scores, batch)), lengths, has_bad_score(scores, lengths, batch)
        )

    def best(self, loops: Loops, scores: Array, lengths: Any) -> Best:
        flat = flatten(self.structure.argmax(self.unflatten(scores), lengths), ())
        status = jnp.where(jnp.any(jnp.isnan(flat)), Status.BAD_SCORES.value, Status.EXACT.value)
        return Best(lax.stop_gradient(flat > 0.5).astype(jnp.int8), status.astype(jnp.int32))

    def _is_empty(self, vertex: Array) -> Array:
        return ~jnp.any(vertex > 0)

    def verdict(self, loops: Loops, vertex: Array, lengths: Any) -> Array | bool:
        """No parts at all may be an outcome, or an oracle's way of saying that there is none."""

        def best_when_all_parts_cost() -> Array:
            return self._is_empty(self.best(loops, jnp.full(self.size, -1.0), lengths).vertex)

        return loops.only_if(self._is_empty(vertex), best_when_all_parts_cost, jnp.array(True))

    def marginals(self, flat: Array, problem: Problem) -> Any:
        return self.unflatten(flat)

    def outcomes(self, vertices: Array, problem: Problem) -> Array:
        indicators = self.unflatten(vertices.astype(problem.scores.dtype))
        if "to_outcome" not in available(self.structure):
            return (indicators if isinstance(indicators, Array) else vertices).astype(jnp.int32)
        outcomes, leading = jnp.asarray(self.structure.to_outcome(indicators)), vertices.shape[:-1]
        if outcomes.shape[: len(leading)] != leading:
            raise ValueError(
                f"to_outcome must keep the leading axes {leading}, but gave shape {outcomes.shape}."
            )
        return outcomes

    def _indicators(self, outcomes: Array, problem: Problem) -> tuple[Array, Array]:
        """Flat, for outcomes `(*batch, slots, ...)`; and which of the outcomes' entries fit."""
        leading = outcomes.shape[: problem.bad.ndim + 1]
        if not {"to_outcome", "to_indicators"} & set(available(self.structure)):
            return flatten(outcomes > 0, leading), (outcomes == 0) | (outcomes == 1)
        require(self.structure, "to_indicators")
        like = jnp.broadcast_to(problem.scores[..., None, :], (*leading, self.size))
        indicators = self.structure.to_indicators(outcomes, self.unflatten(like))
        return flatten(indicators, leading) > 0, jnp.ones_like(outcomes, bool)

    def vertices(self, outcomes: Array, problem: Problem) -> tuple[Array, Array]:
        vertices = self._indicators(outcomes, problem)[0].astype(jnp.int8)
        return vertices, self._fit(vertices, problem)

    def _fit(self, vertices: Array, problem: Problem) -> Array:
        """Under scores that favour just its own parts, an outcome is the best one."""
        if problem.lengths is None:
            return jnp.ones(vertices.shape[:-1], bool)

        def fits(vertex: Array, scores: Array, lengths: Any) -> Array:
            wanted = self.encoding.indicators(vertex, scores)
            found = self.best(Loops(None, frozenset()), 2 * wanted - 1, lengths).vertex
            return jnp.all(self.encoding.indicators(found, scores) == wanted)

        def example(args: Any) -> Any:
            return lax.map(lambda vertex: fits(vertex, *args[1:]), args[0])

        args = vertices, problem.scores, problem.lengths
        result: Array = flat_batch(lambda flat: lax.map(example, flat), args, problem.bad.shape)
        return result

    def target(self, outcome: Array, problem: Problem) -> Target:
        batch = problem.bad.shape
        indicators, known = self._indicators(jnp.expand_dims(outcome, len(batch)), problem)
        return Target(
            indicators=indicators[..., 0, :].astype(problem.scores.dtype),
            ignored=flatten(outcome < 0, batch).all(-1),
            invalid=~flatten(known, batch).all(-1),
        )


@dataclasses.dataclass(frozen=True)
class Padded(Indicators):
    """For a structure whose `_real_parts` says where the padding is."""

    def real(self, problem: Problem) -> Any:
        return self.structure._real_parts(self.unflatten(problem.scores), problem.lengths)

    def problem(self, scores: Any, lengths: Any) -> Problem:
        problem = super().problem(scores, lengths)
        flat = jnp.where(flatten(self.real(problem), problem.bad.shape), problem.scores, -jnp.inf)
        bad = ~jnp.all(flat < jnp.inf, axis=-1)
        return Problem(jnp.where(bad[..., None], 0, flat), lengths, bad)

    def _real_entries(self, problem: Problem) -> Array:
        """Which entries of an outcome are not padding."""
        return jnp.asarray(self.structure._real_entries(self.real(problem)))

    def outcomes(self, vertices: Array, problem: Problem) -> Array:
        outcomes = super().outcomes(vertices, problem)
        real = jnp.expand_dims(self._real_entries(problem), problem.bad.ndim)
        return jnp.where(expand_like(real, outcomes), outcomes, -1)

    def target(self, outcome: Array, problem: Problem) -> Target:
        real = expand_like(self._real_entries(problem), outcome)
        return super().target(jnp.where(real, outcome, -1), problem)


def describe(structure: Any, scores: Any, lengths: Any) -> Described:
    """What a solver needs. A structure that does not supply it has it made from `argmax`."""
    require(structure, "argmax")
    try:
        hash(structure)
    except TypeError:
        raise ValueError("structure must be hashable; make it a frozen dataclass.") from None
    if hasattr(structure, "_describe"):
        described: Described = structure._describe(scores, lengths)
        return described
    scores = as_float_tree(scores)
    batch = batch_shape(structure.argmax, scores, lengths, getattr(structure, "ndim", None))
    weights = penalties(scores, getattr(structure, "unpenalised", ()))
    polytope = Indicators(*layout(scores, batch), weights, structure)
    return Described(polytope, scores, per_example(lengths, batch))
