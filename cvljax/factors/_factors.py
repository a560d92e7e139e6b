"""The factors that users write, and the pieces that each becomes."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from cvljax._core.arrays import as_float, broadcast, check_range
from cvljax.factors._blocks import Bounds, Given, Kind, Linear, Pairwise, constant
from cvljax.factors._structured import ByConstraints, ByOracle
from cvljax.solvers import ActiveSet
from cvljax.structures import Sequence, Structure
from cvljax.structures._examples import per_example
from cvljax.structures._polytopes.indicators import describe

Literals = NDArray[np.int32]
"""Numbers of variables, of which `~number` is the negation."""


class Piece(NamedTuple):
    """Factors of one kind and size."""

    kind: Kind
    literals: Literals
    """Shape `(factors, width)`."""
    given: Given
    """Unlike in a block, each leaf starts with the batch axes and then that of the factors."""
    vital: NDArray[np.bool_] | None = None
    """Shape `(width,)`: the variables that switch a factor off if they are padding."""


@dataclasses.dataclass(frozen=True, eq=False)
class Factor(abc.ABC):
    """The base of all factors. Use it in annotations; what a subclass implements is private.

    Attributes:
        variables: Entries of [`variables`][cvljax.factors.variables], or with `~` their negations.
            The last axis is one factor's, and any others make many factors at once.
    """

    variables: Any

    def __post_init__(self) -> None:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self.variables)):
            raise ValueError("A factor's variables must be static: index them with NumPy, not jnp.")
        if isinstance(self.variables, list | tuple) and len(set(map(np.shape, self.variables))) > 1:
            raise ValueError("A list of variables must have one shape. Join them with np.hstack.")
        literals = np.asarray(self.variables)
        if not np.issubdtype(literals.dtype, np.integer) or not literals.ndim or not literals.size:
            raise ValueError(
                f"{type(self).__name__} takes a non-empty array of entries of factors.variables(), "
                f"not {literals.dtype} of shape {literals.shape}."
            )
        object.__setattr__(self, "variables", literals.astype(np.int32))

    @property
    def _rows(self) -> Literals:
        return np.reshape(self.variables, (-1, self.variables.shape[-1]))

    @abc.abstractmethod
    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]: ...

    def _own_shape(self) -> tuple[int, ...] | None:
        """That of its own parts' marginals for one example, if it has such parts."""
        return None


def _linear(
    literals: Literals,
    batch: tuple[int, ...],
    dtype: Any,
    bounds: tuple[ArrayLike, ArrayLike],
    costs: Array | None = None,
    vital: int = 0,
) -> Piece:
    """The last `vital` variables of each factor are so."""
    shape, width = (*batch, len(literals)), literals.shape[1]
    least, most = (jnp.broadcast_to(jnp.asarray(x, dtype), shape) for x in bounds)
    given = Given(Bounds(least, most, costs), jnp.zeros((*shape, 0), dtype))
    return Piece(Linear(costs is not None), literals, given, np.arange(width) >= width - vital)


def _setting(
    value: ArrayLike, name: str, batch: tuple[int, ...], shape: tuple[int, ...], dtype: Any
) -> Array:
    value = jnp.asarray(value) if isinstance(value, list | tuple) else value
    check_range(value, name, 0)
    return broadcast(constant(as_float(value, name)).astype(dtype), batch + shape, name)


def _last_negated(literals: Literals) -> Literals:
    return np.column_stack([literals[:, :-1], ~literals[:, -1]])


class Xor(Factor):
    """Exactly one of the variables is on."""

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        return [_linear(self._rows, batch, dtype, (1, 1))]


class Or(Factor):
    """At least one of the variables is on."""

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        return [_linear(self._rows, batch, dtype, (1, np.inf))]


class AtMostOne(Factor):
    """At most one of the variables is on."""

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        return [_linear(self._rows, batch, dtype, (0, 1))]


class Imply(Factor):
    """If all the other variables are on, so is the last."""

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        return [_linear(_last_negated(~self._rows), batch, dtype, (1, np.inf), vital=1)]


class XorOut(Factor):
    """At most one of the other variables is on, and the last says whether one is."""

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        return [_linear(_last_negated(self._rows), batch, dtype, (1, 1), vital=1)]


class OrOut(Factor):
    """The last variable says whether any of the others is on."""

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        return _disjunction(self._rows, batch, dtype)


class AndOut(Factor):
    """The last variable says whether all the others are on."""

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        return _disjunction(~self._rows, batch, dtype)


