"""Batches that are sharded on a mesh with Explicit axes.

There an array's sharding is part of its type, and JAX refuses a loop, a gather or a `vmap` whose
types do not settle where the result lives. Nothing here has any effect on other arrays.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, reshard, use_abstract_mesh

from cvljax._core.arrays import take_rows
from cvljax._core.tracing import hoist


def _sharded(tree: Any) -> list[Array]:
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, Array)]
    return [x for x in arrays if any(jax.typeof(x).sharding.spec)]


def _leading(tree: Any, rank: int) -> NamedSharding:
    """How the first leaf that is split along its leading `rank` axes splits them, if one is."""
    shardings = [jax.typeof(x).sharding for x in _sharded(tree)]
    found = max(shardings, key=lambda sharding: any(sharding.spec[:rank]))
    return NamedSharding(found.mesh, PartitionSpec(*found.spec[:rank]))


# A type names no devices, so outside `jax.set_mesh` an argument must bring them along.
@functools.partial(jax.jit, static_argnums=2, keep_unused=True)
def _move(tree: Any, on_mesh: Array, sharding: NamedSharding) -> Any:
    return reshard(tree, sharding)


def shard_like(tree: Any, examples: Any, rank: int = 1) -> Any:
    """`tree`, with the leading `rank` axes of every leaf split like those of `examples`."""
    sharded = _sharded(examples)
    if not sharded:
        return tree
    return _move(tree, lax.stop_gradient(sharded[0]), _leading(sharded, rank))


def replicate(tree: Any) -> Any:
    """`tree`, with a whole copy of each leaf on every device."""
    return shard_like(tree, tree, rank=0)


def take(tree: Any, index: Array) -> Any:
    """The rows of every leaf at `index`, from whichever device has them; sharded like `index`."""
    if not _sharded((tree, index)):
        return take_rows(tree, index)
    if index.ndim == 0:  # That would be a slice, which JAX refuses on a sharded axis.
        return take_rows(take(tree, index[None]), 0)
    spec = jax.typeof(index).sharding.spec
    sharding = NamedSharding(_leading((tree, index), 0).mesh, spec)
    return jax.tree.map(lambda x: jnp.asarray(x).at[index].get(out_sharding=sharding), tree)


def over_shards(fn: Callable[[Any], Any], args: Any, batch_shape: tuple[int, ...]) -> Any:
    """`fn(args)`, with each device working on its own examples.

    Args:
        fn: Treats examples separately, and reads the batch's shape from its argument. JAX does
            not let it close over an array that lives on the mesh; `over_slices` does.
        args: A pytree of arrays. Those that are sharded otherwise, or not at all, are moved.
        batch_shape: The leading shape of every leaf of `args` and of the result.
    """
    if not _sharded(args):
        return fn(args)
    sharding: Any = _leading(args, len(batch_shape))
    mesh, spec = sharding.mesh, sharding.spec
    mapped = jax.shard_map(
        fn, mesh=mesh, in_specs=(spec,), out_specs=spec, axis_names=set(mesh.explicit_axes)
    )
    # Outside `jit`, `shard_map` compiles every operation by itself.
    return jax.jit(lambda args: mapped(reshard(args, sharding)))(args)


def over_slices(fn: Callable[[Any], Any], args: Any) -> Any:
    """`over_shards` for one batch axis, and an `fn` that may close over arrays on the mesh.

    It is a `vmap` over the devices' slices of the batch, so their loops run in step. Where JAX
    cannot type that, every device works on the whole batch.
    """
    if not _sharded(args):
        return fn(args)
    sharding, size = _leading(args, 1), len(jax.tree.leaves(args)[0])
    count = size // sharding.shard_shape((size,))[0]

    def split(x: Array) -> Array:
        shape = (count, size // count, *x.shape[1:])
        return lax.reshape(reshard(x, sharding), shape, out_sharding=sharding)

    def join(x: Array) -> Array:
        shape = (math.prod(x.shape[:2]), *x.shape[2:])
        return lax.reshape(reshard(x, sharding), shape, out_sharding=sharding)

    def copies(x: Array) -> Array:
        shape = (count, *jnp.shape(x))
        axes = range(1, len(shape))
        return lax.broadcast_in_dim(replicate(x), shape, axes, out_sharding=sharding)

    def mapped(args: Any) -> Any:
        slices = jax.tree.map(split, args)
        own = hoist(fn, take(slices, jnp.int32(0)))
        try:
            # JAX types `table[index]` only if the table has the sharded axis too.
            return jax.tree.map(join, jax.vmap(own.call)(list(map(copies, own.consts)), slices))
        except Exception:  # `fn` itself has just been traced, and JAX has no one class for these.
            return reshard(fn(replicate(args)), sharding)

    with use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.jit(mapped)(args)
