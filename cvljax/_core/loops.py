"""Algorithms that branch on their data, written for one example.

An accelerator runs all examples in step, on whole arrays, and waits for the host at each turn of
an open-ended loop. A CPU is far quicker taking one example at a time, and touching only the rows
that it needs. `Loops` lets one text do both, or says which of two texts is wanted.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from cvljax._core.tracing import Axes, vary

T = TypeVar("T")

TILE = 96
"""A length that is worth a vector loop; the compiler unrolls shorter ones into scalar code.

Arrays that `Loops.windows` walks over have a multiple of this many rows.
"""

# XLA hands a reduction this long to a library, which a single kernel cannot call.
_KERNEL_LIMIT = 4096


def _corner(x: Array, index: tuple[ArrayLike, ...]) -> list[Array]:
    # Unsigned indices are cheaper to clamp.
    return [jnp.asarray(i).astype(jnp.uint32) for i in (*index, *[0] * (x.ndim - len(index)))]


def _is_whole(x: Array, corner: tuple[ArrayLike, ...], shape: tuple[int, ...]) -> bool:
    # Under `vmap`, even such a block would be gathered and scattered.
    return shape == x.shape and all(isinstance(i, int) for i in corner)


def window(x: Array, corner: tuple[ArrayLike, ...], shape: tuple[int, ...]) -> Array:
    """The block of `x` at `corner`, with `shape` along the leading axes."""
    sizes = shape + x.shape[len(shape) :]
    if _is_whole(x, corner, sizes):
        return x
    return lax.dynamic_slice(x, _corner(x, corner), sizes)


def at(x: Array, *index: ArrayLike) -> Array:
    """`x[index]`, for indices that are not negative."""
    return window(x, index, (1,) * len(index)).reshape(x.shape[len(index) :])


def put(x: Array, value: ArrayLike, *index: ArrayLike) -> Array:
    """`x` with `value` written from `index` on. Unlike `x.at[]`, it is never a scatter."""
    value = jnp.asarray(value, x.dtype)
    value = value.reshape((1,) * (x.ndim - value.ndim) + value.shape)
    if _is_whole(x, index, value.shape):
        return value
    return lax.dynamic_update_slice(x, value, _corner(x, index))


def gather(x: Array, index: Array) -> Array:
    """`x[index]`, for indices that are in range."""
    return x.at[index.astype(jnp.uint32)].get(mode="promise_in_bounds")


def whole_tiles(size: int) -> int:
    return -(-size // TILE) * TILE


def indices(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def _fold(op: Callable[[Array, Array], Array], start: ArrayLike, arrays: Any, axis: int) -> Any:
    """XLA vectorises a reduction of several arrays, but not a long one of a single array."""
    starts = tuple(np.asarray(start, x.dtype) for x in arrays)
    return lax.reduce(tuple(arrays), starts, lambda a, b: tuple(map(op, a, b)), (axis,))


def _by_halves(op: Callable[[Array, Array], Array], start: ArrayLike, x: Array) -> Array:
    half, odd = divmod(len(x), 2)
    parts = (x,) if odd or half <= 16 else (x[:half], x[half:])
    result: Array = functools.reduce(op, _fold(op, start, parts, 0))
    return result


def sums(*arrays: Array, axis: int = 0) -> tuple[Array, ...]:
    """Several sums in one pass."""
    return tuple(_fold(lax.add, 0, arrays, axis))


def total(x: Array) -> Array:
    return _by_halves(lax.add, 0, x)


def first_true(mask: Array, otherwise: int | None = None) -> Array:
    """The index of the first true entry. If there is none, `otherwise` or the last index."""
    otherwise = len(mask) - 1 if otherwise is None else otherwise
    return _by_halves(lax.min, otherwise, jnp.where(mask, indices(len(mask)), otherwise))


def larger(a: Array, b: Array) -> Array:
    """The maximum in one instruction. `jnp.maximum` takes four, to pass a NaN on."""
    return lax.select(a > b, a, b)


def first_max(x: Array) -> tuple[Array, Array]:
    """The maximum and its first index."""
    index = lax.argmax(x, 0, jnp.int32)
    return at(x, index), index


def _select(test: Array, new: T, old: T) -> T:
    chosen: T = jax.tree.map(functools.partial(jnp.where, test), new, old)
    return chosen


def first_maxima(x: Array, axis: int) -> tuple[Array, Array]:
    """`first_max` along an axis in one pass, for an `x` with no NaN."""

    def keep(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        stays = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
        return lax.select(stays, a[0], b[0]), lax.select(stays, a[1], b[1])

    start = np.asarray(-np.inf, x.dtype), np.int32(x.shape[axis] - 1)
    places = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    found: tuple[Array, Array] = lax.reduce((x, places), start, keep, (axis,))
    return found


@jax.custom_batching.custom_vmap
def largest_in_batch(x: Array) -> Array:
    """`x`, or under `vmap` the largest of all examples', so that they all take one branch."""
    return x


