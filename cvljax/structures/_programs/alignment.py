"""Monotone alignments: the recursion of dynamic time warping."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import as_float, as_sizes, below
from cvljax._core.loops import at, indices
from cvljax.structures._distribution import Batch
from cvljax.structures._listing import Listing
from cvljax.structures._programs.programmed import Programmed
from cvljax.structures._programs.recursion import Recursion


@dataclasses.dataclass(frozen=True)
class MonotoneAlignment(Listing, Programmed):
    """A path from the first cell of a table to the last, by steps right, down or diagonal.

    Scores are `(*batch, n, m)`, and `lengths` is a pair `(rows, columns)`. An outcome is the path's
    cells, `(*batch, n + m - 1, 2)`. The best path under negative distances is dynamic time warping.

    Examples:
        >>> scores = -jnp.abs(jnp.array([1.0, 5.0])[:, None] - jnp.array([[1.0, 2.0, 5.0]]))
        >>> MonotoneAlignment().argmax(scores).tolist()
        [[1.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """

    _oracle = Programmed._oracle

    def _batched(self, scores: Any, lengths: Any) -> Batch:
        cells = as_float(scores, "scores")
        if cells.ndim < 2 or 0 in cells.shape[-2:]:
            raise ValueError(f"scores must have shape (*batch, n, m), not {cells.shape}.")
        return Batch(cells, as_sizes(lengths, cells.shape, "MonotoneAlignment"), cells.shape[:-2])

    def _most_parts(self, shape: tuple[int, ...]) -> int:
        return sum(shape) - 1

    def _real_parts(self, scores: Array, lengths: Any) -> Array:
        rows, columns = map(below, lengths, scores.shape[-2:])
        return rows[..., :, None] & columns[..., None, :]

    def _fits(self, outcome: Array, lengths: Any) -> Array:
        return jnp.all(outcome.max(-2) + 1 == jnp.stack(lengths, -1)[..., None, :], -1)

    def _program(self, recursion: Recursion, scores: Array, lengths: Any) -> Array:
        (size, width), (rows, columns) = scores.shape, lengths
        # Row d holds the cells (i, d - i), none of which depends on another.
        flat = jnp.pad(scores, ((0, 0), (0, size)), constant_values=-jnp.inf).ravel()
        slants = flat[:-size].reshape(size, size + width - 1).T

        def step(carry: tuple[Array, Array], cells: Array) -> tuple[Any, Array]:
            left, diagonal = carry
            above = jnp.pad(left[:-1], (1, 0), constant_values=-jnp.inf)
            reach = recursion.choose(jnp.stack([diagonal, above, left])) + cells
            return (reach, above), reach

        none = jnp.full_like(slants[0], -jnp.inf)
        _, reach = recursion.scan(step, (none, jnp.where(indices(size) == 0, 0, none)), slants)
        end = at(reach, jnp.maximum(rows + columns - 2, 0), jnp.maximum(rows - 1, 0))
        return jnp.where(rows + columns == 0, 0, end)
