"""One batch as every estimator sees it: checked, with its padding made harmless."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cvljax._core.arrays import (
    as_float_tree,
    as_mask,
    batch_size,
    expand_like,
    is_float,
    static_size,
    widen,
)
from cvljax._core.keys import as_key, example_keys
from cvljax._core.sharding import over_slices, shard_like, take
from cvljax._core.tracing import borrow_if_absent
from cvljax.latent._support import ASSUMED_BATCH
from cvljax.latent._variable import Variable
from cvljax.structures import Structure


@dataclasses.dataclass(frozen=True)
class Problem:
    fn: Callable[[Any, Array], Any]
    """The user's function, as `(loss, aux)`."""
    variable: Variable
    dtype: Any
    """The type of the user's scores."""
    inputs: Any
    real: Array
    key: Array | None
    features: ArrayLike | None
    axis_name: Hashable | None

    @property
    def scores(self) -> Array:
        return self.variable.scores

    @property
    def bad(self) -> Array:
        """The rows whose scores hold NaN or +inf."""
        return jnp.isnan(self.scores[:, 0])

    @property
    def chunk_size(self) -> int:
        # Supports tend to one outcome, where a larger chunk would be mostly filler.
        return max(static_size(self.scores.shape[0], ASSUMED_BATCH), 16)

    def _given(self, z: Array) -> Any:
        return jax.tree.map(lambda x: x.astype(self.dtype), self.variable.shaped(z))

    def call(self, x: Any, z: Array) -> tuple[Array, Any]:
        """One decoder call, in working precision. The auxiliary values carry no gradient."""
        loss, aux = self.fn(x, self._given(z))
        if jax.tree.map(jnp.shape, loss) != () or isinstance(loss, tuple):
            raise ValueError(
                "fn must return one number for one example and one outcome, or (number, aux) "
                f"with has_aux=True, not a value of shape {jax.tree.map(jnp.shape, loss)}."
            )
        return jax.tree.map(lambda v: widen(jnp.asarray(v)), (loss, lax.stop_gradient(aux)))  # type: ignore[no-any-return]

    def call_outcome(self, x: Any, outcome: Array) -> tuple[Array, Any]:
        """`call` on an outcome as a `Mixture` holds it."""
        return self.call(x, self.variable.indicators(outcome))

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
        key = as_key(self.key)
        if key.shape == () and self.axis_name is not None:
            key = jax.random.fold_in(key, lax.axis_index(self.axis_name))
        key = example_keys(key, self.scores.shape[:1])
        return jax.vmap(jax.random.fold_in, in_axes=(0, None))(shard_like(key, self.scores), stream)

    def sample(self, stream: ArrayLike = 0) -> Array:
        """Shape `(batch, 1, width)`."""
        return self.variable.sample(self.keys(stream))[:, None]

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
            x, z = take((inputs, scores), jnp.int32(0))
            return self.fn(x, self._given(z))

        return jax.eval_shape(first, self.inputs, self.scores)


def weighted_sum(weights: Array, tree: Any) -> Any:
    """Sum every leaf over its second axis. A value of weight zero may be infinite."""

    def total(values: Array) -> Array:
        lined_up = expand_like(weights, values)
        return jnp.sum(lined_up * jnp.where(lined_up == 0, 0, values), axis=1)

    return jax.tree.map(total, tree)


def make_problem(
    fn: Callable[[Any, Array], Any],
    scores: Any,
    inputs: Any,
    structure: Structure,
    key: Array | None,
    *,
    lengths: Any = None,
    features: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Problem:
    variable = Variable.of(structure, scores, lengths)
    dtype = jnp.result_type(*jax.tree.leaves(as_float_tree(scores)))
    inputs = jax.tree.map(jnp.asarray, inputs)
    batch = batch_size(inputs, "inputs", variable.scores.shape[0])
    real = as_mask(True if where is None else where, (batch,), "where")
    given = (variable.scores, variable.lengths, inputs), real, variable.feasible()
    rows, real, feasible = shard_like(given, given)
    real &= feasible

    # Any filler but a real example could be a point where `fn` is infinite.
    sound = real & ~jnp.isnan(rows[0][:, 0])
    spare, found = lax.stop_gradient(take(rows, jnp.argmax(sound))), jnp.any(sound)
    if axis_name is not None and where is not None:
        spare, found = borrow_if_absent((spare, found), found, axis_name)
    spare = jnp.where(found, spare[0], 0), *spare[1:]
    safe, lengths, inputs = jax.tree.map(
        lambda x, y: jnp.where(expand_like(real, x), x, y), rows, spare
    )
    variable = dataclasses.replace(variable, scores=safe, lengths=lengths)
    return Problem(fn, variable, dtype, inputs, real, key, features, axis_name)