@largest_in_batch.def_vmap
def _largest_of_all(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return largest_in_batch(_fold(lax.max, 0, [x], 0)[0] if batched[0] else x), False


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

    @property
    def in_step(self) -> bool:
        """Whether this is an accelerator, which wants few, wide steps."""
        return self.rows is None

    def repeat(self, test: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
        result: T = lax.while_loop(test, body, vary(start, self.axes))
        return result

    def settle(self, step: Callable[[T], tuple[T, Array]], start: T, unroll: int = 1) -> T:
        """Repeat `step` while it asks for more. Further steps must then change nothing that counts.

        Examples that run in step need no masks for that, and wait once for `unroll` steps.
        """

        def turn(carry: tuple[T, Array]) -> tuple[T, Array]:
            for _ in range(unroll):
                carry = step(carry[0])
            return carry[0], largest_in_batch(carry[1])

        return self.repeat(lambda carry: carry[1], turn, (start, jnp.array(True)))[0]

    def count(self, low: ArrayLike, high: ArrayLike, body: Callable[[Array, T], T], start: T) -> T:
        """`lax.fori_loop`, with an int32 counter."""
        return self.repeat(
            lambda carry: carry[0] < high,
            lambda carry: (carry[0] + 1, body(*carry)),
            (jnp.asarray(low, jnp.int32), start),
        )[1]

    def up_to(self, low: int, high: Array, most: int, body: Callable[[Array, T], T], start: T) -> T:
        """`count`, for a `high` of at most `most`. A loop of known length needs no host."""
        if not self.in_step:
            return self.count(low, high, body, start)

        def turn(carry: T, i: Array) -> tuple[T, None]:
            return _select(i < high, body(i, carry), carry), None

        result: T = lax.scan(turn, vary(start, self.axes), indices(most)[low:])[0]
        return result

    def where(self, mask: Array, body: Callable[[Array, T], T], start: T) -> T:
        """Fold `body(index, carry)` over the true entries of `mask`."""
        index = indices(len(mask))

        def after(last: ArrayLike) -> Array:
            return first_true(mask & (index > last), len(mask))

        return self.repeat(
            lambda carry: carry[0] < len(mask),
            lambda carry: (after(carry[0]), body(*carry)),
            (after(-1), start),
        )[1]

    def only_if(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        """`compute()` if it is needed. It costs nothing when no example needs it."""
        otherwise = vary(otherwise, self.axes)

        def computed() -> Any:
            value = _select(needed, compute(), otherwise) if self.in_step else compute()
            return vary(value, self.axes)

        # With a test for each example, a cond would run both branches.
        anywhere = largest_in_batch(needed) if self.in_step else needed
        result: T = lax.cond(anywhere, computed, lambda: otherwise)
        return result

    def put(self, x: Array, row: ArrayLike, index: Array) -> Array:
        """`put` for one row. Under `vmap` a choice fuses with its neighbours, unlike a scatter."""
        if not self.in_step:
            return put(x, row, index)
        here = lax.broadcasted_iota(jnp.int32, x.shape, 0) == index
        return jnp.where(here, jnp.broadcast_to(jnp.asarray(row, x.dtype), x.shape), x)

    def fused(
        self, fn: Callable[["Loops", Any], T], args: Any, longest: int, *, in_place: bool = False
    ) -> T:
        """`fn(loops, args)` as one kernel, in an algorithm that cannot be one as a whole.

        `fn` and `longest` make the promise that `each_example` describes. `in_place` promises that
        `fn` updates and returns every matrix in `args`, which then need not be copied.
        """
        if self.rows != TILE or not fits_a_kernel(longest):
            return fn(self, args)
        result: T = call_kernel(functools.partial(fn, Loops(1, self.axes)), args, in_place)
        return result

    def windows(
        self,
        body: Callable[[ArrayLike, int, T], T],
        start: T,
        *,
        used: ArrayLike,
        size: int,
        least: int = 1,
    ) -> T:
        """Fold `body(first, length, carry)` over windows that cover the first `used` of `size`.

        Each is at least `least` long, which must divide `TILE`.
        """
        if self.rows is None:
            return body(0, size, start)
        length = max(least, self.rows)
        turns = lax.div(jnp.asarray(used, jnp.int32) + (length - 1), jnp.int32(length))
        return self.count(0, turns, lambda i, carry: body(i * length, length, carry), start)

    def each_row(self, body: Callable[[ArrayLike, int, T], T], start: T, size: int) -> T:
        """`windows` for a table of any size. A kernel would compile a copy of `body` per row."""
        if self.rows != 1:
            return body(0, size, start)
        return self.count(0, size, lambda row, carry: body(row, 1, carry), start)

    def first_max(self, x: Array) -> tuple[Array, Array]:
        """The maximum and its first index, for an `x` with no NaN."""
        if self.rows != 1:
            return first_max(x)

        # A kernel reduces in order, so it needs no rule for ties.
        def keep(old: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Array, Array]:
            return larger(new[0], old[0]), lax.select(new[0] > old[0], new[1], old[1])

        start = np.asarray(-np.inf, x.dtype), np.int32(0)
        found: tuple[Array, Array] = lax.reduce((x, indices(len(x))), start, keep, (0,))
        return found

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


def flat_batch(fn: Callable[[Any], Any], args: Any, batch: tuple[int, ...]) -> Any:
    """Call `fn`, which takes one batch axis, on `args`, which have the axes `batch`."""
    flat = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), args)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), fn(flat))


def fits_a_kernel(longest: int) -> bool:
    return longest < _KERNEL_LIMIT and os.environ.get("CVLJAX_CPU_KERNELS") != "0"


def call_kernel(fn: Callable[[Any], Any], args: Any, in_place: bool = False) -> Any:
    """`fn(args)` as one compiled function.

    XLA's CPU runtime otherwise dispatches each operation of a loop by itself, which costs more
    than these small operations do. The attributes are XLA's internals; only speed depends on them.
    """

    def using_all(args: Any) -> Any:
        # XLA aborts the process if it finds that a kernel ignores one of its arguments.
        read = [x for x in jax.tree.leaves(args) if x.ndim < 2 or not in_place]
        return fn(args), sum(x.ravel()[0].astype(jnp.float32) for x in read)

    if not all(x.size for x in jax.tree.leaves(args)):
        return fn(args)
    # A constant would be folded into the kernel, which would then ignore that argument.
    result = jax.jit(using_all)(lax.optimization_barrier(args))
    result = set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(result)[0]
