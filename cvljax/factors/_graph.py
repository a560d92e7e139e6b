"""A factor graph, and its factors gathered into a few blocks."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from cvljax._core.arrays import check_count
from cvljax.factors._blocks import Given, Kind, Linear
from cvljax.factors._factors import Factor, Piece


def variables(*shape: int) -> NDArray[np.int32]:
    """One example's binary variables, as a NumPy array of their numbers.

    Slice, stack and reshape it to choose a factor's variables. `~` negates them.

    Examples:
        >>> variables(2, 3).T.tolist()
        [[0, 3], [1, 4], [2, 5]]
    """
    for size in shape:
        check_count(size, "Each size of variables")
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


@dataclasses.dataclass(frozen=True, eq=False)
class FactorGraph:
    """Variables, and the factors that they must all satisfy. Build it where the scores are.

    Attributes:
        variables: The whole result of `variables`. One example's scores have its shape.
        factors: They may overlap in any way. Those of one kind and size compile once.
    """

    variables: NDArray[np.int32]
    factors: Iterable[Factor]

    def __post_init__(self) -> None:
        if isinstance(self.factors, Factor):
            raise ValueError("factors must be a list, even of one factor.")
        object.__setattr__(self, "factors", tuple(self.factors))
        numbers = np.ravel(self.variables)
        if not np.ndim(self.variables) or not np.array_equal(numbers, np.arange(numbers.size)):
            raise ValueError(
                "A FactorGraph takes the whole of factors.variables(), as it was made."
            )
        if not self.factors:
            raise ValueError("A FactorGraph needs at least one factor.")
        for factor in self.factors:
            if not isinstance(factor, Factor):
                raise ValueError(f"factors must hold factors such as Xor(u), not {factor!r}.")
            if (most := np.maximum(factor.variables, ~factor.variables).max()) >= numbers.size:
                raise ValueError(
                    f"{type(factor).__name__} names variable {most}, but the graph has "
                    f"{numbers.size}. Cut all variables from one call of factors.variables()."
                )


class Wiring(NamedTuple):
    """Which variables a block's factors have. Each array is `(width, factors)`."""

    variables: Array
    """One past the last variable, in a slot that only fills a factor up to the block's width."""
    negated: Array
    vital: Array


class Place(NamedTuple):
    """Where a user's factor lies."""

    block: int
    first: int
    factors: int


def assemble(
    graph: FactorGraph, batch: tuple[int, ...], dtype: Any
) -> tuple[tuple[Kind, ...], list[Wiring], list[Given], list[Place]]:
    """The blocks, whose given values start with the batch axes; and each factor's first piece."""
    blocks: dict[Any, list[Piece]] = {}
    places = []
    for factor in graph.factors:
        for index, piece in enumerate(x for x in factor._pieces(batch, dtype) if x.literals.size):
            # Widths within a factor of two share a block.
            size = (piece.literals.shape[1] - 1).bit_length()
            key = piece.kind, size, jax.tree.structure(piece.given)
            before = sum(len(each.literals) for each in blocks.setdefault(key, []))
            places += [Place(list(blocks).index(key), before, len(piece.literals))] * (index == 0)
            blocks[key].append(piece)
    joined = [_join(pieces, graph.variables.size, len(batch)) for pieces in blocks.values()]
    wirings, givens = map(list, zip(*joined, strict=True))
    return tuple(key[0] for key in blocks), wirings, givens, places


def _join(pieces: list[Piece], size: int, rank: int) -> tuple[Wiring, Given]:
    width = max(piece.literals.shape[1] for piece in pieces)

    def widened(piece: Piece) -> tuple[Any, Any, Given]:
        spare, given = ((0, 0), (0, width - piece.literals.shape[1])), piece.given
        if isinstance(piece.kind, Linear) and piece.kind.weighted:
            costs = jnp.pad(given.settings.costs, ((0, 0),) * rank + spare)
            given = given._replace(settings=given.settings._replace(costs=costs))
        vital = np.broadcast_to(False if piece.vital is None else piece.vital, piece.literals.shape)
        return np.pad(piece.literals, spare, constant_values=size), np.pad(vital, spare), given

    literals, vital, givens = zip(*map(widened, pieces), strict=True)
    numbers = np.concatenate(literals).T
    wiring: Any = np.maximum(numbers, ~numbers), numbers < 0, np.concatenate(vital).T
    return Wiring(*wiring), jax.tree.map(lambda *x: jnp.concatenate(x, axis=rank), *givens)


def cuts(wirings: list[Wiring]) -> list[int]:
    """Where each block's slots end, in an array over all slots."""
    return list(itertools.accumulate(wiring.variables.size for wiring in wirings))
