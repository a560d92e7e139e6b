"""The solution as a function of the scores, with a derivative that needs none of the steps.

Nearby, each factor's solution stays on one face of its polytope, and its derivative projects onto
that face. The marginals lie on all these faces, so theirs projects onto the intersection.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax._core.mixture import Status
from cvljax._core.tracing import keep_rule, vary, varying_axes
from cvljax.factors._admm import Solution
from cvljax.factors._network import Network


def _factors(network: Network, found: Solution, state: Array) -> tuple[Array, list[Array]]:
    """Each slot's value, and the marginals of each block's own parts."""
    givens, inputs = network.scaled(found.penalty), network.to_blocks(state)
    blocks = zip(network.kinds, givens, inputs, found.memories, strict=True)
    z, own = zip(*(kind.near(given, x, memory) for kind, given, x, memory in blocks), strict=True)
    return network.from_blocks(list(z)), list(own)


@jax.custom_jvp
def _solution(network: Network, found: Solution) -> tuple[Array, list[Array]]:
    z, own = _factors(network, found, found.state)
    # The factors' exact zeros and ones hold for the consensus too, once they agree with it.
    linked, agreed = network.linked, (found.status == Status.EXACT.value)[None]
    off, on = (network.totals((linked & x).astype(z.dtype)) > 0 for x in (z <= 0, z >= 1))
    marginals = jnp.where(agreed & (off | on), on, jnp.clip(found.marginals, 0, 1))
    return jnp.where(network.allowed, marginals, 0), own


def solution(network: Network, found: Solution) -> tuple[Array, list[Array]]:
    """The marginals of the variables and of each block's own parts."""
    result: tuple[Array, list[Array]] = keep_rule(_solution)(network, found)
    return result


@_solution.defjvp
def _solution_jvp(primals: Any, tangents: Any) -> Any:
    marginals, own = solution(*primals)
    (network, found), moved = lax.stop_gradient(primals), tangents[0]
    sound = (found.status == Status.EXACT.value) | (found.status == Status.OUT_OF_STEPS.value)
    free = (marginals > 0) & (marginals < 1) & sound[None]
    # Empty arrays stay out, since `shard_map` loses track of their types.
    blocks = [i for i, x in enumerate(own) if x.size]

    def factors(state: Array, scores: list[Array]) -> tuple[Array, list[Array]]:
        given = dict(zip(blocks, scores, strict=True))
        givens = [x._replace(scores=given.get(i, x.scores)) for i, x in enumerate(network.givens)]
        z, parts = _factors(dataclasses.replace(network, givens=givens), found, state)
        return z, [parts[i] for i in blocks]

    def respond(pushes: Any) -> Any:
        """From changes of the scores to those of the marginals. It is symmetric."""
        scores = [network.givens[i].scores for i in blocks]
        (z, parts), pull_back = jax.vjp(factors, found.state, scores)
        still = jax.tree.map(jnp.zeros_like, parts)

        def on_faces(x: Array) -> tuple[Array, list[Array]]:
            slots, own = pull_back((network.copies(x), still))
            return jnp.where(network.linked, network.copies(x) - slots, 0), own

        push = pushes[0]
        if blocks:
            push += network.totals(pull_back((jnp.zeros_like(z), pushes[1]))[0])
        change = _null_part(
            lambda x: jnp.where(free, network.totals(on_faces(x)[0]), 0), jnp.where(free, push, 0)
        )
        scale = found.penalty[None, None]
        return change, [jnp.where(sound[None, None], scale * x, 0) for x in on_faces(change)[1]]

    change, parts = _symmetric(respond, (moved.scores, [moved.givens[i].scores for i in blocks]))
    changed = dict(zip(blocks, parts, strict=True))
    return (marginals, own), (
        change,
        [changed.get(i, jnp.zeros_like(x)) for i, x in enumerate(own)],
    )


def _symmetric(respond: Callable[[Any], Any], pushes: Any) -> Any:
    """`respond`, as an operation that JAX can transpose. It fails unless that takes one array."""
    leaves, tree = jax.tree.flatten(pushes)
    sizes = [math.prod(x.shape[:-1]) for x in leaves]

    def joined(parts: Any) -> Array:
        pairs = zip(jax.tree.leaves(parts), sizes, strict=True)
        return jnp.concatenate([x.reshape(size, x.shape[-1]) for x, size in pairs])

    def apart(flat: Array) -> Any:
        pairs = zip(lax.split(flat, sizes), leaves, strict=True)
        return jax.tree.unflatten(tree, [x.reshape(like.shape) for x, like in pairs])

    solve = lambda _, flat: joined(respond(apart(flat)))  # noqa: E731
    return apart(lax.custom_linear_solve(lambda x: x, joined(pushes), solve, symmetric=True))


def _null_part(product: Callable[[Array], Array], x: Array) -> Array:
    """Each column's projection onto a semidefinite map's null space, by conjugate gradients."""
    unit, eps = jnp.max(jnp.abs(x), axis=0, keepdims=True), epsilon(x.dtype)
    x = x / jnp.where(unit > 0, unit, 1)
    dot = functools.partial(jnp.sum, axis=0, keepdims=True)
    floor, most = (4 * eps) ** 2 * dot(x * x), 4 * len(x) + 64

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, power, open_, turn = carry
        bent = product(direction)
        curvature = dot(direction * bent)
        # A flatter direction is rounding error that lies in the null space.
        open_ &= curvature > 64 * eps * dot(direction * direction)
        rate = jnp.where(open_, power / curvature, 0)
        x, residual = x - rate * direction, residual - rate * bent
        new = dot(residual * residual)
        direction = residual + jnp.where(open_, new / power, 0) * direction
        return x, residual, direction, new, open_ & (new > floor), turn + 1

    residual = product(x)
    power = dot(residual * residual)
    start = x, residual, residual, power, power > floor, jnp.int32(0)
    x, *_, open_, _ = lax.while_loop(
        lambda carry: carry[4].any() & (carry[5] < most), step, vary(start, varying_axes(start))
    )
    return jnp.where(open_, jnp.nan, x * unit)
