"""Random keys and partners that depend on the global batch, not on how devices share it."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import expand_like, take_rows
from cvljax._core.sharding import replicate, shard_like, take
from cvljax._core.tracing import borrow_if_absent
from cvljax.counterfactual._distance import squared_distances

# A partner's chance falls by e with each such share of the mean squared distance.
_REACH = 0.05


@dataclasses.dataclass(frozen=True)
class GlobalBatch:
    """One device's view of the whole batch.

    On Explicit axes every row counts as local. Keys and indices are then replicated.
    """

    real: Array
    """This device's rows that are not padding."""
    axis_name: Hashable | None

    def _gather(self, tree: Any) -> Any:
        if self.axis_name is None:
            return replicate(tree)
        return jax.tree.map(lambda x: lax.all_gather(x, self.axis_name, tiled=True), tree)

    def _ranks(self) -> tuple[Array, Array]:
        """The running count of real rows in the global batch, and each local row's rank."""
        counts = jnp.cumsum(self._gather(self.real))
        device = 0 if self.axis_name is None else lax.axis_index(self.axis_name)
        own = counts[device * len(self.real) + jnp.arange(len(self.real))]
        return counts, jnp.maximum(own - 1, 0)

    def keys(self, key: Array) -> Array:
        """One key per local row, from its rank among the real rows."""
        return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, self._ranks()[1])

    def draw_partners(self, key: Array) -> Array:
        """For each local row, the global index of another real row (itself, if it is alone)."""
        counts, rank = self._ranks()
        total = jnp.maximum(counts[-1], 1)

        def offset(key: Array) -> Array:
            return jax.random.randint(key, (), 1, jnp.maximum(total, 2))

        partner_rank = (rank + jax.vmap(offset)(self.keys(key))) % total
        return jnp.minimum(jnp.searchsorted(counts, partner_rank + 1), len(counts) - 1)

    def draw_similar(self, key: Array, rows: Array, count: int) -> Array:
        """For each local row, `count` other real rows, the near ones likeliest: `(count, rows)`."""
        counts, rank = self._ranks()
        real, ranks = self._gather(self.real), jnp.maximum(counts - 1, 0)
        others = real[None] & (ranks[None] != rank[:, None])
        distances = squared_distances(replicate(rows), self._gather(rows))
        mean = jnp.sum(distances, 1, where=others) / jnp.maximum(counts[-1] - 1, 1)

        def noise(key: Array) -> Array:
            return jax.vmap(lambda j: jax.random.gumbel(jax.random.fold_in(key, j)))(ranks)

        # With noise, no tie between equal rows is left for rounding to break.
        scores = jax.vmap(noise)(self.keys(key)) - distances / (_REACH * mean[:, None] + 1e-12)
        scores = jnp.where(others, scores, -jnp.inf)
        _, order = lax.top_k(scores, min(count, len(real)))
        # A batch with too few rows repeats them, and a row that is alone gets itself.
        index = order[:, jnp.arange(count) % jnp.maximum(counts[-1] - 1, 1)].T
        return jnp.where(counts[-1] > 1, index, jnp.argmax(real))

    def take(self, tree: Any, index: Array) -> Any:
        """The rows of the global `tree` at `index`."""
        return shard_like(take_rows(self._gather(tree), index), self.real)

    def overwrite_padding(self, tree: Any) -> Any:
        """Put a real row in place of padding, whose NaN could reach shared gradients."""
        row = take(tree, jnp.argmax(self.real))
        if self.axis_name is not None:
            row = borrow_if_absent(row, jnp.any(self.real), self.axis_name)
        return jax.tree.map(
            lambda x, y: jnp.where(expand_like(self.real, x), x, y[None]), tree, row
        )
