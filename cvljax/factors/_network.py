"""A batch of problems on one graph. Each factor has a slot with its own copy of each variable.

Arrays are `(variables, batch)` or `(slots, batch)`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.loops import gather
from cvljax.factors._blocks import Bounds, Given, Kind
from cvljax.factors._graph import Wiring, cuts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    kinds: tuple[Kind, ...] = dataclasses.field(metadata={"static": True})
    wirings: list[Wiring]
    givens: list[Given]
    scores: Array
    """Zero where a variable is not `allowed`."""
    allowed: Array
    """Whether a variable is neither forbidden nor padding."""
    held: Array
    """For each slot: infinite if its factor must take it as 0 or 1, and otherwise zero."""

    @classmethod
    def of(
        cls,
        kinds: tuple[Kind, ...],
        wirings: list[Wiring],
        givens: list[Given],
        scores: Array,
        real: Array,
    ) -> "Network":
        allowed, held, cleaned = real & (scores != -jnp.inf), [], []
        for wiring, given in zip(wirings, givens, strict=True):
            present, free = (gather(_one_more(x), wiring.variables) for x in (real, allowed))
            on = present & wiring.negated[..., None]
            held.append(jnp.where(free, 0, jnp.where(on, jnp.inf, -jnp.inf)).astype(scores.dtype))
            off = ~present.any(0) | jnp.any(wiring.vital[..., None] & ~present, axis=0)
            cleaned.append(_switched(given, off, present))
        # Sums of the least finite number would overflow.
        scores = jnp.where(allowed, jnp.where(scores < -1e30, -1e30, scores), 0)
        return cls(kinds, wirings, cleaned, scores, allowed, _flat(held))

    @property
    def variables(self) -> Array:
        return jnp.concatenate([wiring.variables.ravel() for wiring in self.wirings])

    @property
    def linked(self) -> Array:
        return self.held == 0

    def copies(self, values: Array) -> Array:
        """Each slot's value of its variable."""
        return gather(_one_more(values), self.variables)

    def totals(self, values: Array) -> Array:
        """The sum over each variable's slots."""
        zeros = jnp.zeros_like(self.scores, values.dtype)
        return zeros.at[self.variables].add(values, mode="drop")

    def _negated(self) -> Array:
        return jnp.concatenate([wiring.negated.ravel() for wiring in self.wirings])[:, None]

    def to_blocks(self, values: Array, hold: bool = True) -> list[Array]:
        """As each factor sees its variables."""
        seen = jnp.where(self._negated(), 1 - values, values)
        seen = jnp.where(self.linked, seen, self.held if hold else self.held > 0)
        parts = zip(jnp.split(seen, cuts(self.wirings)[:-1]), self.wirings, strict=True)
        return [x.reshape(*wiring.variables.shape, x.shape[-1]) for x, wiring in parts]

    def from_blocks(self, blocks: list[Array]) -> Array:
        seen = _flat(blocks)
        return jnp.where(self.linked, jnp.where(self._negated(), 1 - seen, seen), 0)

    def scaled(self, penalty: Array) -> list[Given]:
        """For factors that weigh their distance from the consensus by `penalty`."""
        return [
            x._replace(scores=x.scores / penalty[None, None]) if x.scores.size else x
            for x in self.givens
        ]


def _one_more(x: Array) -> Array:
    return jnp.pad(x, ((0, 1), (0, 0)))


def _flat(blocks: list[Array]) -> Array:
    return jnp.concatenate([x.reshape(x.shape[0] * x.shape[1], x.shape[2]) for x in blocks])


def _switched(given: Given, off: Array, present: Array) -> Given:
    """Factors that are off constrain nothing, whatever their padding holds."""
    settings: Any = given.settings
    if isinstance(settings, Bounds):
        costs = None if settings.costs is None else jnp.where(present, settings.costs, 0)
        least, most = jnp.where(off, 0, settings.least), jnp.where(off, jnp.inf, settings.most)
        settings = Bounds(least, most, costs)
    return Given(settings, jnp.where(off[None], 0, given.scores))
