"""The Frank-Wolfe methods, with exact line search."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from cvljax._core.loops import at, first_max, first_true, indices
from cvljax.solvers._solver import Offer, Solver

_VARIANTS = ("vanilla", "away", "pairwise")


@dataclasses.dataclass(frozen=True)
class FrankWolfe(Solver):
    """Approach SparseMAP by line searches (Lacoste-Julien and Jaggi, 2015).

    It needs many more steps and slots than `ActiveSet`, and may well run out of steps, which the
    result reports.

    Attributes:
        variant: `vanilla` moves towards the oracle's outcome, `away` may instead move away from
            the worst outcome in the mixture, and `pairwise` moves probability between those two.
        max_steps: The most steps; 1,000 by default.
        capacity: The mixture's slots; by default enough for every step, up to 1,001.
        tol: The duality gap that counts as exact; by default a few times its rounding error.
    """

    variant: Literal["vanilla", "away", "pairwise"] = "pairwise"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variant not in _VARIANTS:
            raise ValueError(
                f"variant must be one of {', '.join(_VARIANTS)}, not {self.variant!r}."
            )

    def _limits(self, usual: int) -> tuple[int, int]:
        steps = 1000 if self.max_steps is None else self.max_steps
        return self.capacity or min(steps, 1000) + 1, steps

    def _move(self, inverse: Array, offer: Offer) -> tuple[Array, Array]:
        probs, gains, hull = offer.probs, offer.gains, offer.hull
        slot, live = indices(len(probs)), probs > 0
        # The oracle's vertex may be in the mixture already.
        known = live & hull.equal_to(offer.vertex, probs)
        best = jnp.where(jnp.any(known), first_true(known), offer.slot)
        loss, worst = first_max(jnp.where(live, -gains, -jnp.inf))
        share = at(probs, worst)

        # Each move is a direction, its slope, and the step that empties `worst`.
        move: tuple[Any, ...] = (slot == best) - probs, offer.gap, jnp.inf
        if self.variant == "pairwise":
            move = (slot == best).astype(probs.dtype) - (slot == worst), offer.gap + loss, share
        elif self.variant == "away":
            away = probs - (slot == worst), loss, share / (1 - share)
            move = tuple(jnp.where(loss > offer.gap, *x) for x in zip(away, move, strict=True))
        direction, slope, limit = move

        curvature = jnp.sum(direction * hull.gram(direction))
        longest = jnp.where(limit == jnp.inf, 1, limit)
        step = jnp.clip(slope / jnp.maximum(curvature, offer.noise), 0, longest)
        emptied = (step == limit) & (slot == worst) & (worst != best)
        return inverse, jnp.where(emptied, 0, jnp.maximum(probs + step * direction, 0))
