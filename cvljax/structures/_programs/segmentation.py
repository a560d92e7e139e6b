"""Labelled segments that tile a sequence: the semi-Markov recursion."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import as_float, as_lengths, below, expand_like
from cvljax._core.loops import indices
from cvljax.structures._distribution import Batch
from cvljax.structures._listing import Listing
from cvljax.structures._log_space import rescale
from cvljax.structures._programs.programmed import Programmed
from cvljax.structures._programs.recursion import Recursion
from cvljax.structures._sequence import as_transitions


@dataclasses.dataclass(frozen=True)
class Segmentation(Listing, Programmed):
    """Segments of up to W steps that tile T steps, each with one of K labels.

    Scores are `(*batch, T, W, K)`, indexed by a segment's first step, its length less 1 and its
    label. An outcome is those three numbers for each segment, `(*batch, T, 3)`. `lengths` gives the
    real number of steps. Segments that overrun it are ignored.

    Scores may also be a pair `(segments, transition)`, as for a `Sequence`. Transition t, from 0,
    is taken where a segment starts at step t + 1. SparseMAP does not penalise transitions.

    Examples:
        >>> scores = jnp.zeros((3, 2, 1)).at[1, 1].set(1.0)
        >>> Segmentation().to_outcome(Segmentation().argmax(scores)).tolist()
        [[0, 0, 0], [1, 1, 0], [-1, -1, -1]]
    """

    _oracle = Programmed._oracle

    def _batched(self, scores: Any, lengths: Any) -> Batch:
        paired = isinstance(scores, tuple)
        if paired and len(scores) != 2:
            raise ValueError("scores must be an array, or a pair (segments, transition).")
        segments = as_float(scores[0] if paired else scores, "scores")
        if segments.ndim < 3 or 0 in segments.shape[-3:]:
            raise ValueError(f"scores must have shape (*batch, T, W, K), not {segments.shape}.")
        batch, (steps, _, labels) = segments.shape[:-3], segments.shape[-3:]
        scores = (segments, as_transitions(scores[1], batch, steps, labels)) if paired else segments
        return Batch(scores, as_lengths(lengths, batch, steps), batch)

    def _most_parts(self, shape: tuple[int, ...]) -> int:
        return shape[0]

    def _real_parts(self, scores: Any, lengths: Array) -> Any:
        segments = scores[0] if isinstance(scores, tuple) else scores
        first, more = (
            lax.broadcasted_iota(jnp.int32, segments.shape, lengths.ndim + axis) for axis in (0, 1)
        )
        real = first + more < expand_like(lengths, segments)
        if not isinstance(scores, tuple):
            return real
        moves = below(lengths - 1, scores[1].shape[-3])[..., None, None]
        return real, jnp.broadcast_to(moves, scores[1].shape)

    def _implied(self, outcome: Array, scores: Any) -> list[Array]:
        if not isinstance(scores, tuple):
            return []
        first, more, label = jnp.unstack(outcome, axis=-1)
        follows = jnp.where(first < 0, -2, first + more + 1)[..., None, :] == first[..., :, None]
        before = jnp.max(jnp.where(follows, label[..., None, :], -1), -1)
        return [jnp.stack([first - 1, before, label], axis=-1)]

    def _fits(self, outcome: Array, lengths: Array) -> Array:
        return jnp.sum(outcome[..., 1] + 1, -1, where=outcome[..., 0] >= 0) == lengths[..., None]

    def _program(self, recursion: Recursion, scores: Any, lengths: Array) -> Array:
        if isinstance(scores, tuple):
            segments, moves = scores[0], jnp.pad(scores[1], ((1, 0), (0, 0), (0, 0)))
        else:
            segments, moves = recursion.choose(scores, -1)[..., None], None

        def back(rests: Array, row: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
            """`rests[w, a]` scores all that follows a segment of w + 1 steps with the label a."""
            step, segments, moves = row
            rest = recursion.choose(segments + rests)
            if moves is not None:
                rest = recursion.choose(moves.T + rest[:, None])
            return rescale(jnp.concatenate([jnp.where(step == lengths, 0, rest)[None], rests[:-1]]))

        steps, none = indices(len(segments)), jnp.full_like(segments[0], -jnp.inf)
        start = jnp.where((indices(len(none)) == 0)[:, None] & (lengths == len(steps)), 0, none)
        rows = steps[::-1], segments[::-1], None if moves is None else moves[::-1]
        rests, scales = recursion.scan(back, start, rows)
        return jnp.asarray(rests[0, 0] + jnp.sum(scales))
