"""A structure from a MAP function that lists the parts of the best outcome."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvljax._core.arrays import as_float_tree, is_float
from cvljax._core.loops import Loops, flat_batch
from cvljax._core.mixture import Status
from cvljax.structures._examples import one_example, penalties
from cvljax.structures._from_map import FromMap, checked_names
from cvljax.structures._polytopes.parts import Parts, spread
from cvljax.structures._polytopes.polytope import (
    Best,
    Polytope,
    Problem,
    Target,
    check_integers,
    flatten,
    unflatten,
)
from cvljax.structures._structure import Structure


def from_parts(
    fn: Callable[..., Any], *, ndim: int | None = None, unpenalised: Iterable[Hashable] = ()
) -> Structure:
    """Like `from_map`, for a function that returns the indices of the best outcome's parts.

    The solver's work then follows the size of an outcome, not the number of parts. An outcome is
    its parts' indices into the flattened scores, with -1 for an unused entry.

    Args:
        fn: A JAX function from one example's scores to a tuple of integer vectors, one per axis,
            so that `scores[fn(scores)]` are the scores of the best outcome's parts. A negative
            index marks an entry as unused. For a pytree of scores, it returns such a tuple in
            place of each array. If `lengths` is given, it is called as `fn(scores, lengths)`.
        ndim: As in `from_map`.
        unpenalised: As in `from_map`.

    Examples:
        >>> one_per_row = from_parts(lambda s: (jnp.arange(len(s)), s.argmax(1)))
        >>> one_per_row.argmax(jnp.array([[3.0, 1.0], [0.0, 2.0]])).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return FromParts(fn, ndim, checked_names(fn, ndim, unpenalised))


@dataclasses.dataclass(frozen=True)
class FromParts(FromMap):
    def _parts(self, scores: Any, lengths: Any) -> tuple[Array, Array]:
        """One example's outcome, and whether an index was out of range."""
        tree: Any
        leaves, tree = jax.tree.flatten(scores)
        lists, beyond, start = [], jnp.array(False), 0
        for leaf, given in zip(
            leaves, tree.flatten_up_to(self._call(scores, lengths)), strict=True
        ):
            axes = [jnp.asarray(x) for x in (given if isinstance(given, tuple) else (given,))]
            if len(axes) != leaf.ndim or any(is_float(x) or x.dtype == bool for x in axes):
                raise ValueError(
                    f"it must return a tuple of {leaf.ndim} integer arrays for scores of shape "
                    f"{leaf.shape}, not {[f'{x.dtype}{list(x.shape)}' for x in axes]}"
                )
            index = jnp.stack(jnp.broadcast_arrays(*axes)).reshape(leaf.ndim, -1).astype(jnp.int32)
            used = jnp.all(index >= 0, axis=0)
            beyond |= jnp.any(used[None] & (index >= np.array(leaf.shape, np.int32)[:, None]))
            flat = jnp.ravel_multi_index(tuple(index), leaf.shape, mode="clip")
            lists.append(jnp.where(used, start + flat, -1).astype(jnp.int32))
            start += leaf.size
        return jnp.concatenate(lists), beyond

    def _indicators(self, scores: Any, lengths: Any) -> Any:
        outcome, beyond = self._parts(scores, lengths)
        return unflatten(jnp.where(beyond, jnp.nan, spread(outcome, scores, 0)), scores, 0)

    def _width(self, scores: Any, lengths: Any, batch: tuple[int, ...]) -> int:
        return len(jax.eval_shape(self._parts, *one_example((scores, lengths), batch))[0])

    def _polytope(self, scores: Any, lengths: Any, batch: tuple[int, ...]) -> Polytope:
        weights = penalties(scores, self.unpenalised)
        return _Parts.of(scores, batch, weights, self, self._width(scores, lengths, batch))

    def to_outcome(self, indicators: Any) -> Array:
        """The parts in ascending order, which need not be that of `fn`."""
        indicators = as_float_tree(indicators)
        batch = self._batch_without_lengths(indicators)
        try:
            width = self._width(indicators, None, batch)
        except TypeError:
            width = self._width(indicators, jnp.zeros(batch, jnp.int32), batch)
        listed = jax.vmap(lambda on: jnp.flatnonzero(on, size=width, fill_value=-1))
        return jnp.asarray(flat_batch(listed, flatten(indicators, batch) > 0, batch), jnp.int32)

    def to_indicators(self, outcome: Array, scores: Any) -> Any:
        scores = as_float_tree(scores)
        rank = len(self._batch_without_lengths(scores))
        return unflatten(spread(jnp.asarray(outcome), scores, rank), scores, rank)


@dataclasses.dataclass(frozen=True)
class _Parts(Parts):
    def best(self, loops: Loops, scores: Array, lengths: Any) -> Best:
        outcome, beyond = self.structure._parts(self._shaped(scores), lengths)
        status = jnp.where(beyond, Status.BAD_SCORES.value, Status.EXACT.value)
        return Best(self._vertex(outcome), status.astype(jnp.int32))

    def vertices(self, outcomes: Array, problem: Problem) -> tuple[Array, Array]:
        vertices = self._vertex(jnp.where(outcomes < self.size, outcomes, -1))
        return vertices, self._fit(vertices, problem)

    def target(self, outcome: Array, problem: Problem) -> Target:
        check_integers(outcome)
        return Target(
            indicators=self.encoding.indicators(self._vertex(outcome), problem.scores),
            ignored=jnp.all(outcome < 0, axis=-1),
            invalid=jnp.any(outcome >= self.size - 1, axis=-1),
        )
