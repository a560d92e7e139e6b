"""A structure from a user's dynamic program."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import expand_like, widen
from cvljax._core.loops import Loops
from cvljax.structures._distribution import Batch
from cvljax.structures._examples import layout, penalties
from cvljax.structures._from_map import FromMap, checked_names
from cvljax.structures._polytopes.indicators import Indicators
from cvljax.structures._polytopes.polytope import Best, Polytope, Problem, flatten, found_if
from cvljax.structures._programs import passes
from cvljax.structures._programs.programmed import Programmed
from cvljax.structures._programs.recursion import Program, Recursion, run
from cvljax.structures._structure import Structure


def from_program(
    fn: Callable[..., Array], *, ndim: int, unpenalised: Iterable[Hashable] = ()
) -> Structure:
    """Make a structure with every operation from one dynamic program.

    It has `argmax`, `top_k`, `marginals`, `sample` and the rest, and feeds `sparsemap`. Outcomes
    are as for `from_map`.

    Args:
        fn: Takes a `Recursion`, one example's scores and, if they are given, its lengths. It
            returns the total over all outcomes. It must build each outcome in exactly one way, and
            add each of its parts' scores once, unscaled. It may add no constant but 0 and `-inf`,
            or every result is NaN: put a fixed cost in the scores.
        ndim: The number of axes of one example's scores (of the first leaf, for a pytree).
        unpenalised: As in `from_map`.

    Examples:
        >>> def one_span(recursion, scores):
        ...     def step(ending, score):
        ...         return (recursion.either(ending, 0.0) + score,) * 2
        ...
        ...     return recursion.choose(recursion.scan(step, -jnp.inf, scores)[1])
        >>> spans, best = from_program(one_span, ndim=1).top_k(jnp.array([1.0, -3.0, 2.0]), 3)
        >>> spans.tolist(), best.tolist()
        ([[0, 0, 1], [1, 0, 0], [1, 1, 1]], [2.0, 1.0, 0.0])
    """
    return FromProgram(fn, ndim, checked_names(fn, ndim, unpenalised))


@dataclasses.dataclass(frozen=True)
class FromProgram(Programmed, FromMap):
    def _program(self, recursion: Recursion, scores: Any, lengths: Any) -> Array:
        given = (scores,) if lengths is None else (scores, lengths)
        return jnp.asarray(self.fn(recursion, *given))

    def _indicators(self, scores: Any, lengths: Any) -> Any:
        return passes.best(self._bound(lengths), jax.tree.map(widen, scores))[0]

    def _polytope(self, scores: Any, lengths: Any, batch: tuple[int, ...]) -> Polytope:
        return _Outcomes(*layout(scores, batch), penalties(scores, self.unpenalised), self)

    def _batched(self, scores: Any, lengths: Any) -> Batch:
        polytope, scores, lengths = self._describe(scores, lengths)
        return Batch(scores, lengths, polytope.batch(scores))

    def _cleaned(self, scores: Any, lengths: Any) -> tuple[Any, Array]:
        def size(x: Array) -> Array:
            return jnp.where(x == -jnp.inf, x, jnp.abs(x))

        def most(program: Program, marks: Any) -> Array:
            return size(run(program, marks, lambda x, _: (size(x).max(0), None))[0])

        # Only the program knows what is padding: a part that no outcome has. A constant of its own
        # shows here too, which would make the scores of its outcomes wrong.
        marks = jax.tree.map(lambda x: (~(x < jnp.inf)).astype(x.dtype), scores)
        bad = self._each(most, self._batch_without_lengths(scores), lengths, marks) > 0

        def clean(x: Array) -> Array:
            return jnp.where(expand_like(~bad, x) & (x < jnp.inf), x, 0)

        return jax.tree.map(clean, scores), bad

    def _indicated(self, outcome: Array, scores: Any, lengths: Any) -> tuple[Any, Array]:
        in_range = flatten((outcome == 0) | (outcome == 1), self._batch_without_lengths(scores))
        return self.to_indicators(outcome, scores), in_range.all(-1)


@dataclasses.dataclass(frozen=True)
class _Outcomes(Indicators):
    def problem(self, scores: Any, lengths: Any) -> Problem:
        scores, bad = self.structure._cleaned(jax.tree.map(widen, scores), lengths)
        return Problem(flatten(scores, bad.shape), lengths, bad)

    def best(self, loops: Loops, scores: Array, lengths: Any) -> Best:
        parts, exists = self.structure._oracle(loops, self.unflatten(scores), lengths)
        return Best((flatten(parts, ()) > 0.5).astype(jnp.int8), found_if(exists))

    def verdict(self, loops: Loops, vertex: Array, lengths: Any) -> bool:
        return True
