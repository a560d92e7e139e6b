"""Binary constituency trees: the CKY recursion."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import as_float, as_lengths, below, expand_like
from cvljax._core.loops import at, indices
from cvljax.structures._distribution import Batch
from cvljax.structures._listing import Listing
from cvljax.structures._programs.programmed import Programmed
from cvljax.structures._programs.recursion import Recursion


@dataclasses.dataclass(frozen=True)
class Constituency(Listing, Programmed):
    """A binary tree over n words: its 2n - 1 spans, of which the words themselves are n.

    Scores are `(*batch, n, n)`, where `scores[..., first, last]` is for the span with both of those
    words. Entries below the diagonal are ignored. An outcome is the spans, `(*batch, 2n - 1, 2)`.
    `lengths` gives the real number of words.

    Attributes:
        labelled: Each span takes a label. Scores then end with an axis for it, and so does each
            row of an outcome.

    Examples:
        >>> scores = jnp.zeros((3, 3)).at[1, 2].set(1.0)
        >>> Constituency().to_outcome(Constituency().argmax(scores)).tolist()
        [[0, 0], [0, 2], [1, 1], [1, 2], [2, 2]]
    """

    labelled: bool = False

    _oracle = Programmed._oracle

    def _batched(self, scores: Any, lengths: Any) -> Batch:
        spans, rank = as_float(scores, "scores"), 2 + self.labelled
        batch, shape = spans.shape[:-rank], spans.shape[-rank:]
        if spans.ndim < rank or 0 in shape or shape[0] != shape[1]:
            wanted = "n, n, labels" if self.labelled else "n, n"
            raise ValueError(f"scores must have shape (*batch, {wanted}), not {spans.shape}.")
        return Batch(spans, as_lengths(lengths, batch, shape[0]), batch)

    def _most_parts(self, shape: tuple[int, ...]) -> int:
        return 2 * shape[0] - 1

    def _real_parts(self, scores: Array, lengths: Array) -> Array:
        words = below(lengths, scores.shape[lengths.ndim])
        real = jnp.triu(words[..., :, None] & words[..., None, :])
        return jnp.broadcast_to(expand_like(real, scores), scores.shape)

    def _fits(self, outcome: Array, lengths: Array) -> Array:
        return jnp.sum(outcome[..., 0] >= 0, -1) == jnp.maximum(2 * lengths[..., None] - 1, 0)

    def _program(self, recursion: Recursion, scores: Array, lengths: Array) -> Array:
        spans, size = recursion.choose(scores, -1) if self.labelled else scores, len(scores)
        # Row w holds the spans of w + 1 words. Those that overrun come from below the diagonal.
        flat = jnp.pad(spans.ravel(), (0, size), constant_values=-jnp.inf)
        by_width, split = flat.reshape(size, size + 1).T[:size], indices(size)[:, None]

        def store(charts: tuple[Array, Array], width: Any, inside: Array) -> tuple[Array, Array]:
            """Entry (k, i) of both is a child of the next span from word i that splits at k."""
            rights = jnp.concatenate([inside[None], charts[1][:-1]])[:, 1:]
            lefts = jnp.where(split == width, inside[None], charts[0])
            return lefts, jnp.pad(rights, ((0, 0), (0, 1)), constant_values=-jnp.inf)

        def widen(charts: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[Any, Array]:
            inside = recursion.choose(charts[0] + charts[1]) + row[1]
            return store(charts, row[0], inside), inside[0]

        none = jnp.full_like(spans, -jnp.inf)
        start = store((none, none), 0, by_width[0])
        _, totals = recursion.scan(widen, start, (indices(size)[1:], by_width[1:]))
        return at(jnp.concatenate([jnp.zeros_like(spans[0, :1]), spans[0, :1], totals]), lengths)
