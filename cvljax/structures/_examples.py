"""Finding one example within a user's scores and lengths, whose batch axes nothing declares."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax.structures._polytopes.polytope import flatten


def per_example(lengths: Any, batch: tuple[int, ...]) -> Any:
    def spread(x: Any) -> Array:
        x = jnp.asarray(x)
        if x.ndim and x.shape[: len(batch)] != batch:
            raise ValueError(f"lengths has shape {x.shape}, but the batch axes are {batch}.")
        return x if x.ndim else jnp.broadcast_to(x, batch)

    return jax.tree.map(spread, lengths, is_leaf=lambda x: isinstance(x, list))


def one_example(tree: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(batch) :], x.dtype), tree)


def batch_shape(
    argmax: Callable[[Any, Any], Any], scores: Any, lengths: Any, ndim: int | None
) -> tuple[int, ...]:
    """The most leading axes that leave an example for which `argmax` gives indicators."""
    shape = jax.tree.leaves(scores)[0].shape
    cause: Exception = ValueError(f"scores of shape {shape} have too few axes")
    for rank in range(len(shape) - (ndim or 1), -1, -1)[: 1 if ndim else None]:
        try:
            _try_example(argmax, scores, lengths, shape[:rank])
        except jax.errors.TracerArrayConversionError as error:
            raise ValueError(
                "The function gives its scores to NumPy or SciPy, which JAX cannot trace. Wrap "
                "that call in jax.pure_callback, as in the manual: structures.md, 'A SciPy oracle'."
            ) from error
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            cause = error
        else:
            return tuple(shape[:rank])
    raise ValueError(f"The function failed on one example of scores: {cause}") from cause


def _try_example(
    argmax: Callable[[Any, Any], Any], scores: Any, lengths: Any, batch: tuple[int, ...]
) -> None:
    if any(leaf.shape[: len(batch)] != batch for leaf in jax.tree.leaves(scores)):
        raise ValueError(f"not every array in scores has the batch axes {batch}")
    example = one_example((scores, per_example(lengths, batch)), batch)
    found, wanted = (
        jax.tree.map(lambda x: str(x.shape), tree)
        for tree in (jax.eval_shape(argmax, *example), example[0])
    )
    if found != wanted:
        raise ValueError(f"it must return indicators of shape {wanted}, not {found}")


def has_bad_score(scores: Any, lengths: Any, batch: tuple[int, ...]) -> Array:
    # Padding may hold anything, and only the oracle knows where it is.
    return ~jnp.all(flatten(scores, batch) < jnp.inf, axis=-1) & (lengths is None)


def penalties(scores: Any, unpenalised: tuple[Hashable, ...]) -> tuple[float, ...]:
    """Each leaf's weight in SparseMAP's penalty."""
    if isinstance(scores, Mapping):
        keys = list(scores)
    else:
        keys = list(range(len(scores))) if isinstance(scores, tuple) else []
    if not set(unpenalised) <= set(keys):
        raise ValueError(f"unpenalised names {unpenalised}, but the scores' entries are {keys}.")
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(scores)]
    names = [getattr(p[0], "key", getattr(p[0], "idx", None)) if p else None for p in paths]
    return tuple(float(name not in unpenalised) for name in names)


def layout(scores: Any, batch: tuple[int, ...]) -> tuple[Any, tuple[tuple[int, ...], ...]]:
    """The first two fields of a `Polytope`."""
    leaves, tree = jax.tree.flatten(scores)
    return tree, tuple(leaf.shape[len(batch) :] for leaf in leaves)
