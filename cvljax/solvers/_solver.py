"""What a solver adds to the shared loop: its limits, and a move within the mixture's hull."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

from jax import Array

from cvljax._core.arrays import check_count, check_range
from cvljax.solvers._hull import Hull


class Offer(NamedTuple):
    """The mixture so far, and the oracle's vertex, which waits in a slot with no probability."""

    hull: Hull
    probs: Array
    slot: Array
    vertex: Array
    gains: Array
    """The objective's slope towards each vertex."""
    gap: Array
    """That towards the new one: the duality gap."""
    products: Array
    """Each live vertex's inner product with the new one, both measured from the mean."""
    distance: Array
    """The new vertex's squared distance from the mean."""
    noise: Array
    """The size of the rounding errors in `gains`."""
    least: float
    """A probability too small to change any sum."""
    solved: Array
    """Whether the mixture is optimal already."""
    spare: Array
    """If so, whether the vertex should get the least probability, if it adds a direction."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Solver(abc.ABC):
    max_steps: int | None = None
    capacity: int | None = None
    tol: float | None = None
    _keeps_inverse: ClassVar[bool] = False
    """Whether it keeps the inverse that `Hull` describes, which spanning a face needs."""

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            check_count(self.max_steps, "max_steps", minimum=0)
        if self.capacity is not None:
            check_count(self.capacity, "capacity")
        if self.tol is not None:
            check_range(self.tol, "tol", 0)

    @property
    def _breaks_ties(self) -> bool:
        return False

    @abc.abstractmethod
    def _limits(self, usual: int) -> tuple[int, int]:
        """The capacity and the most steps, from the usual capacity for the shape."""

    @abc.abstractmethod
    def _move(self, inverse: Array, offer: Offer) -> tuple[Array, Array]:
        """The next inverse and probabilities. Those need sum to 1 only roughly."""
