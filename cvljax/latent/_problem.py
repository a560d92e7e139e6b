"""One batch as every estimator sees it: checked, with its padding made harmless."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._core.arrays import (
    as_mask,
    batch_size,
    expand_like,
    is_float,
    is_key,
    static_size,
    widen,
)
from cvljax._core.sharding import over_slices, shard_like, take
from cvljax._core.tracing import borrow_if_absent
from cvljax.latent._families import Bits, Classes, Family
from cvljax.latent._support import ASSUMED_BATCH
from cvljax.structures import BitVector, Categorical
from cvljax.structures._vectors import mask_vector

Vector = Categorical | BitVector


@dataclasses.dataclass(frozen=True)
class Problem:
    fn: Callable[[Any, Array], Any]
    """The user's function, as `(loss, aux)`."""
    structure: Vector
    family: Family
    dtype: Any
    """The type of the user's scores."""
    inputs: Any
    real: Array
    key: Array | None
    features: ArrayLike | None
    axis_name: Hashable | None

    @property
    def scores(self) -> Array:
        return self.family.scores

    @property
    def bad(self) -> Array:
        """The rows whose scores hold NaN or +inf."""
        return jnp.isnan(self.scores[:, 0])

    @property
    def chunk_size(self) -> int:
        # Supports tend to one outcome, where a larger chunk would be mostly filler.
        return max(static_size(self.scores.shape[0], ASSUMED_BATCH), 16)

    def call(self, x: Any, z: Array) -> tuple[Array, Any]:
        """One decoder call, in working precision. The auxiliary values carry no gradient."""
        loss, aux = self.fn(x, z.astype(self.dtype))
        if jax.tree.map(jnp.shape, loss) != () or isinstance(loss, tuple):
            raise ValueError(
                "fn must return one number for one example and one outcome, or (number, aux) "
                f"with has_aux=True, not a value of shape {jax.tree.map(jnp.shape, loss)}."
            )
        return jax.tree.map(lambda v: widen(jnp.asarray(v)), (loss, lax.stop_gradient(aux)))  # type: ignore[no-any-return]

    def call_outcome(self, x: Any, outcome: Array) -> tuple[Array, Any]:
        """`call` on an outcome as a `Mixture` holds it."""
        return self.call(x, self.structure.to_indicators(outcome, self.scores))

    def call_each(self, z: Array) -> tuple[Array, Any]:
        """`call` on outcomes `(batch, draws, width)`, or on `(draws, width)` for all examples."""

        def example(row: tuple[Array, Any, Array | None]) -> Any:
            _, x, own = row
            return jax.vmap(self.call, in_axes=(None, 0))(x, z if own is None else own)

        # The scores give the batch's size and sharding, as there may be no inputs.
        rows = (lax.stop_gradient(self.scores), self.inputs, z if z.ndim == 3 else None)
        return over_slices(jax.vmap(example), rows)  # type: ignore[no-any-return]

    def keys(self, stream: ArrayLike = 0) -> Array:
        """One key per example."""
        if self.key is None:
            raise ValueError("This method draws samples, so it needs key=.")
        key, batch = jnp.asarray(self.key), self.scores.shape[0]
        if not is_key(key):
            if key.dtype != jnp.uint32:
                raise ValueError(f"key must come from jax.random.key, not be {key.dtype}.")
            key = jax.random.wrap_key_data(key)
        if key.shape == ():
            if self.axis_name is not None:
                key = jax.random.fold_in(key, lax.axis_index(self.axis_name))
            key = jax.random.split(key, batch)
        if key.shape != (batch,):
            raise ValueError(f"key must be one key or one per example ({batch}), not {key.shape}.")
        return jax.vmap(jax.random.fold_in, in_axes=(0, None))(shard_like(key, self.scores), stream)

    def sample(self, stream: ArrayLike = 0) -> Array:
        """Shape `(batch, 1, width)`."""
        return self.family.harden(self.family.perturb(self.keys(stream)))[:, None]

    def counted(self, loss: Array) -> Array:
        """The rows that a state may learn from. A bad one must not spread to the others."""
        return self.real & ~self.bad & jnp.isfinite(loss)

    def total(self, tree: Any) -> Any:
        """The sum over the devices."""
        return tree if self.axis_name is None else lax.psum(tree, self.axis_name)

    def finish(self, value: Array, like: Any = None) -> Array:
        """Zero for padding and NaN for bad scores, in the type of the scores and of `like`."""
        value = jnp.where(expand_like(self.bad, value), jnp.nan, value)
        value = jnp.where(expand_like(self.real, value), value, 0)
        # A mean of integers may not fit half precision.
        own = self.dtype if like is None else like.dtype if is_float(like) else value.dtype
        return value.astype(jnp.promote_types(own, self.dtype))

    def returned(self) -> Any:
        """The shapes and types of `fn`'s `(loss, aux)`."""

        def first(inputs: Any, scores: Array) -> Any:
            return self.fn(*take((inputs, scores.astype(self.dtype)), jnp.int32(0)))

        return jax.eval_shape(first, self.inputs, self.scores)


def weighted_sum(weights: Array, tree: Any) -> Any:
    """Sum every leaf over its second axis. A value of weight zero may be infinite."""

    def total(values: Array) -> Array:
        lined_up = expand_like(weights, values)
        return jnp.sum(lined_up * jnp.where(lined_up == 0, 0, values), axis=1)

    return jax.tree.map(total, tree)


def make_problem(
    fn: Callable[[Any, Array], Any],
    scores: ArrayLike,
    inputs: Any,
    structure: Vector,
    key: Array | None,
    *,
    features: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Problem:
    if type(structure) not in (Categorical, BitVector):
        raise ValueError(
            f"structure must be Categorical() or BitVector(), not {structure!r}. For any other, "
            "pass the result of sparsemap or k_sparsemax to expectation."
        )
    scores = mask_vector(scores, None)
    if scores.ndim != 2 or scores.shape[0] == 0:
        raise ValueError(f"scores must have a non-empty shape (batch, width), not {scores.shape}.")
    inputs = jax.tree.map(jnp.asarray, inputs)
    batch = batch_size(inputs, "inputs", scores.shape[0])
    real = as_mask(True if where is None else where, (batch,), "where")
    scores, inputs, real = shard_like((scores, inputs, real), (scores, inputs, real))
    if isinstance(structure, Categorical):
        real &= jnp.any(scores != -jnp.inf, axis=-1)

    # Any filler but a real example could be a point where `fn` is infinite.
    rows, sound = (widen(scores), inputs), real & ~jnp.isnan(scores[:, 0])
    spare, found = lax.stop_gradient(take(rows, jnp.argmax(sound))), jnp.any(sound)
    if axis_name is not None and where is not None:
        spare, found = borrow_if_absent((spare, found), found, axis_name)
    spare = jnp.where(found, spare[0], 0), spare[1]
    safe, inputs = jax.tree.map(lambda x, y: jnp.where(expand_like(real, x), x, y), rows, spare)
    family: Family = Classes(safe)
    if isinstance(structure, BitVector):
        family = Bits(safe, structure._binding(safe))
    return Problem(fn, structure, family, scores.dtype, inputs, real, key, features, axis_name)
