"""Every operation on one example, from a dynamic program.

A forward pass notes an alternative at each choice: the best, or a random one. With those fixed the
program is the sum of one outcome's scores, so its gradient is that outcome's indicators.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from cvljax._core.loops import at, first_max, first_maxima, indices, larger, put
from cvljax._core.tracing import vary, varying_axes
from cvljax.structures._log_space import finite_or_zero, log_sum
from cvljax.structures._programs.recursion import Program, Tape, run


def log_partition(program: Program, scores: Any) -> Array:
    """Its gradient is the marginals, or zero if there is no outcome."""
    total, _ = run(program, scores, lambda x, _: (log_sum(x), None))
    return jnp.where(total == -jnp.inf, -jnp.inf, total)


def _first_best(x: Array) -> tuple[Array, Array]:
    if len(x) > 3:
        return first_maxima(x, 0)
    # So few are quicker without a reduction.
    top, index = x[0], jnp.zeros(x.shape[1:], jnp.int32)
    for i in range(1, len(x)):
        top, index = larger(x[i], top), jnp.where(x[i] > top, i, index)
    return top, index


def best(program: Program, scores: Any) -> tuple[Any, Array]:
    """The best outcome's indicators, and its score. If that is -inf, they mean nothing."""
    total, choices = run(program, scores, lambda x, _: _first_best(x))
    return _follow(program, scores, choices)[0], total


def sample(program: Program, scores: Any, key: Array) -> tuple[Any, Array]:
    """The indicators of a draw, and the log-partition."""

    def draw(x: Array, uniform: Array) -> tuple[Array, Array]:
        total = log_sum(x)
        shares = jnp.exp(x - finite_or_zero(total)[None])
        ends = lax.associative_scan(jnp.add, shares)
        # Should rounding leave the draw beyond them all, the likeliest one takes it.
        reached = (ends > (uniform * ends[-1])[None]) & (shares > 0)
        return total, _first_best(jnp.where(reached, 2, shares))[1]

    shapes = jax.eval_shape(lambda: run(program, scores, lambda x, _: (x[0], x[0]))[1])
    dtype = jnp.result_type(*jax.tree.leaves(scores))
    uniforms = jax.random.uniform(key, (_size(shapes),), dtype)
    total, choices = run(program, scores, draw, _cut(uniforms, shapes))
    return _follow(program, scores, choices)[0], total


class _Ranking(NamedTuple):
    choices: Tape
    """Those of each outcome so far, after a first row that holds the best ones."""
    scores: Array
    """Entry (r, j) is the j-th best outcome that differs from row r by one more choice."""
    nodes: Array
    options: Array


def k_best(program: Program, scores: Any, k: int) -> tuple[Any, Array]:
    """The indicators of the k best outcomes, and their scores.

    An outcome is a list of departures from the best choices, last node first. Its score is the best
    one less their regrets, so one forward pass is enough to rank them all (Eppstein, 1998).
    """

    def note(x: Array, _: None) -> tuple[Array, Array]:
        total = jnp.max(x, axis=0)
        return total, jnp.moveaxis(x - finite_or_zero(total)[None], 0, -1)

    total, regrets = run(program, scores, note)
    first = jax.tree.map(lambda x: lax.argmax(x, x.ndim - 1, jnp.int32), regrets)
    nodes = _cut(indices(_size(first)), first)
    options = jax.tree.map(lambda x: lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1), regrets)
    owners = jax.tree.map(lambda n, x: jnp.broadcast_to(n[..., None], x.shape), nodes, regrets)

    def flat(tape: Tape, filler: Array) -> Array:
        return jnp.concatenate([ravel_pytree(tape)[0].astype(filler.dtype), jnp.full(k, filler)])

    owner, option = (flat(x, jnp.int32(0)) for x in (owners, options))

    def find(old: _Ranking, row: Array) -> tuple[_Ranking, tuple[Any, Array]]:
        score, slot = first_max(old.scores)
        node, taken = at(old.nodes, slot), at(old.options, slot)
        choices = jax.tree.map(
            lambda n, x: jnp.where(n == node, taken, at(x, slot // k)), nodes, old.choices
        )
        indicators, visits = _follow(program, scores, choices)

        def departures(regret: Array, n: Array, visited: Array, own: Array, each: Array) -> Array:
            open_ = ((visited > 0) & (n < node))[..., None] & (each != own[..., None])
            return jnp.where(open_, regret, -jnp.inf)

        losses = jax.tree.map(departures, regrets, nodes, visits, choices, options)
        least, where = lax.top_k(flat(losses, jnp.array(-jnp.inf, total.dtype)), k)
        new = _Ranking(
            jax.tree.map(lambda x, own: put(x, own, row), old.choices, choices),
            put(put(old.scores, -jnp.inf, slot), score + least, row * k),
            put(old.nodes, owner[where], row * k),
            put(old.options, option[where], row * k),
        )
        return new, (indicators, score)

    slots = indices((k + 1) * k)
    start = _Ranking(
        jax.tree.map(lambda x: jnp.broadcast_to(x, (k + 1, *x.shape)), first),
        jnp.where(slots == 0, total, -jnp.inf),
        jnp.full_like(slots, _size(first)),
        jnp.zeros_like(slots),
    )
    found: tuple[Any, Array] = lax.scan(find, vary(start, varying_axes(total)), indices(k) + 1)[1]
    return found


def _follow(program: Program, scores: Any, choices: Tape) -> tuple[Any, Tape]:
    """The indicators of the outcome that these choices make, and of the choices that it meets."""

    def take(x: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        taken = lax.broadcasted_iota(jnp.int32, x.shape, 0) == entry[0][None]
        return jnp.sum(jnp.where(taken, x, 0), axis=0) + entry[1], None

    def score(scores: Any, marks: Tape) -> Array:
        return run(program, scores, take, jax.tree.map(lambda *x: x, choices, marks))[0]

    dtype = jnp.result_type(*jax.tree.leaves(scores))
    marks = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), choices)
    found: tuple[Any, Tape] = jax.grad(score, (0, 1))(
        *vary((scores, marks), varying_axes((scores, choices)))
    )
    return found


def _size(tape: Any, leading: int = 0) -> int:
    return sum(math.prod(x.shape[leading:]) for x in jax.tree.leaves(tape))


def _cut(flat: Array, like: Tape) -> Tape:
    """The last axis of `flat` as a tape, in the order in which a program meets its choices."""
    tape, start, leading = Tape(), 0, flat.ndim - 1
    for entry in like:
        size = _size(entry, leading)
        part, start = flat[..., start : start + size], start + size
        if not isinstance(entry, list):
            tape.append(part.reshape(entry.shape))
        elif leaves := jax.tree.leaves(entry):
            steps = leaves[0].shape[: leading + 1]
            tape.append(_cut(part.reshape(*steps, _size(entry, leading + 1)), entry))
        else:
            tape.append(entry)
    return tape
