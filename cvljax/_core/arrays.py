"""Argument checks and type conventions that the whole core shares."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def is_differentiable(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def as_float(x: ArrayLike, name: str) -> Array:
    """`x` as a floating-point array; integers take JAX's default float type."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must be real, not {x.dtype}.")
    return x if is_float(x) else x.astype(float)


def as_float_tree(scores: Any) -> Any:
    """Scores as a pytree of floating-point arrays. A list of numbers is one array."""

    def is_array(x: Any) -> bool:
        return isinstance(x, list) and not any(hasattr(item, "shape") for item in x)

    return jax.tree.map(lambda x: as_float(x, "scores"), scores, is_leaf=is_array)


def working_type(dtype: DTypeLike) -> np.dtype[Any]:
    """The type to compute in: float32 for half precision, otherwise `dtype` itself."""
    wide = dtype in (np.float64, np.complex64, np.complex128)
    return np.dtype(dtype if wide else np.float32)


def epsilon(dtype: DTypeLike) -> float:
    """The spacing of a working type's numbers at 1."""
    return float(np.finfo(working_type(dtype)).eps)


def widen(x: Array) -> Array:
    return x.astype(working_type(x.dtype))


def expand_like(x: Array, target: Array) -> Array:
    """Append axes to `x` so that it lines up with the leading axes of `target`."""
    return x.reshape(x.shape + (1,) * (target.ndim - x.ndim))


def broadcast(x: ArrayLike, shape: tuple[int, ...], name: str) -> Array:
    x = jnp.asarray(x)
    try:
        return jnp.broadcast_to(x, shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to {shape}."
        ) from None


def as_mask(mask: ArrayLike, shape: tuple[int, ...], name: str) -> Array:
    mask = broadcast(mask, shape, name)
    # An additive mask of 0 and -inf would be read the wrong way round.
    if is_float(mask):
        raise ValueError(f"{name} must be boolean, not {mask.dtype}.")
    return mask.astype(bool)


def as_lengths(lengths: Any, batch: tuple[int, ...], most: int, name: str = "lengths") -> Array:
    """One int32 per example, `most` by default. Traced values out of range are clipped."""
    if lengths is None:
        return jnp.full(batch, most, jnp.int32)
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(lengths)):
        check_range(lengths, name, 0, most + 1)
    array = broadcast(lengths, batch, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers, not {array.dtype}.")
    return jnp.clip(array.astype(jnp.int32), 0, most)


def as_sizes(lengths: Any, shape: tuple[int, ...], owner: str) -> tuple[Array, Array]:
    """The real rows and columns of tables of this shape."""
    if lengths is not None and not (isinstance(lengths, tuple | list) and len(lengths) == 2):
        raise ValueError(f"lengths must be a pair (rows, columns) for a {owner}.")
    rows, columns = (None, None) if lengths is None else lengths
    return (
        as_lengths(rows, shape[:-2], shape[-2], "lengths[0]"),
        as_lengths(columns, shape[:-2], shape[-1], "lengths[1]"),
    )


def below(lengths: Array, size: int) -> Array:
    """Shape `(*lengths.shape, size)`: which positions are real."""
    return jnp.arange(size).reshape((1,) * lengths.ndim + (size,)) < lengths[..., None]


def check_count(value: object, name: str, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(
            f"{name} must be a Python integer of at least {minimum} (static under jit), "
            f"not {value!r}."
        )


def check_range(value: ArrayLike, name: str, low: float, high: float = np.inf) -> None:
    """Require `low <= value < high`, unless the value is traced and so unknown."""
    if isinstance(value, jax.core.Tracer):
        return
    known = np.asarray(value, np.float64)
    if not np.all((known >= low) & (known < high)):
        raise ValueError(f"{name} must be in [{low:g}, {high:g}), not {value}.")


def check_positive(value: float, name: str) -> None:
    if not isinstance(value, jax.core.Tracer) and not 0 < value < np.inf:
        raise ValueError(f"{name} must be positive, not {value}.")


def batch_size(tree: Any, name: str, expected: int | None = None) -> int:
    """The length of the leading axis, which every leaf of `tree` must share."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        shape = jnp.shape(leaf)
        if expected is None and shape:
            expected = shape[0]
        if not shape or shape[0] != expected:
            wanted = "" if expected is None else f" of length {expected}"
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {shape}, "
                f"but needs a leading batch axis{wanted}."
            )
    if expected is None or expected == 0:
        raise ValueError(f"{name} must hold at least one example.")
    return expected


def static_size(size: int, otherwise: int) -> int:
    """`size`, or `otherwise` if it is symbolic, as a batch size may be under `jax.export`."""
    return otherwise if jax.export.is_symbolic_dim(size) else size


def take_rows(tree: Any, index: ArrayLike) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def without_padding(x: ArrayLike, lengths: ArrayLike | None) -> Array:
    """Sequences of vectors, with zeros beyond their lengths."""
    x = jnp.asarray(x)
    lengths = as_lengths(lengths, x.shape[:-2], x.shape[-2])
    return jnp.where(jnp.arange(x.shape[-2])[:, None] < lengths[..., None, None], x, 0)
