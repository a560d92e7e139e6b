"""The packed loop over a batch's support, and its backward pass.

The loop's length is known only at run time, and JAX cannot reverse such a loop. So the
backward pass runs it again and pulls each chunk back on its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import expand_like, is_differentiable, static_size, take_rows, widen
from cvljax._core.jaxprs import compiled_once
from cvljax._core.tracing import Axes, borrow_if_absent, hoist, ordered, vary, varying_axes
from cvljax.latent._grouping import (
    Grouped,
    Ungrouped,
    group_size,
    grouping_pays,
    may_deadlock,
    summed_over,
)
from cvljax.latent._reductions import Pairs, Reduction
from cvljax.latent._support import ASSUMED_BATCH, find_support, for_each_chunk
from cvljax.latent._totals import Total


class _Operands(NamedTuple):
    probs: Array
    outcomes: Array | None
    inputs: list[Array]
    consts: list[Array]
    tables: list[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """The static half of a call."""

    reduction: Reduction
    fn: Grouped | Ungrouped
    jaxpr: Any
    values: list[jax.ShapeDtypeStruct]
    chunk_size: int
    axes: Axes

    @property
    def settings(self) -> tuple[Any, ...]:
        return type(self.reduction), type(self.fn), self.chunk_size


def reduce_support(
    reduction: Reduction,
    fn: Callable[[Any, Array], Any],
    probs: Array,
    outcomes: Array | None,
    inputs: Any,
    *,
    classes: int | None,
    chunk_size: int | None,
    group: bool | None,
) -> Any:
    """Apply `fn` to every pair in the support. Without `outcomes`, a slot is its own outcome.

    `classes` counts the outcomes, for the choice of chunks. If `None`, all pairs may differ.
    """
    leaves, in_tree = jax.tree.flatten(inputs)

    def flat_fn(args: tuple[list[Array], Array]) -> Any:
        return jax.tree.map(jnp.asarray, fn(jax.tree.unflatten(in_tree, args[0]), args[1]))

    pair = [x[0] for x in leaves], jnp.zeros((), jnp.int32) if outcomes is None else outcomes[0, 0]
    hoisted = hoist(flat_fn, pair, varying_axes(probs))
    batch = static_size(probs.shape[0], ASSUMED_BATCH)
    classes = classes or batch * probs.shape[1]
    if group is None:
        group = grouping_pays(hoisted, pair, batch, probs.shape[1], classes)
    elif group and may_deadlock(hoisted):
        raise ValueError(
            "With group=True, devices take different branches of fn, so under shard_map it cannot "
            "close over replicated parameters. Cast them first with lax.pcast(..., to='varying')."
        )
    chunk_size = chunk_size or (
        group_size(batch, classes) if group else min(max(4 * batch, 32), 1024)
    )
    chunk_size = min(chunk_size, static_size(probs.shape[0] if group else probs.size, chunk_size))
    values, out_tree = jax.tree.flatten(hoisted.out_shape)
    parts = Grouped(hoisted) if group else Ungrouped(hoisted)
    plan = _Plan(reduction, parts, hoisted.jaxpr, values, chunk_size, hoisted.axes)
    consts = [jnp.asarray(c) for c in hoisted.consts]
    # Cast here, so that gradients are summed over devices once, outside the loop.
    probs, outcomes, leaves = vary((probs, outcomes, leaves), plan.axes)
    results = _reduce(plan, _Operands(probs, outcomes, leaves, consts, parts.tables(consts)))
    return jax.tree.unflatten(
        out_tree,
        [r.astype(reduction.dtype(probs, v)) for r, v in zip(results, values, strict=True)],
    )


def _gather(operands: _Operands, pairs: Pairs) -> tuple[Array, list[Array], Array]:
    at = (pairs.example, pairs.slot)
    outcomes = pairs.slot if operands.outcomes is None else operands.outcomes[at]
    return operands.probs[at], take_rows(operands.inputs, pairs.example), outcomes


def _forward(plan: _Plan, operands: _Operands) -> tuple[list[Array], Any]:
    reduction, probs = plan.reduction, operands.probs
    support = find_support(probs, operands.outcomes, isinstance(plan.fn, Grouped))

    def body(pairs: Pairs, totals: list[Any]) -> list[Any]:
        p, inputs, outcomes = _gather(operands, pairs)
        slices, _ = plan.fn.look_up(operands.consts, operands.tables, outcomes)
        values = plan.fn.run(operands.consts, slices, inputs, outcomes)
        return [reduction.add(t, pairs, p, v) for t, v in zip(totals, values, strict=True)]

    totals = vary([reduction.start(probs, value) for value in plan.values], plan.axes)
    totals = for_each_chunk(body, totals, support, probs.shape[1], plan.chunk_size)
    return [reduction.finish(total, probs) for total in totals], support


def _floats(arrays: list[Array]) -> list[Array | None]:
    return [x if is_differentiable(x) else None for x in arrays]


def _learned(plan: _Plan, consts: list[Array]) -> list[Array | None]:
    """The constants that get a gradient other than through the tables."""
    return [x if used else None for x, used in zip(_floats(consts), plan.fn.used, strict=True)]


def _merge(floats: list[Array | None], arrays: list[Array]) -> list[Array]:
    return [x if f is None else f for f, x in zip(floats, arrays, strict=True)]


def _read(plan: _Plan, operands: _Operands, results: list[Array], pairs: Pairs) -> Any:
    return _gather(operands, pairs), [plan.reduction.gather(result, pairs) for result in results]


def _pull_back(plan: _Plan, operands: _Operands, chunk: Any, seeds: list[Array]) -> Any:
    """A chunk's gradients in its probabilities, inputs, constants and slices, and their indices."""
    (p, inputs, outcomes), results = chunk
    slices, indices = plan.fn.look_up(operands.consts, operands.tables, outcomes)
    outputs = [i for i, result in enumerate(results) if is_differentiable(result)]

    def terms(p: Array, some_inputs: Any, some_consts: Any, slices: Any) -> list[Array]:
        consts = _merge(some_consts, operands.consts)
        values = plan.fn.run(consts, slices, _merge(some_inputs, inputs), outcomes)
        return [plan.reduction.term(p, values[i], results[i]) for i in outputs]

    _, pull_back = jax.vjp(terms, p, _floats(inputs), _learned(plan, operands.consts), slices)
    return pull_back(seeds), indices


