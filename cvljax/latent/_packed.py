"""The packed loop over a batch's support, and its backward pass.

The loop's length is known only at run time, and JAX cannot reverse such a loop. So the
backward pass runs it again and pulls each chunk back on its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._arrays import expand_like, is_differentiable, take_rows, widen
from cvljax._tracing import Axes, borrow_if_absent, hoist, ordered, vary, varying_axes
from cvljax.latent._reductions import Pairs, Reduction

Carry = TypeVar("Carry")


class _Operands(NamedTuple):
    probs: Array
    outcomes: Array | None
    inputs: list[Array]
    consts: list[Array]


class _Support(NamedTuple):
    positions: Array
    """Flat indices into `probs`, those of the non-zeros first."""
    size: Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """The static half of a call."""

    reduction: Reduction
    fn: Callable[[list[Array], tuple[list[Array], Array]], list[Array]]
    values: list[jax.ShapeDtypeStruct]
    chunk_size: int
    axes: Axes

    def run(self, consts: list[Array], inputs: list[Array], outcomes: Array) -> list[Array]:
        return jax.vmap(self.fn, in_axes=(None, 0))(consts, (inputs, outcomes))


def reduce_support(
    reduction: Reduction,
    fn: Callable[[Any, Array], Any],
    probs: Array,
    outcomes: Array | None,
    inputs: Any,
    chunk_size: int,
) -> Any:
    """Apply `fn` to every pair in the support. Without `outcomes`, a slot is its own outcome."""
    leaves, in_tree = jax.tree.flatten(inputs)

    def flat_fn(args: tuple[list[Array], Array]) -> Any:
        return jax.tree.map(jnp.asarray, fn(jax.tree.unflatten(in_tree, args[0]), args[1]))

    outcome = jnp.zeros((), jnp.int32) if outcomes is None else outcomes[0, 0]
    hoisted = hoist(flat_fn, ([x[0] for x in leaves], outcome), varying_axes(probs))
    values, out_tree = jax.tree.flatten(hoisted.out_shape)
    call = hoisted.call
    plan = _Plan(reduction, lambda *a: jax.tree.leaves(call(*a)), values, chunk_size, hoisted.axes)
    # Cast here, so that gradients are summed over devices once, outside the loop.
    probs, outcomes, leaves = vary((probs, outcomes, leaves), plan.axes)
    consts = [jnp.asarray(c) for c in hoisted.consts]
    results = _reduce(plan, _Operands(probs, outcomes, leaves, consts))
    return jax.tree.unflatten(
        out_tree,
        [r.astype(reduction.dtype(probs, v)) for r, v in zip(results, values, strict=True)],
    )


def _find_support(probs: Array) -> _Support:
    # NaN counts as non-zero, so that it reaches its own example's result.
    live = (probs != 0).ravel()
    rank = jnp.cumsum(live, dtype=jnp.int32)
    positions = jnp.zeros_like(rank).at[jnp.where(live, rank - 1, live.size)]
    return _Support(positions.set(jnp.arange(live.size, dtype=jnp.int32), mode="drop"), rank[-1])


def _for_each_chunk(
    body: Callable[[Pairs, Carry], Carry],
    carry: Carry,
    support: _Support,
    slots: int,
    chunk_size: int,
    count: Array,
) -> Carry:
    """Fold `body` over the first `count` pairs: whole chunks, then quarter chunks."""

    def step(width: int, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        start, carry = state
        index = start + jnp.arange(width, dtype=jnp.int32)
        # Any filler but a real pair could be a point where `fn` is infinite.
        position = support.positions[jnp.clip(index, 0, jnp.maximum(support.size - 1, 0))]
        pairs = Pairs(position // slots, position % slots, index < support.size)
        return start + width, body(pairs, carry)

    quarter = -(-chunk_size // 4)
    state = (jnp.zeros_like(count), carry)
    # Past three quarters, one whole chunk is cheaper than four small ones.
    whole = lambda s: count - s[0] > min(3 * quarter, chunk_size - 1)  # noqa: E731
    state = lax.while_loop(whole, functools.partial(step, chunk_size), state)
    state = lax.while_loop(lambda s: s[0] < count, functools.partial(step, quarter), state)
    return state[1]


def _gather(operands: _Operands, pairs: Pairs) -> tuple[Array, list[Array], Array]:
    at = (pairs.example, pairs.slot)
    outcomes = pairs.slot if operands.outcomes is None else operands.outcomes[at]
    return operands.probs[at], take_rows(operands.inputs, pairs.example), outcomes


def _forward(plan: _Plan, operands: _Operands) -> tuple[list[Array], Any]:
    reduction, probs = plan.reduction, operands.probs
    support = _find_support(probs)

    def body(pairs: Pairs, totals: list[Any]) -> list[Any]:
        p, inputs, outcomes = _gather(operands, pairs)
        values = plan.run(operands.consts, inputs, outcomes)
        return [reduction.add(t, pairs, p, v) for t, v in zip(totals, values, strict=True)]

    totals = vary([reduction.start(probs, value) for value in plan.values], plan.axes)
    totals = _for_each_chunk(body, totals, support, probs.shape[1], plan.chunk_size, support.size)
    results = [reduction.finish(total, probs) for total in totals]
    return results, (operands, support, results)


def _floats(arrays: list[Array]) -> list[Array | None]:
    return [x if is_differentiable(x) else None for x in arrays]


def _merge(floats: list[Array | None], arrays: list[Array]) -> list[Array]:
    return [x if f is None else f for f, x in zip(floats, arrays, strict=True)]


def _backward(plan: _Plan, saved: Any, cotangents: list[Array]) -> tuple[_Operands]:
    operands, support, results = saved
    reduction, consts = plan.reduction, operands.consts
    outputs = [i for i, result in enumerate(results) if is_differentiable(result)]

    # The pullback of a replicated constant sums over devices, so those devices must all
    # take the same number of turns, or they would wait for each other for ever.
    shared = ordered(
        frozenset(a for c in consts if is_differentiable(c) for a in plan.axes - varying_axes(c))
    )
    count = lax.pmax(support.size, shared) if shared else support.size

    def read(pairs: Pairs) -> Any:
        return _gather(operands, pairs), [reduction.gather(results[i], pairs) for i in outputs]

    if shared:
        # A device with no support has no pair of its own to fill those turns with.
        slots, first = operands.probs.shape[1], support.positions[:1]
        own = read(Pairs(first // slots, first % slots, support.size[None] > 0))
        spare = borrow_if_absent(own, support.size > 0, shared)

    def body(pairs: Pairs, grads: Any) -> Any:
        chunk = read(pairs)
        if shared:
            chunk = jax.tree.map(lambda x, y: jnp.where(support.size > 0, x, y), chunk, spare)
        (p, inputs, outcomes), gathered = chunk

        def terms(p: Array, some_inputs: Any, some_consts: Any) -> list[Array]:
            values = plan.run(_merge(some_consts, consts), _merge(some_inputs, inputs), outcomes)
            return [reduction.term(p, values[i], r) for i, r in zip(outputs, gathered, strict=True)]

        _, pull_back = jax.vjp(terms, p, _floats(inputs), _floats(consts))
        seeds = [reduction.gather(cotangents[i], pairs) for i in outputs]
        d_p, d_inputs, d_consts = pull_back(
            [jnp.where(expand_like(pairs.real, seed), seed, 0) for seed in seeds]
        )
        rows = pairs.rows_in(operands.probs)
        return (
            grads[0].at[rows, pairs.slot].set(widen(d_p), mode="drop"),
            jax.tree.map(lambda g, d: g.at[rows].add(widen(d), mode="drop"), grads[1], d_inputs),
            jax.tree.map(lambda g, d: g + widen(d), grads[2], d_consts),
        )

    primals = (operands.probs, _floats(operands.inputs), _floats(consts))
    grads = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), primals)
    grads = _for_each_chunk(body, grads, support, operands.probs.shape[1], plan.chunk_size, count)
    d_probs, d_inputs, d_consts = jax.tree.map(lambda g, x: g.astype(x.dtype), grads, primals)
    return (_Operands(d_probs, None, d_inputs, d_consts),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reduce(plan: _Plan, operands: _Operands) -> list[Array]:
    return _forward(plan, operands)[0]


# The forward rule is the plain loop, which forward mode can differentiate for a Hessian.
_reduce.defvjp(_forward, _backward)
