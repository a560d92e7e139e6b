"""A structure from nothing but a MAP function."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._arrays import as_float_tree, check_count, expand_like
from cvljax._loops import flat_batch
from cvljax.structures._structure import Structure


def from_map(
    fn: Callable[..., Any], *, ndim: int | None = None, unpenalised: Iterable[Hashable] = ()
) -> Structure:
    """Make a structure that `sparsemap` can use from a function that finds the best outcome.

    An outcome is its indicators, as integers. If the scores are a pytree, it is their leaves
    flattened and joined, which `to_indicators` undoes.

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
    if not callable(fn):
        raise ValueError(f"fn must be a function from scores to indicators, not {fn!r}.")
    if ndim is not None:
        check_count(ndim, "ndim")
    names = (unpenalised,) if isinstance(unpenalised, str | int) else tuple(unpenalised)
    return FromMap(fn, ndim, names)


@dataclasses.dataclass(frozen=True)
class FromMap(Structure):
    fn: Callable[..., Any]
    ndim: int | None
    unpenalised: tuple[Hashable, ...]

    def _call(self, scores: Any, lengths: Any) -> Any:
        return self.fn(scores) if lengths is None else self.fn(scores, lengths)

    def _batch(self, scores: Any, lengths: Any = None) -> tuple[int, ...]:
        return batch_shape(self._call, scores, lengths, self.ndim)

    def argmax(self, scores: Any, lengths: Any = None) -> Any:
        scores = as_float_tree(scores)
        batch = self._batch(scores, lengths)
        examples = jax.lax.stop_gradient(scores), per_example(lengths, batch)
        best = flat_batch(jax.vmap(lambda example: self._call(*example)), examples, batch)
        bad = has_bad_score(scores, batch) & (lengths is None)
        return jax.tree.map(
            lambda on, x: jnp.where(expand_like(bad, x), jnp.nan, on.astype(x.dtype)), best, scores
        )

    def to_outcome(self, indicators: Any) -> Array:
        indicators = as_float_tree(indicators)
        if not isinstance(indicators, Array):
            indicators = flatten(indicators, self._batch(indicators))
        return jnp.asarray(indicators > 0, jnp.int32)

    def to_indicators(self, outcome: Array, scores: Any) -> Any:
        scores, on = as_float_tree(scores), jnp.asarray(outcome) > 0
        if isinstance(scores, Array):
            return on.astype(scores.dtype)
        return unflatten(on, scores, len(self._batch(scores)))


def per_example(lengths: Any, batch: tuple[int, ...]) -> Any:
    def spread(x: Any) -> Array:
        x = jnp.asarray(x)
        if x.ndim and x.shape[: len(batch)] != batch:
            raise ValueError(f"lengths has shape {x.shape}, but the batch axes are {batch}.")
        return x if x.ndim else jnp.broadcast_to(x, batch)

    return jax.tree.map(spread, lengths, is_leaf=lambda x: isinstance(x, list))


def batch_shape(
    argmax: Callable[[Any, Any], Any], scores: Any, lengths: Any, ndim: int | None
) -> tuple[int, ...]:
    """The most leading axes that leave an example for which `argmax` gives indicators."""
    shape = jax.tree.leaves(scores)[0].shape
    cause: Exception = ValueError(f"scores of shape {shape} have too few axes")
    for rank in range(len(shape) - (ndim or 1), -1, -1)[: 1 if ndim else None]:
        try:
            _try_example(argmax, scores, lengths, shape[:rank])
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            cause = error
        else:
            return tuple(shape[:rank])
    raise ValueError(f"The MAP function failed on one example of scores: {cause}") from cause


def _try_example(
    argmax: Callable[[Any, Any], Any], scores: Any, lengths: Any, batch: tuple[int, ...]
) -> None:
    if any(leaf.shape[: len(batch)] != batch for leaf in jax.tree.leaves(scores)):
        raise ValueError(f"not every array in scores has the batch axes {batch}")
    example = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[len(batch) :], x.dtype),
        (scores, per_example(lengths, batch)),
    )
    found, wanted = (
        jax.tree.map(lambda x: str(x.shape), tree)
        for tree in (jax.eval_shape(argmax, *example), example[0])
    )
    if found != wanted:
        raise ValueError(f"it must return indicators of shape {wanted}, not {found}")


def flatten(tree: Any, batch: tuple[int, ...]) -> Array:
    """Each example's parts as one vector."""
    sizes = [(x, math.prod(x.shape[len(batch) :])) for x in jax.tree.leaves(tree)]
    return jnp.concatenate([x.reshape(*batch, size) for x, size in sizes], axis=-1)


def unflatten(flat: Array, like: Any, batch_rank: int) -> Any:
    """Undo `flatten`, keeping the leading axes of `flat` and taking the types of `like`."""
    leaves, tree = jax.tree.flatten(like)
    parts, start = [], 0
    for leaf in leaves:
        shape = leaf.shape[batch_rank:]
        part = flat[..., start : start + math.prod(shape)]
        parts.append(part.reshape(flat.shape[:-1] + shape).astype(leaf.dtype))
        start += math.prod(shape)
    return jax.tree.unflatten(tree, parts)


def has_bad_score(scores: Any, batch: tuple[int, ...]) -> Array:
    return ~jnp.all(flatten(scores, batch) < jnp.inf, axis=-1)


def penalised_leaves(scores: Any, unpenalised: tuple[Hashable, ...]) -> list[bool]:
    if isinstance(scores, Mapping):
        keys = list(scores)
    else:
        keys = list(range(len(scores))) if isinstance(scores, tuple) else []
    if not set(unpenalised) <= set(keys):
        raise ValueError(f"unpenalised names {unpenalised}, but the scores' entries are {keys}.")
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(scores)]
    names = [getattr(p[0], "key", getattr(p[0], "idx", None)) if p else None for p in paths]
    return [name not in unpenalised for name in names]
