"""A structure from nothing but a MAP function."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import as_float_tree, check_count, expand_like
from cvljax._core.loops import flat_batch
from cvljax._core.sharding import over_shards
from cvljax.structures._examples import batch_shape, has_bad_score, layout, penalties, per_example
from cvljax.structures._polytopes.indicators import Indicators
from cvljax.structures._polytopes.polytope import Described, Polytope, flatten, unflatten
from cvljax.structures._structure import Structure


def from_map(
    fn: Callable[..., Any], *, ndim: int | None = None, unpenalised: Iterable[Hashable] = ()
) -> Structure:
    """Make a structure that `sparsemap` can use from a function that finds the best outcome.

    An outcome is its indicators, as integers. If the scores are a pytree, it is their leaves
    flattened and joined, which `to_indicators` undoes. Where an outcome has only a few of very
    many parts, `from_parts` is far faster.

    Args:
        fn: A JAX function from one example's scores to 0/1 indicators of the same shape. It must
            be exact for scores of any sign. If `lengths` is given, it is called as
            `fn(scores, lengths)`, and must leave the padding off.
        ndim: The number of axes of one example's scores (of the first leaf, for a pytree); any
            before them are batch axes. By default, the fewest that `fn` accepts. State it if
            `fn` would accept a single row of your matrix too.
        unpenalised: For scores in a dictionary or tuple, the keys or positions that SparseMAP's
            quadratic penalty leaves out, as it does a sequence's transitions.

    Examples:
        >>> def exactly_two(scores):
        ...     return jnp.zeros_like(scores).at[jax.lax.top_k(scores, 2)[1]].set(1)
        >>> from_map(exactly_two).argmax(jnp.array([[3.0, 1.0, 2.0]])).tolist()
        [[1.0, 0.0, 1.0]]
    """
    return FromMap(fn, ndim, checked_names(fn, ndim, unpenalised))


def checked_names(fn: Any, ndim: int | None, unpenalised: Any) -> tuple[Hashable, ...]:
    if not callable(fn):
        raise ValueError(f"fn must be a function from scores to the best outcome, not {fn!r}.")
    if ndim is not None:
        check_count(ndim, "ndim")
    return (unpenalised,) if isinstance(unpenalised, str | int) else tuple(unpenalised)


@dataclasses.dataclass(frozen=True)
class _OneExample(Structure):
    """The function as a structure whose outcomes are its indicators."""

    owner: "FromMap"

    def argmax(self, scores: Any, lengths: Any = None) -> Any:
        return self.owner._indicators(scores, lengths)


@dataclasses.dataclass(frozen=True)
class FromMap(Structure):
    fn: Callable[..., Any]
    ndim: int | None
    unpenalised: tuple[Hashable, ...]

    def _call(self, scores: Any, lengths: Any) -> Any:
        return self.fn(scores) if lengths is None else self.fn(scores, lengths)

    def _indicators(self, scores: Any, lengths: Any) -> Any:
        """For one example."""
        return self._call(scores, lengths)

    def _polytope(self, scores: Any, lengths: Any, batch: tuple[int, ...]) -> Polytope:
        weights = penalties(scores, self.unpenalised)
        return Indicators(*layout(scores, batch), weights, _OneExample(self))

    def _describe(self, scores: Any, lengths: Any) -> Described:
        scores = as_float_tree(scores)
        batch = batch_shape(self._indicators, scores, lengths, self.ndim)
        lengths = per_example(lengths, batch)
        return Described(self._polytope(scores, lengths, batch), scores, lengths)

    def _batch_without_lengths(self, scores: Any) -> tuple[int, ...]:
        """For the conversions, which are given no lengths even if `fn` needs them."""
        if self.ndim is not None:
            return tuple(jax.tree.leaves(scores)[0].shape[: -self.ndim])
        try:
            return batch_shape(self._indicators, scores, None, None)
        except ValueError as error:
            try:
                return batch_shape(self._indicators, scores, 0, None)
            except ValueError:
                raise ValueError(f"{error}. Give ndim, to say what the batch axes are.") from error

    def argmax(self, scores: Any, lengths: Any = None) -> Any:
        polytope, scores, lengths = self._describe(scores, lengths)

        def best(examples: Any) -> Any:
            batch = polytope.batch(examples[0])
            found = flat_batch(jax.vmap(lambda one: self._indicators(*one)), examples, batch)
            bad = has_bad_score(examples[0], examples[1], batch)
            return jax.tree.map(
                lambda on, x: jnp.where(expand_like(bad, x), jnp.nan, on.astype(x.dtype)),
                found,
                examples[0],
            )

        return over_shards(best, (lax.stop_gradient(scores), lengths), polytope.batch(scores))

    def to_outcome(self, indicators: Any) -> Array:
        indicators = as_float_tree(indicators)
        if not isinstance(indicators, Array):
            indicators = flatten(indicators, self._batch_without_lengths(indicators))
        return jnp.asarray(indicators > 0, jnp.int32)

    def to_indicators(self, outcome: Array, scores: Any) -> Any:
        scores, on = as_float_tree(scores), jnp.asarray(outcome) > 0
        if isinstance(scores, Array):
            return on.astype(scores.dtype)
        return unflatten(on, scores, len(self._batch_without_lengths(scores)))
