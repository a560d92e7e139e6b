"""The three ways to combine a packed loop's values. Each acts on one leaf of the output."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import expand_like, is_float, widen, working_type
from cvljax.latent._totals import Total


class Pairs(NamedTuple):
    """One chunk of (example, slot) pairs. Filler repeats a real pair, with `real` false."""

    example: Array
    slot: Array
    real: Array

    def rows_in(self, target: Array) -> Array:
        """Each pair's row of `target`; past the end for filler, which a scatter drops."""
        return jnp.where(self.real, self.example, target.shape[0])


class Reduction(Protocol):
    def dtype(self, probs: Array, value: jax.ShapeDtypeStruct) -> Any:
        """The type of the result."""

    def start(self, probs: Array, value: jax.ShapeDtypeStruct) -> Any:
        """An empty accumulator."""

    def add(self, total: Any, pairs: Pairs, p: Array, values: Array) -> Any:
        """The accumulator after one more chunk."""

    def finish(self, total: Any, probs: Array) -> Array:
        """The result, still in working precision."""

    def gather(self, result: Array, pairs: Pairs) -> Array:
        """The part of the result, or of its cotangent, that each pair feeds."""

    def term(self, p: Array, values: Array, result: Array) -> Array:
        """A function of `p` and `values` with the same derivatives as the gathered result."""


class Sum:
    def dtype(self, probs: Array, value: jax.ShapeDtypeStruct) -> Any:
        return jnp.promote_types(probs.dtype, value.dtype)

    def start(self, probs: Array, value: jax.ShapeDtypeStruct) -> Any:
        zeros = jnp.zeros((probs.shape[0], *value.shape), working_type(self.dtype(probs, value)))
        return Total.start(zeros, probs.shape[1])

    def add(self, total: Any, pairs: Pairs, p: Array, values: Array) -> Any:
        return total.add_at(pairs.rows_in(total.value), self.term(p, values, total.value))

    def finish(self, total: Any, probs: Array) -> Array:
        return jnp.asarray(total.value)

    def gather(self, result: Array, pairs: Pairs) -> Array:
        return result[pairs.example]

    def term(self, p: Array, values: Array, result: Array) -> Array:
        return expand_like(p, values).astype(result.dtype) * values.astype(result.dtype)


def _finite_or_zero(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


class LogSum(Sum):
    """A running log-sum-exp: the largest term so far, and the sum relative to it."""

    def start(self, probs: Array, value: jax.ShapeDtypeStruct) -> Any:
        zeros = super().start(probs, value)
        return zeros.value - jnp.inf, zeros

    def add(self, total: Any, pairs: Pairs, p: Array, values: Array) -> Any:
        old_peak, scaled = total
        dtype, rows = old_peak.dtype, pairs.rows_in(old_peak)
        terms = jnp.log(expand_like(p, values).astype(dtype)) + values.astype(dtype)
        peak = old_peak.at[rows].max(lax.stop_gradient(terms), mode="drop")
        shift = _finite_or_zero(peak)
        scaled = scaled.scale(jnp.exp(old_peak - shift))
        return peak, scaled.add_at(rows, jnp.exp(terms - shift[pairs.example]))

    def finish(self, total: Any, probs: Array) -> Array:
        peak, (scaled, _) = total
        empty = expand_like(jnp.all(probs == 0, axis=-1), scaled)
        return jnp.log(jnp.where(empty, 1, scaled)) + _finite_or_zero(peak)

    def term(self, p: Array, values: Array, result: Array) -> Array:
        ratio = jnp.exp(values.astype(result.dtype) - jnp.where(result == -jnp.inf, 0, result))
        return super().term(p, ratio, result)


class Collect:
    def dtype(self, probs: Array, value: jax.ShapeDtypeStruct) -> Any:
        return value.dtype

    def start(self, probs: Array, value: jax.ShapeDtypeStruct) -> Any:
        zeros = jnp.zeros((*probs.shape, *value.shape), value.dtype)
        return widen(zeros) if is_float(zeros) else zeros

    def add(self, total: Any, pairs: Pairs, p: Array, values: Array) -> Any:
        values = self.term(p, values, total)
        if is_float(values):
            values = jnp.where(expand_like(jnp.isnan(p), values), jnp.nan, values)
        return total.at[pairs.rows_in(total), pairs.slot].set(values, mode="drop")

    def finish(self, total: Any, probs: Array) -> Array:
        return jnp.asarray(total)

    def gather(self, result: Array, pairs: Pairs) -> Array:
        return result[pairs.example, pairs.slot]

    def term(self, p: Array, values: Array, result: Array) -> Array:
        return values.astype(result.dtype)
