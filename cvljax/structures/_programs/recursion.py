"""What a dynamic program is written with, and one pass over such a program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Program = Callable[["Recursion", Any], Array]
"""From one example's scores to the total over its outcomes."""

Tape = list[Any]
"""An entry for each `choose`, in order. That for a `scan` is its steps' tapes, stacked."""

Rule = Callable[[Array, Any], tuple[Array, Any]]
"""From alternatives along axis 0 and a tape's entry, to their total and another tape's entry."""


class Recursion:
    """The first argument of a [dynamic program](../structures.md#a-dynamic-program).

    The program adds scores with `+`, and calls `choose` wherever an outcome has alternatives.
    """

    _rule: Rule
    _given: Any
    _made: Tape

    def choose(self, alternatives: Array, axis: int = 0) -> Array:
        """The total over the alternatives along `axis`, as their maximum or `logsumexp` would be.

        An alternative that does not exist scores `-inf`.
        """
        stacked = jnp.moveaxis(jnp.asarray(alternatives), axis, 0)
        total, entry = self._rule(stacked, next(self._given, None))
        self._made.append(entry)
        return total

    def either(self, first: Array, second: Array) -> Array:
        """`choose` between two arrays, entry by entry."""
        return self.choose(jnp.stack(jnp.broadcast_arrays(first, second)))

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], start: Any, xs: Any) -> Any:
        """`jax.lax.scan`, for a `step` that calls `choose`. No other loop or `vmap` may do so."""

        def turn(carry: Any, inputs: tuple[Any, Tape | None]) -> tuple[Any, Any]:
            (carry, y), made = self._with_tape(inputs[1], step, carry, inputs[0])
            return carry, (y, made)

        carry, (ys, made) = lax.scan(turn, start, (xs, next(self._given, None)))
        self._made.append(made)
        return carry, ys

    def _with_tape(
        self, given: Tape | None, fn: Callable[..., Any], *args: Any
    ) -> tuple[Any, Tape]:
        outer, made = (self._given, self._made), Tape()
        self._given, self._made = iter(given or ()), made
        result = fn(*args)
        self._given, self._made = outer
        return result, made


def run(program: Program, scores: Any, rule: Rule, tape: Tape | None = None) -> tuple[Array, Tape]:
    """The total, with `rule` at every choice, and the tape of what that returned."""
    recursion = Recursion()
    recursion._rule, recursion._given, recursion._made = rule, None, []
    total, made = recursion._with_tape(tape, program, recursion, scores)
    if jnp.shape(total) != ():
        raise ValueError(f"it must return one number, not an array of shape {jnp.shape(total)}")
    try:
        return total, jax.tree.map(jnp.copy, made)
    except jax.errors.UnexpectedTracerError:
        raise ValueError(
            "it calls choose within a JAX loop, vmap or jit. Loop with its first argument's scan"
        ) from None
