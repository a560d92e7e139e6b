"""Factors of one kind and size, whose own problems are solved together.

Arrays over a block are `(width, factors, batch)`. With the batch last, moving a variable's values
between the graph and its factors copies a row, and sums within a factor are vector operations.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import epsilon
from cvljax._core.loops import sums
from cvljax._core.tracing import vary, varying_axes

_MOST_ROUNDS = 64
COARSEST = 1e-3
"""The most that rounding may excuse in a solution that counts as exact."""


class Given(NamedTuple):
    """What a block's problems depend on, besides the scores of its variables."""

    settings: Any
    """They have no gradient. Each leaf ends with the axes `(factors, batch)`."""
    scores: Array
    """Shape `(parts, factors, batch)`: those of the factors' own parts, which have no penalty."""


class Kind(abc.ABC):
    """Each factor maximises `<x, z> - |z|^2 / 2` plus its own parts' scores, over its polytope.

    An entry of x that is infinite holds its z at 0 or 1.
    """

    @abc.abstractmethod
    def start(self, given: Given, x: Array) -> tuple[Any, Array, Array]:
        """A first memory; and which factors have no solution, and which a bad score."""

    @abc.abstractmethod
    def solve(self, given: Given, x: Array, memory: Any, wanted: Array) -> tuple[Array, Any, Array]:
        """z, the next memory, and where z is exact. Only the `wanted` examples count."""

    @abc.abstractmethod
    def near(self, given: Given, x: Array, memory: Any) -> tuple[Array, Array]:
        """z and the own parts' marginals, with their derivatives, where `solve` has just been."""

    def implied(self, given: Given, z: Array) -> Array:
        """The own parts' indicators, for those of the variables."""
        return given.scores


def _clip(x: Array) -> Array:
    # Unlike `clip`, this gives a value at either end no gradient.
    return jnp.where((x > 0) & (x < 1), x, x >= 1)


class Bounds(NamedTuple):
    """`least <= sum(costs * z) <= most`. With no costs, each is 1."""

    least: Array
    most: Array
    costs: Array | None


def _costs(given: Given, x: Array) -> Array:
    costs = given.settings.costs
    return jnp.ones((1, 1, 1), x.dtype) if costs is None else costs


@dataclasses.dataclass(frozen=True)
class Linear(Kind):
    """The solution is `clip(x - price * costs)`, and the memory is that price."""

    weighted: bool

    def start(self, given: Given, x: Array) -> tuple[Array, Array, Array]:
        (least, most, _), costs = given.settings, _costs(given, x)
        forced, possible = sums(costs * (x == jnp.inf), costs * (x > -jnp.inf))
        bad = jnp.isnan(most) | ~jnp.all((costs >= 0) & (costs < jnp.inf), axis=0)
        return jnp.zeros_like(x[0]), (forced > most) | (possible < least), bad

    def solve(
        self, given: Given, x: Array, memory: Array, wanted: Array
    ) -> tuple[Array, Array, Array]:
        (least, most, _), costs = given.settings, _costs(given, x)
        unpriced = jnp.sum(costs * _clip(x), axis=0)
        total = jnp.clip(unpriced, least, most)
        # Beyond these prices every entry is at an end.
        movable = jnp.isfinite(x) & (costs > 0)
        reach = jnp.max(jnp.where(movable, (jnp.abs(x) + 1) / costs, 0), axis=0)
        low, high = jnp.where(unpriced < least, -reach, 0), jnp.where(unpriced > most, reach, 0)

        def newton(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            price, low, high, open_, rounds = carry
            moved = x - price[None] * costs
            inside = (moved > 0) & (moved < 1)
            spent, slope = sums(costs * _clip(moved), jnp.where(inside, costs * costs, 0))
            excess = spent - total
            low, high = jnp.where(excess > 0, price, low), jnp.where(excess < 0, price, high)
            step, middle = price + excess / slope, (low + high) / 2
            noise = 2 * epsilon(x.dtype) * (total + slope * jnp.abs(price))
            open_ &= (jnp.abs(excess) > noise) & (low < middle) & (middle < high)
            following = jnp.where((low < step) & (step < high), step, middle)
            return jnp.where(open_, following, price), low, high, open_, rounds + 1

        start = jnp.clip(memory, low, high), low, high, (low < high) & wanted[None], jnp.int32(0)
        price, _, _, open_, _ = lax.while_loop(
            lambda carry: carry[3].any() & (carry[4] < _MOST_ROUNDS),
            newton,
            vary(start, varying_axes(start)),
        )
        z = _clip(x - price[None] * costs)
        spent, size = sums(costs * z, costs * jnp.ceil(z))
        return z, price, ~open_ & (jnp.abs(spent - total) <= COARSEST * size)

    def near(self, given: Given, x: Array, memory: Array) -> tuple[Array, Array]:
        costs = _costs(given, x)
        z = _clip(x - memory[None] * costs)
        normal = lax.stop_gradient(jnp.where((z > 0) & (z < 1), costs, 0))
        change, size = jnp.sum(normal * (z - lax.stop_gradient(z)), 0), jnp.sum(normal**2, 0)
        binds = (size > 0) & ((memory != 0) | (given.settings.least == given.settings.most))
        return z - normal * (binds * change / jnp.where(binds, size, 1))[None], given.scores


@dataclasses.dataclass(frozen=True)
class Pairwise(Kind):
    """Two variables, and a part for both being on (Martins et al., 2015, section 4.2)."""

    def start(self, given: Given, x: Array) -> tuple[Any, Array, Array]:
        (bonus,) = given.scores
        return (), (bonus == -jnp.inf) & jnp.all(x == jnp.inf, axis=0), ~(bonus < jnp.inf)

    def solve(self, given: Given, x: Array, memory: Any, wanted: Array) -> tuple[Array, Any, Array]:
        return self.near(given, x, memory)[0], (), jnp.ones(x.shape[1:], bool)

    def near(self, given: Given, x: Array, memory: Any) -> tuple[Array, Array]:
        bonus, other = given.scores, x[::-1]
        # Both are on as often as they can be, or as seldom.
        together = _clip(
            jnp.select(
                [x > other + bonus, other > x + bonus], [x, x + bonus], (x + other + bonus) / 2
            )
        )
        room, overlap = _clip(x).sum(0)[None] <= 1, _clip(x + bonus).sum(0)[None] > 1
        apart = _clip(jnp.where(room, x, jnp.where(overlap, x + bonus, (x - other + 1) / 2)))
        both = jnp.where(
            bonus >= 0,
            jnp.where(x[:1] > x[1:], together[1:], together[:1]),
            jnp.where(overlap, apart.sum(0)[None] - 1, 0),
        )
        return jnp.where(bonus >= 0, together, apart), both

    def implied(self, given: Given, z: Array) -> Array:
        return z[:1] * z[1:]


@jax.custom_jvp
def constant(x: Array) -> Array:
    """`x`, whose derivative is an error, since a zero would pass for the true one."""
    return x


@constant.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError("A factor's budget and costs have no gradient. Use jax.lax.stop_gradient.")
