"""Structures whose outcomes differ in their positions, and so list their parts."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._core.arrays import expand_like, is_float, widen
from cvljax._core.loops import Loops
from cvljax.structures._distribution import Distribution
from cvljax.structures._examples import layout, one_example
from cvljax.structures._polytopes.indicators import Padded
from cvljax.structures._polytopes.parts import Parts, spread
from cvljax.structures._polytopes.polytope import (
    Best,
    Described,
    Problem,
    Target,
    check_integers,
    flatten,
    found_if,
    unflatten,
)
from cvljax.structures._structure import overrides


class Listing(Distribution):
    """An outcome has a row for each of its parts in the first array of scores: the part's index.

    The rows are in ascending order, and those that are left over hold -1.
    """

    @abc.abstractmethod
    def _most_parts(self, shape: tuple[int, ...]) -> int:
        """For one example's first array. An outcome has a row even if that is none."""

    @abc.abstractmethod
    def _real_parts(self, scores: Any, lengths: Any) -> Any:
        """Masks shaped like the scores: the parts that some outcome has."""

    @abc.abstractmethod
    def _fits(self, outcome: Array, lengths: Any) -> Array:
        """Whether outcomes `(*batch, slots, ...)` of some lengths are of these."""

    @abc.abstractmethod
    def _oracle(self, loops: Loops, scores: Any, lengths: Any) -> tuple[Any, Array]:
        """One example's best indicators, and whether it has any."""

    def _implied(self, outcome: Array, scores: Any) -> list[Array]:
        """The outcome's rows for each further array of one example's scores."""
        return []

    def _rows(self, shape: tuple[int, ...]) -> int:
        return max(self._most_parts(shape), 1)

    def _flat_parts(self, outcome: Array, example: Any) -> tuple[Array, Array]:
        """Indices into the flat scores, or -1; and whether all that are used are in range."""
        lists, fine, start = [], [], 0
        each = [outcome, *self._implied(outcome, example)]
        for rows, leaf in zip(each, jax.tree.leaves(example), strict=True):
            axes = jnp.unstack(rows, axis=-1)
            inside = jnp.stack([(x >= 0) & (x < n) for x, n in zip(axes, leaf.shape, strict=True)])
            strides = [math.prod(leaf.shape[axis + 1 :]) for axis in range(leaf.ndim)]
            flat = start + sum(x * stride for x, stride in zip(axes, strides, strict=True))
            lists.append(jnp.where(inside.all(0), flat, -1))
            fine.append(jnp.all(inside.all(0) | jnp.all(rows < 0, -1), -1))
            start += leaf.size
        return jnp.concatenate(lists, -1), fine[0]

    def _cleaned(self, scores: Any, lengths: Any) -> tuple[Any, Array]:
        real, batch = self._real_parts(scores, lengths), jax.tree.leaves(lengths)[0].shape
        flags = jax.tree.map(lambda x, mask: mask & ~(x < jnp.inf), scores, real)
        rows = (x.any(tuple(range(len(batch), x.ndim))) for x in jax.tree.leaves(flags))
        bad = functools.reduce(jnp.logical_or, rows)

        def clean(x: Array, mask: Array) -> Array:
            return jnp.where(mask, jnp.where(expand_like(bad, x), 0, x), -jnp.inf)

        return jax.tree.map(clean, scores, real), bad

    def _indicated(self, outcome: Array, scores: Any, lengths: Any) -> tuple[Any, Array]:
        in_range = self._flat_parts(outcome, one_example(scores, outcome.shape[:-2]))[1]
        return self.to_indicators(outcome, scores), in_range

    def _like_indicators(self, scores: Any) -> Any:
        return self._batched(scores, None).scores

    def _real_entries(self, real_parts: Any) -> Array:
        return jnp.ones(self._batched(real_parts, None).shape, bool)

    def _describe(self, scores: Any, lengths: Any) -> Described:
        scores, lengths, batch = self._batched(scores, lengths)
        weights = (1.0, *[0.0] * (len(jax.tree.leaves(scores)) - 1))
        if overrides(self):
            return Described(Padded(*layout(scores, batch), weights, self), scores, lengths)
        width = len(weights) * self._rows(jax.tree.leaves(scores)[0].shape[len(batch) :])
        return Described(_Rows.of(scores, batch, weights, self, width), scores, lengths)

    def to_outcome(self, indicators: Any) -> Array:
        """The indices of the parts, `(*batch, rows, axes)`, with -1 in rows that are left over."""
        indicators, _, batch = self._batched(indicators, None)
        first = jax.tree.leaves(indicators)[0]
        shape = first.shape[len(batch) :]
        # Ties go to the lower index.
        on, parts = lax.top_k((flatten(first, batch) > 0).astype(jnp.float32), self._rows(shape))
        return _unravel(jnp.where(on > 0, parts, -1), shape)

    def to_indicators(self, outcome: ArrayLike, scores: Any) -> Any:
        """The indicators of `outcome`, whose rows may be in any order."""
        (scores, _, batch), outcome = self._batched(scores, None), jnp.asarray(outcome)
        shape = jax.tree.leaves(scores)[0].shape[len(batch) :]
        if is_float(outcome) or outcome.shape[-2:] != (self._rows(shape), len(shape)):
            raise ValueError(
                f"outcome must be integers of shape (*batch, {self._rows(shape)}, {len(shape)}), "
                f"not {outcome.dtype} of shape {outcome.shape}."
            )
        parts = self._flat_parts(outcome.astype(jnp.int32), one_example(scores, batch))[0]
        return unflatten(spread(parts, scores, len(batch)), scores, len(batch))


def _unravel(parts: Array, shape: tuple[int, ...]) -> Array:
    axes = [parts // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return jnp.where(parts[..., None] < 0, -1, jnp.stack(axes, axis=-1)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class _Rows(Parts):
    def _flat_parts(self, outcome: Array) -> tuple[Array, Array]:
        example = jax.eval_shape(self.unflatten, jax.ShapeDtypeStruct((self.size,), np.float32))[0]
        parts, in_range = self.structure._flat_parts(outcome.astype(jnp.int32), example)
        return self._vertex(parts), in_range

    def problem(self, scores: Any, lengths: Any) -> Problem:
        scores, bad = self.structure._cleaned(jax.tree.map(widen, scores), lengths)
        return super().problem(scores, lengths)._replace(bad=bad)

    def best(self, loops: Loops, scores: Array, lengths: Any) -> Best:
        parts, exists = self.structure._oracle(loops, self._shaped(scores), lengths)
        return Best(self._flat_parts(self.structure.to_outcome(parts))[0], found_if(exists))

    def verdict(self, loops: Loops, vertex: Array, lengths: Any) -> bool:
        return True

    def outcomes(self, vertices: Array, problem: Problem) -> Array:
        first = vertices[..., : self.structure._rows(self.shapes[0])]
        return _unravel(super().outcomes(first, problem), self.shapes[0])

    def vertices(self, outcomes: Array, problem: Problem) -> tuple[Array, Array]:
        return self._flat_parts(outcomes)[0], self.structure._fits(outcomes, problem.lengths)

    def target(self, outcome: Array, problem: Problem) -> Target:
        check_integers(outcome)
        vertex, in_range = self._flat_parts(outcome)
        lengths = problem.lengths
        whole = self.structure._fits(outcome[..., None, :, :], lengths)[..., 0]
        return Target(
            indicators=self.encoding.indicators(vertex, problem.scores),
            ignored=jnp.all(outcome < 0, axis=(-2, -1)),
            invalid=~(in_range & whole),
        )
