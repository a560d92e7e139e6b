"""Running an algorithm for one example on a batch, in the way that suits the platform."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.loops import TILE, Loops, call_kernel, fits_a_kernel, flat_batch, gather, window
from cvljax._core.platforms import by_platform
from cvljax._core.tracing import Axes, hoist, vary, varying_axes

# The scratch of a group of examples. A smaller group saves memory, and launches more kernels.
_GROUP_BYTES = 2**28


class Trial(NamedTuple):
    """An algorithm in less space."""

    fn: Callable[[Loops, Any, Array], tuple[Any, Array]]
    """Takes an example and its scratch, and gives a result and whether that stands."""
    scratch: jax.ShapeDtypeStruct


def each_example(
    fn: Callable[..., Any],
    args: Any,
    batch: tuple[int, ...],
    *,
    longest: int | None,
    scratch: jax.ShapeDtypeStruct | None = None,
    trial: Trial | None = None,
) -> Any:
    """Apply `fn(loops, example)` across the leading axes `batch` of every leaf of `args`.

    Args:
        fn: The algorithm.
        args: A pytree of arrays.
        batch: Their shared leading shape.
        longest: The most elements that any reduction in `fn` reads when `loops.rows` is 1. This
            promises that `fn` then has no sort, scatter or matrix product, and closes over no
            tracer. `None` promises nothing, and suits users' code.
        scratch: Describes a square matrix that is too large to clear for every example. `fn` takes
            it as a third argument, and returns it after its result. Where rows are read one at a
            time, it has a spare row, and holds whatever the last example left.
        trial: Examples that run in step all take it, and only those that fail it get `scratch`,
            a group at a time.
    """
    axes = varying_axes(args)

    def on_cpu(args: Any) -> Any:
        if longest is not None and fits_a_kernel(longest):
            return call_kernel(functools.partial(_in_turn, fn, Loops(1, axes), scratch), args)
        # `vmap` must repeat this, or it would put scatters into the kernels inside.
        hoisted = hoist(functools.partial(_in_turn, fn, Loops(TILE, axes), scratch), args)
        return jax.custom_batching.sequential_vmap(hoisted.call)(hoisted.consts, args)

    in_step = functools.partial(_in_step, fn, axes, scratch, trial)
    return flat_batch(functools.partial(by_platform, on_cpu, in_step), vary(args, axes), batch)


def _in_turn(fn: Callable[..., Any], loops: Loops, scratch: Any, args: Any) -> Any:
    if scratch is None:
        return lax.map(functools.partial(fn, loops), args)

    def blank() -> Any:
        rows, columns = scratch.shape
        return vary(jnp.zeros((rows + 1, columns), scratch.dtype), loops.axes)

    if loops.rows == 1:
        return lax.scan(lambda left, one: fn(loops, one, left)[::-1], blank(), args)[1]
    return lax.map(lambda one: fn(loops, one, blank())[0], args)


def _in_step(fn: Callable[..., Any], axes: Axes, scratch: Any, trial: Any, args: Any) -> Any:
    loops = Loops(None, axes)

    def blank(like: jax.ShapeDtypeStruct) -> Any:
        return vary(jnp.zeros(like.shape, like.dtype), axes)

    @jax.vmap
    def in_full(one: Any) -> Any:
        return fn(loops, one) if scratch is None else fn(loops, one, blank(scratch))[0]

    if trial is None:
        return in_full(args)
    results, stands = jax.vmap(lambda one: trial.fn(loops, one, blank(trial.scratch)))(args)
    if not stands.size:
        return results
    fitting = _GROUP_BYTES // (math.prod(scratch.shape) * scratch.dtype.itemsize)
    size, order = jax.core.min_dim(stands.size, max(fitting, 1)), jnp.argsort(stands)

    def again(turn: Array, results: Any) -> Any:
        group = window(order, (turn * size,), (size,))
        found = in_full(jax.tree.map(lambda x: gather(x, group), args))
        # Examples that only fill up the group keep their results, whoever shares their batch.
        places = jnp.where(gather(stands, group), stands.size, group)
        return jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), results, found)

    return loops.count(0, -(-jnp.sum(~stands) // size), again, results)
