"""The likeliest outcomes, and one draw that stands for all the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cvljax.latent._variable import Variable
from cvljax.structures import BitVector, Categorical


class Split(NamedTuple):
    best: Array
    """Shape `(batch, k, parts)`. A spare slot repeats the first."""
    used: Array
    other: Array
    """Shape `(batch, parts)`; the likeliest outcome if it has no weight."""
    log_rest: Array
    """The log of its weight, whose mean is the probability of all the others together."""


def split(variable: Variable, k: int, keys: Array) -> Split:
    outcomes, found = variable.structure.top_k(variable.shaped(), k, variable.lengths)
    used, listed = found > -jnp.inf, variable.indicators(outcomes)
    best = jnp.where(used[..., None], listed, listed[:, :1])
    if type(variable.structure) is Categorical:
        other, log_rest = _other_class(variable.scores, best, keys)
    elif variable.independent:
        other, log_rest = _other_bits(variable, best, keys)
    else:
        # A plain draw counts unless it is among the best: unbiased too, if noisier.
        other = variable.sample(keys)
        log_rest = jnp.where(jnp.all(other[:, None] == best, -1).any(-1), -jnp.inf, 0)
    return Split(best, used, jnp.where(log_rest[:, None] > -jnp.inf, other, best[:, 0]), log_rest)


def _other_class(scores: Array, best: Array, keys: Array) -> tuple[Array, Array]:
    rest = jnp.where(jnp.any(best > 0, axis=1), -jnp.inf, jax.nn.log_softmax(scores))
    drawn = Categorical().to_indicators(Categorical().sample(keys, rest), rest)
    return drawn, jax.nn.logsumexp(rest, -1)


def _other_bits(variable: Variable, best: Array, keys: Array) -> tuple[Array, Array]:
    """The other outcomes fall into cells, by where they first leave all of the best.

    Drawing a cell, and then the bits after it, needs no rejection and no subtraction.
    """
    (_, k, width), scores = best.shape, jnp.broadcast_to(variable.scores[:, None], best.shape)

    def log_each(bits: Array) -> Array:
        return BitVector()._log_prob(scores[..., None], bits[..., None], None, best.shape)

    before = jnp.cumsum(log_each(best), -1)[..., :-1]
    cells = jnp.pad(before, ((0, 0), (0, 0), (1, 0))) + log_each(1 - best)
    differs = best[:, :, None] != best[:, None]
    fork = jnp.where(differs.any(-1), differs.argmax(-1), width)[..., None]
    place, earlier = jnp.arange(width)[None], jnp.tri(k, k, -1, bool)[None, ..., None]
    # A cell may hold one of the best, or belong to an earlier one with the same prefix.
    beyond = fork - place[None, None]
    taken = jnp.any((beyond == 0) | (earlier & (beyond > 0)), axis=2)
    cells = jnp.where(taken, -jnp.inf, cells).reshape(best.shape[0], -1)

    first, second = jax.vmap(jax.random.split, out_axes=1)(keys)
    slot, flip = jnp.divmod(Categorical().sample(first, cells)[:, None], width)
    prefix = jnp.take_along_axis(best, slot[..., None], axis=1)[:, 0]
    other = jnp.select([place < flip, place == flip], [prefix, 1 - prefix], variable.sample(second))
    return other, jax.nn.logsumexp(cells, -1)
