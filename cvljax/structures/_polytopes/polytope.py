"""All that SparseMAP sees of a structure: the convex hull of its outcomes' indicators.

One example's parts lie in one flat vector, and an outcome is a vertex. A structure's `_describe`
gives a `Polytope`, which is static, with its scores and lengths in the form that it takes them.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvljax._core.arrays import is_float
from cvljax._core.loops import Loops
from cvljax._core.mixture import Mixture, Status
from cvljax.structures._polytopes.vertices import Encoding

HEADROOM = 1 / 32
"""The most that a solver adds to any of a problem's scores before it asks the oracle."""


class Problem(NamedTuple):
    scores: Array
    """Shape `(*batch, parts)`, in working precision."""
    lengths: Any
    """Whatever the oracle needs besides, with the same batch axes."""
    bad: Array
    """Whether a real score is NaN or +inf. Such an example is not solved."""


class Best(NamedTuple):
    vertex: Array
    status: Array
    """`EXACT`, `INFEASIBLE` or `BAD_SCORES`."""
    duals: Any = None
    """The oracle's proof, from which `Constraints.first` starts."""


def found_if(exists: Array) -> Array:
    """An oracle's status."""
    return jnp.where(exists, Status.EXACT.value, Status.INFEASIBLE.value).astype(jnp.int32)


class Target(NamedTuple):
    """The labels of a loss."""

    indicators: Array
    ignored: Array
    invalid: Array
    partial: Array | None = None
    """Whether only some positions have a label; `None` if the structure cannot allow that."""
    scores: Array | None = None
    """Under these, the solution is the best one that agrees with the labels."""


class Constraints(Protocol):
    """A polytope of tables whose rows are distributions, cut by constraints `<normal, x> >= bound`.

    There may be very many constraints, so each is named by a boolean vector, its code.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def bound(self) -> float: ...

    @property
    def equalities(self) -> int:
        """How many of `first`'s leading constraints must hold with equality."""

    def blank_duals(self, dtype: Any) -> Any:
        """Zeros like the oracle's dual variables."""

    def first(self, duals: Any, length: Array) -> tuple[Array, Array, Array]:
        """Codes, which are in use, and their multipliers, with room for all a solution can need."""

    def measure(
        self, loops: Loops, codes: Array, length: Array, table: Array, wanted: Array
    ) -> Array:
        """The inner product of `table` with the normal of each code that is `wanted`."""

    def spread(self, loops: Loops, codes: Array, length: Array, amounts: Array) -> Array:
        """The weighted sum of the codes' normals: the transpose of `measure`."""

    def violated(
        self, loops: Loops, x: Array, length: Array, tol: float
    ) -> tuple[Array, Array] | None:
        """Codes of constraints that `x` breaks, and their count. `None` if `first` has them all."""


@dataclasses.dataclass(frozen=True)
class Polytope(abc.ABC):
    """Methods that take `loops` handle one example, and the others any batch axes.

    Attributes:
        tree: The pytree structure of the scores.
        shapes: The shape of each leaf, for one example.
        penalties: Each leaf's weight in the quadratic penalty; 0 leaves it out.
    """

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    penalties: tuple[float, ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def penalised_shapes(self) -> list[tuple[int, ...]]:
        return [shape for shape, weight in zip(self.shapes, self.penalties, strict=True) if weight]

    @property
    def real_size(self) -> int:
        """How many of the parts `best` reads. Any after those only stand for unused entries."""
        return self.size

    def weights(self, dtype: Any, parts: int | None = None) -> Array:
        """The penalty's weight for each of the first `parts`, or a scalar if they are all alike."""
        each = np.repeat(self.penalties, list(map(math.prod, self.shapes)))[:parts]
        return jnp.asarray(each[0] if each.size and np.ptp(each) == 0 else each, dtype)

    def batch(self, scores: Any) -> tuple[int, ...]:
        leaf = jax.tree.leaves(scores)[0]
        return tuple(leaf.shape[: leaf.ndim - len(self.shapes[0])])

    def unflatten(self, flat: Array) -> Any:
        leaves = [jax.ShapeDtypeStruct(shape, flat.dtype) for shape in self.shapes]
        return unflatten(flat, jax.tree.unflatten(self.tree, leaves), 0)

    @property
    @abc.abstractmethod
    def encoding(self) -> Encoding:
        """How a vertex is stored."""

    @property
    def penalised(self) -> tuple[int, Encoding]:
        """How many leading parts hold all that the penalty covers, and a vertex's share of them."""
        return self.size, self.encoding

    @property
    def dimension(self) -> int:
        """A bound on that of the penalised parts' polytope."""
        return sum(map(math.prod, self.penalised_shapes))

    @property
    def longest(self) -> int | None:
        """The argument of `each_example` that `best` needs."""
        return None

    @property
    def constraints(self) -> Constraints | None:
        """If they are known, the marginals and their gradient need no mixture."""
        return None

    @property
    def closed_form(self) -> tuple[Callable[[Problem], Mixture], int] | None:
        """A solution without iteration, with flat marginals, and its number of slots."""
        return None

    @abc.abstractmethod
    def problem(self, scores: Any, lengths: Any) -> Problem:
        """The flat scores, with the padding made harmless."""

    @abc.abstractmethod
    def best(self, loops: Loops, scores: Array, lengths: Any) -> Best:
        """The MAP oracle."""

    def blank_duals(self, dtype: Any) -> Any:
        """Zeros like those of `best`."""
        return None

    def verdict(self, loops: Loops, vertex: Array, lengths: Any) -> Array | bool:
        """Whether a vertex that `best` gave is an outcome, if that takes too long to ask always."""
        return True

    @abc.abstractmethod
    def marginals(self, flat: Array, problem: Problem) -> Any:
        """A point of the polytope, in the user's layout."""

    @abc.abstractmethod
    def outcomes(self, vertices: Array, problem: Problem) -> Array:
        """The integer codes of vertices `(*batch, slots, ...)`."""

    @abc.abstractmethod
    def vertices(self, outcomes: Array, problem: Problem) -> tuple[Array, Array]:
        """The inverse of `outcomes`, and whether each fits this problem's lengths."""

    @abc.abstractmethod
    def target(self, outcome: Array, problem: Problem) -> Target:
        """One outcome per example, in which a negative entry has no label."""


class Described(NamedTuple):
    polytope: Polytope
    scores: Any
    lengths: Any


def check_integers(target: Array) -> None:
    if is_float(target):
        raise ValueError(f"target must be outcomes, which are integers, not {target.dtype}.")


def flatten(tree: Any, batch: tuple[int, ...]) -> Array:
    """Each example's parts as one vector."""
    sizes = [(x, math.prod(x.shape[len(batch) :])) for x in jax.tree.leaves(tree)]
    return jnp.concatenate([x.reshape(*batch, size) for x, size in sizes], axis=-1)


def unflatten(flat: Array, like: Any, batch_rank: int) -> Any:
    """Undo `flatten`, keeping the leading axes of `flat` and taking the dtypes of `like`."""
    leaves, tree = jax.tree.flatten(like)
    parts, start = [], 0
    for leaf in leaves:
        shape = leaf.shape[batch_rank:]
        part = flat[..., start : start + math.prod(shape)]
        parts.append(part.reshape(flat.shape[:-1] + shape).astype(leaf.dtype))
        start += math.prod(shape)
    return jax.tree.unflatten(tree, parts)
