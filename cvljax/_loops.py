"""Algorithms that branch on their data, written for one example and run on a batch.

An accelerator runs all examples in step, on whole arrays. A CPU is far quicker taking one
example at a time, and touching only the rows that it needs. `Loops` lets one text do both.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from cvljax._tracing import Axes, vary, varying_axes

T = TypeVar("T")

TILE = 64
"""A length that is worth a vector loop; the compiler unrolls shorter ones into scalar code.

Arrays that `Loops.windows` walks over have a multiple of this many rows.
"""

# XLA hands a reduction this long to a library, which a single kernel cannot call.
_KERNEL_LIMIT = 4096


def _corner(x: Array, index: tuple[ArrayLike, ...]) -> list[Array]:
    # Unsigned indices are cheaper to clamp.
    return [jnp.asarray(i).astype(jnp.uint32) for i in (*index, *[0] * (x.ndim - len(index)))]


def window(x: Array, corner: tuple[ArrayLike, ...], shape: tuple[int, ...]) -> Array:
    """The block of `x` at `corner`, with `shape` along the leading axes."""
    sizes = shape + x.shape[len(shape) :]
    return lax.dynamic_slice(x, _corner(x, corner), sizes)


def at(x: Array, *index: ArrayLike) -> Array:
    """`x[index]`, for indices that are not negative."""
    return window(x, index, (1,) * len(index)).reshape(x.shape[len(index) :])


def put(x: Array, value: ArrayLike, *index: ArrayLike) -> Array:
    """`x` with `value` written from `index` on. Unlike `x.at[]`, it is never a scatter."""
    value = jnp.asarray(value, x.dtype)
    value = value.reshape((1,) * (x.ndim - value.ndim) + value.shape)
    return lax.dynamic_update_slice(x, value, _corner(x, index))


def indices(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def first_true(mask: Array) -> Array:
    """The index of the first true entry, or the last index if there is none."""
    return jnp.min(jnp.where(mask, indices(len(mask)), len(mask) - 1))


def first_max(x: Array) -> tuple[Array, Array]:
    """The maximum and its first index."""
    index = lax.argmax(x, 0, jnp.int32)
    return at(x, index), index


@dataclasses.dataclass(frozen=True)
class Loops:
    """Loops whose carries have the types that `shard_map` demands, in the device's style.

    Examples that run in step go through a body even after their own test has failed, so an inner
    loop must end from such a state too.

    Attributes:
        rows: How many rows of an array to take per turn; `None` for all at once.
        axes: The mesh axes along which the example varies.
    """

    rows: int | None
    axes: Axes

    def repeat(self, test: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
        result: T = lax.while_loop(test, body, vary(start, self.axes))
        return result

    def count(self, low: ArrayLike, high: ArrayLike, body: Callable[[Array, T], T], start: T) -> T:
        """`lax.fori_loop`, with an int32 counter."""
        return self.repeat(
            lambda carry: carry[0] < high,
            lambda carry: (carry[0] + 1, body(*carry)),
            (jnp.asarray(low, jnp.int32), start),
        )[1]

    def only_if(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        """`compute()` if it is needed. It costs nothing when no example needs it."""

        def branch(needed: Array, otherwise: T) -> T:
            result: T = lax.cond(needed, lambda: vary(compute(), self.axes), lambda: otherwise)
            return result

        otherwise = vary(otherwise, self.axes)
        if self.rows == 1:
            return branch(needed, otherwise)
        # Under `vmap` a cond runs both branches, but a loop of no turns runs nothing. The cond
        # inside it keeps XLA from moving the work out of the loop.
        return self.count(0, needed.astype(jnp.int32), lambda i, x: branch(i == 0, x), otherwise)

    def windows(
        self,
        body: Callable[[ArrayLike, int, T], T],
        start: T,
        *,
        used: ArrayLike,
        size: int,
        tiled: bool = False,
    ) -> T:
        """Fold `body(first, length, carry)` over windows that cover the first `used` of `size`."""
        if self.rows is None:
            return body(0, size, start)
        length = TILE if tiled else self.rows
        turns = lax.div(jnp.asarray(used, jnp.int32) + (length - 1), jnp.int32(length))
        return self.count(0, turns, lambda i, carry: body(i * length, length, carry), start)

    def best(
        self, term: Callable[[Array], Array], *, used: ArrayLike, size: int
    ) -> tuple[Array, Array]:
        """The elementwise maximum of `term(i)` over i < `used` <= `size`, and its first i."""
        if self.rows != 1:
            terms = jax.vmap(lambda i: jnp.where(i < used, term(i), -jnp.inf))(indices(size))
            return jnp.max(terms, axis=0), jnp.argmax(terms, axis=0).astype(jnp.int32)

        def improve(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            value = term(i)
            better = value > carry[0]
            return jnp.where(better, value, carry[0]), jnp.where(better, i, carry[1])

        first = term(jnp.int32(0))
        return self.count(1, used, improve, (first, jnp.zeros(first.shape, jnp.int32)))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def flat_batch(fn: Callable[[Any], Any], args: Any, batch: tuple[int, ...]) -> Any:
    """Call `fn`, which takes one batch axis, on `args`, which have the axes `batch`."""
    flat = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), args)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), fn(flat))


def each_example(
    fn: Callable[[Loops, Any], Any], args: Any, batch: tuple[int, ...], *, longest: int | None
) -> Any:
    """Apply `fn(loops, example)` across the leading axes `batch` of every leaf of `args`.

    Args:
        fn: The algorithm.
        args: A pytree of arrays.
        batch: Their shared leading shape.
        longest: The most elements that any reduction in `fn` reads when `loops.rows` is 1. This
            promises that `fn` then has no sort, scatter or matrix product, and closes over no
            tracer. `None` promises nothing, and suits users' code.
    """
    axes = varying_axes(args)
    args = vary(args, axes)
    if not on_cpu():
        return flat_batch(jax.vmap(functools.partial(fn, Loops(None, axes))), args, batch)
    if longest is None or longest >= _KERNEL_LIMIT:
        example = functools.partial(fn, Loops(TILE, axes))
        return flat_batch(lambda flat: lax.map(example, flat), args, batch)
    return flat_batch(_as_kernel(functools.partial(fn, Loops(1, axes))), args, batch)


def _as_kernel(example: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Map `example` over a batch in one compiled function.

    XLA's CPU runtime otherwise dispatches each operation of a loop by itself, which costs more
    than these small operations do. The attributes are XLA's internals; only speed depends on them.
    """
    mapped = jax.jit(lambda args: lax.map(example, args))

    @jax.custom_batching.custom_vmap
    def kernel(args: Any) -> Any:
        return set_xla_metadata(mapped(args), xla_cpu_small_call="true", inlineable="false")

    # Under `vmap` the loops would turn into scatters, so the new axis joins the batch instead.
    def join_axis(size: int, batched: list[Any], args: Any) -> tuple[Any, Any]:
        args = jax.tree.map(
            lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape)), args, batched[0]
        )
        result = flat_batch(kernel, args, jax.tree.leaves(args)[0].shape[:2])
        return result, jax.tree.map(lambda _: True, result)

    kernel.def_vmap(join_axis)
    return kernel