def _disjunction(rows: Literals, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
    """Its convex hull: the output needs an input, and each input implies the output."""
    each = np.stack(np.broadcast_arrays(~rows[:, :-1], rows[:, -1:]), axis=-1).reshape(-1, 2)
    return [
        _linear(_last_negated(rows), batch, dtype, (1, np.inf), vital=1),
        _linear(each, batch, dtype, (1, np.inf), vital=2),
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Budget(Factor):
    """At most `budget` of the variables are on.

    Attributes:
        budget: It may be traced, and broadcasts over the batch axes and then the factors' axes.
    """

    budget: ArrayLike

    def _costs(self, batch: tuple[int, ...], dtype: Any) -> Array | None:
        return None

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        budget = _setting(self.budget, "budget", batch, self.variables.shape[:-1], dtype)
        most = budget.reshape(*batch, len(self._rows))
        costs = self._costs(batch, dtype)
        most = jnp.floor(most) if costs is None else most
        return [_linear(self._rows, batch, dtype, (0, most), costs)]


@dataclasses.dataclass(frozen=True, eq=False)
class Knapsack(Budget):
    """The variables that are on cost at most `budget` together.

    As in lp-sparsemap, the limit holds for the marginals, so an item may be taken in part.

    Attributes:
        costs: None is negative. They broadcast over the batch axes and then the variables' axes.
    """

    costs: ArrayLike

    def _costs(self, batch: tuple[int, ...], dtype: Any) -> Array:
        costs = _setting(self.costs, "costs", batch, self.variables.shape, dtype)
        return costs.reshape(*batch, *self._rows.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Pair(Factor):
    """Two variables, along the last axis, earn a score when both are on.

    Attributes:
        scores: They broadcast over the batch axes and then the factors' axes, and have a gradient.
    """

    scores: ArrayLike

    def _own_shape(self) -> tuple[int, ...]:
        return tuple(self.variables.shape[:-1])

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        if self.variables.shape[-1] != 2:
            raise ValueError(
                f"A Pair's variables need the shape (..., 2), not {self.variables.shape}."
            )
        scores = as_float(self.scores, "A Pair's scores").astype(dtype)
        scores = broadcast(scores, batch + self._own_shape(), "A Pair's scores")
        given = Given((), scores.reshape(*batch, len(self._rows), 1))
        return [Piece(Pairwise(), self._rows, given, np.ones(2, bool))]


@dataclasses.dataclass(frozen=True, eq=False)
class Structured(Factor):
    """The variables are the indicators of one of a structure's outcomes.

    They are shaped like one example's scores, with any leading axes for many factors, and cannot
    be negated.

    Attributes:
        structure: Any structure with `argmax`.
        transition: For a `Sequence` or a `Segmentation`, the second of its scores.
        lengths: The structure's own. They broadcast over the batch axes and the factors' axes.
        solver: For the factor's own problem. By default non-projective trees and matchings use
            their constraints, and no mixture. `ActiveSet()` is quicker for large, sharp scores.
    """

    structure: Structure
    transition: ArrayLike | None = None
    lengths: Any = dataclasses.field(default=None, kw_only=True)
    solver: ActiveSet | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transition is None and isinstance(self.structure, Sequence):
            raise ValueError("A Sequence needs transition=, its second scores.")
        if self.transition is not None and np.ndim(self.transition) < 2:
            raise ValueError("transition must have shape (..., K, K). Give lengths= by name.")

    def _shapes(self) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...], bool]:
        """The factors' axes, each array's shape for one factor, and if constraints are known."""
        found = []

        def inspect(first: Array) -> None:
            scores: Any = first
            if self.transition is not None:
                scores = first, jnp.zeros(np.shape(self.transition)[-2:])
            lengths = jax.tree.map(_extreme, self.lengths, is_leaf=lambda x: isinstance(x, list))
            polytope, described, _ = describe(self.structure, scores, lengths)
            many = polytope.batch(described)
            parts = jax.tree.leaves(
                getattr(self.structure, "_like_indicators", lambda x: x)(scores)
            )
            shapes = tuple(x.shape[len(many) :] for x in parts)
            found.append((many, shapes, polytope.constraints is not None))

        jax.eval_shape(inspect, jax.ShapeDtypeStruct(self.variables.shape, np.float32))
        return found[0]

    def _own_shape(self) -> tuple[int, ...] | None:
        many, shapes, _ = self._shapes()
        return many + shapes[1] if len(shapes) > 1 else None

    def _pieces(self, batch: tuple[int, ...], dtype: Any) -> list[Piece]:
        if np.any(self.variables < 0):
            raise ValueError("A structure's variables cannot be negated.")
        many, shapes, constrained = self._shapes()
        leading = (*batch, math.prod(many))
        scores = jnp.zeros((*leading, 0), dtype)
        if self.transition is not None:
            scores = as_float(self.transition, "transition").astype(dtype)
            scores = broadcast(scores, batch + many + shapes[1], "transition")
            scores = scores.reshape(*leading, math.prod(shapes[1]))
        lengths = jax.tree.map(
            lambda x: broadcast(x, batch + many, "lengths").reshape(leading),
            per_example(self.lengths, ()),
        )
        way = ByConstraints if constrained and self.solver is None else ByOracle
        kind = way(self.structure, shapes, self.solver or ActiveSet())
        return [Piece(kind, self.variables.reshape(leading[-1], -1), Given(lengths, scores))]


def _extreme(lengths: Any) -> Any:
    """One static length that is out of range if any is, so that the structure checks them all."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(lengths)):
        return 0
    return min(np.min(lengths, initial=0), 0) or np.max(lengths, initial=0)