def _backward(plan: _Plan, saved: Any, cotangents: list[Array]) -> _Operands:
    operands, support, results = saved
    probs, consts = operands.probs, _learned(plan, operands.consts)
    slots = probs.shape[1]

    # The pullback of a replicated constant sums over devices, so those devices must all
    # run the same number of chunks, or they would wait for each other for ever.
    shared = ordered(summed_over(jax.tree.leaves(consts), plan.axes))
    if shared:
        # A device with no support has no pair of its own to fill those chunks with.
        present, first = jnp.any(support.sizes > 0), support.positions[:1]
        own = _read(plan, operands, results, Pairs(first // slots, first % slots, present[None]))
        spare = borrow_if_absent(own, present, shared)

    def body(pairs: Pairs, grads: Any) -> Any:
        chunk = _read(plan, operands, results, pairs)
        if shared:
            chunk = jax.tree.map(lambda x, y: jnp.where(present, x, y), chunk, spare)
        seeds = [plan.reduction.gather(cotangent, pairs) for cotangent in cotangents]
        seeds = [jnp.where(expand_like(pairs.real, seed), seed, 0) for seed in seeds]
        (d_p, d_inputs, d_consts, d_slices), indices = _pull_back(plan, operands, chunk, seeds)
        rows = pairs.rows_in(probs)
        return (
            grads[0].at[rows, pairs.slot].set(widen(d_p), mode="drop"),
            jax.tree.map(lambda d, total: total.add_at(rows, widen(d)), d_inputs, grads[1]),
            jax.tree.map(lambda d, total: total.add(widen(d)), d_consts, grads[2]),
            plan.fn.add_back(grads[3], d_slices, indices),
        )

    def zeros(x: Array) -> Array:
        return widen(jnp.zeros_like(x))

    def for_const(x: Array) -> Total:
        # Compensating a large table slows every chunk, so it waits for far longer sums.
        slack = 16 if static_size(x.size, 0) > 2**16 else 1
        return Total.start(zeros(x), probs.size // (slack * plan.chunk_size))

    floats = _floats(operands.inputs), consts
    grads = (
        zeros(probs),
        jax.tree.map(lambda x: Total.start(zeros(x), slots), floats[0]),
        jax.tree.map(for_const, consts),
        # Unlike plain zeros, these are mapped wherever their tables are, which Explicit axes need.
        [jnp.where(False, widen(table), 0) for table in operands.tables],
    )
    grads = for_each_chunk(body, grads, support, slots, plan.chunk_size, shared)
    d_inputs, d_consts = jax.tree.map(lambda x, g: g.value.astype(x.dtype), floats, grads[1:3])
    d_tables = jax.tree.map(lambda x, g: g.astype(x.dtype), operands.tables, grads[3])
    return _Operands(grads[0].astype(probs.dtype), None, d_inputs, d_consts, d_tables)


def _forward_rule(plan: _Plan, operands: _Operands) -> tuple[list[Array], Any]:
    loop = functools.partial(_forward, plan)
    results, support = compiled_once(loop, (operands,), lambda: plan.jaxpr, plan.settings)
    return results, (operands, support, results)


def _backward_rule(plan: _Plan, saved: Any, cotangents: list[Array]) -> tuple[_Operands]:
    cotangents = [c for c, r in zip(cotangents, saved[2], strict=True) if is_differentiable(r)]

    # Functions with the same values may have different custom derivatives.
    def one_pair(saved: Any, cotangents: list[Array]) -> Any:
        first = jnp.zeros(1, jnp.int32)
        pair = Pairs(first, first, first == 0)
        seeds = [plan.reduction.gather(cotangent, pair) for cotangent in cotangents]
        return _pull_back(plan, saved[0], _read(plan, saved[0], saved[2], pair), seeds)

    args, loop = (saved, cotangents), functools.partial(_backward, plan)
    return (compiled_once(loop, args, lambda: jax.make_jaxpr(one_pair)(*args), plan.settings),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reduce(plan: _Plan, operands: _Operands) -> list[Array]:
    return _forward_rule(plan, operands)[0]


# The forward rule is the plain loop, which forward mode can differentiate for a Hessian.
_reduce.defvjp(_forward_rule, _backward_rule)
