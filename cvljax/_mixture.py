"""The result of every sparse solver."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Status(enum.IntEnum):
    """Why a `Mixture` is or is not exact. Compare with `mixture.status`, also under `jit`."""

    EXACT = 0
    """Proven equal to the solution over all outcomes."""
    UNCERTIFIED = 1
    """All k candidates have probability, so a better mixture may exist. Raise `k`."""
    INFEASIBLE = 2
    """Every outcome is forbidden. The probabilities are all zero."""
    BAD_SCORES = 3
    """The scores hold NaN or +inf. The probabilities are NaN."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """A distribution with small support. It is a pytree, and `expectation` sums over it.

    Attributes:
        probs: Shape `(*batch, slots)`; zero in unused slots.
        outcomes: Shape `(*batch, slots, ...)`; integers, -1 in padding and unused slots.
        marginals: The expected indicators, shaped like the structure's.
        exact: Shape `(*batch)`; whether this is proven to be the solution over all outcomes.
        status: Shape `(*batch)`; a `Status` code that says why not. Solvers always set it.
    """

    probs: Float[Array, "*batch slots"]
    outcomes: Int[Array, "..."]
    marginals: Any
    exact: Bool[Array, "*batch"]
    status: Int[Array, "*batch"] | None = None

    @property
    def support_size(self) -> Int[Array, "*batch"]:
        """The number of outcomes with non-zero probability: the calls an expectation makes."""
        return jnp.sum(self.probs != 0, axis=-1)
