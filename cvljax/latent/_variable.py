"""A batch of latent variables of any structure, with each example's parts in one flat vector.

An outcome is its indicators here, so that a relaxed one has the same shape.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.arrays import as_float_tree, widen
from cvljax._core.keys import noise
from cvljax.structures import BitVector, Categorical
from cvljax.structures._distribution import Distribution
from cvljax.structures._examples import one_example, per_example
from cvljax.structures._log_space import CERTAIN
from cvljax.structures._polytopes.indicators import describe
from cvljax.structures._polytopes.polytope import flatten, unflatten
from cvljax.structures._structure import available, keeps_stale_top_k, overrides
from cvljax.structures._vectors import mask_vector

MAX_ENUMERATED_BITS = 16


@dataclasses.dataclass(frozen=True)
class Variable:
    structure: Any
    example: Any
    """The shapes of one example's scores, in working precision."""
    scores: Array
    """Shape `(batch, parts)`. Padding is -inf if it is known, and a bad row is NaN throughout."""
    lengths: Any

    @classmethod
    def of(cls, structure: Any, scores: Any, lengths: Any) -> "Variable":
        if type(structure) in (Categorical, BitVector):
            scores = widen(mask_vector(scores, lengths))
            _check_batch(scores.shape[:-1], scores.shape)
            return cls(structure, one_example(scores, scores.shape[:1]), scores, None)
        like_indicators = getattr(structure, "_like_indicators", as_float_tree)
        scores = jax.tree.map(widen, like_indicators(scores))
        polytope, *described = describe(structure, scores, lengths)
        bad = polytope.problem(*described).bad
        _check_batch(bad.shape, jax.tree.leaves(scores)[0].shape)
        if isinstance(structure, Distribution):
            scores, lengths, _ = structure._batched(scores, lengths)
            scores = structure._cleaned(scores, lengths)[0]
        flat, lengths = flatten(scores, bad.shape), per_example(lengths, bad.shape)
        if hasattr(structure, "_real_parts"):
            flat = jnp.where(
                flatten(structure._real_parts(scores, lengths), bad.shape), flat, -jnp.inf
            )
        flat = jnp.where(bad[:, None], jnp.nan, jnp.where(flat < jnp.inf, flat, 0))
        return cls(structure, one_example(scores, bad.shape), flat, lengths)

    @property
    def bits(self) -> bool:
        return type(self.structure) is BitVector

    @property
    def independent(self) -> bool:
        return self.bits and self.structure._binding(self.scores) is None

    @property
    def is_vector(self) -> bool:
        """Whether its outcomes are the same for every example, and so can be listed once."""
        return self.bits or type(self.structure) is Categorical

    @property
    def has_gibbs(self) -> bool:
        return isinstance(self.structure, Distribution) and not overrides(self.structure)

    @property
    def has_top_k(self) -> bool:
        return "top_k" in available(self.structure) and not keeps_stale_top_k(self.structure)

    def with_scores(self, scores: Array) -> "Variable":
        return dataclasses.replace(self, scores=scores)

    def shaped(self, flat: Array | None = None) -> Any:
        """In the structure's layout, with any leading axes; by default the scores."""
        return unflatten(self.scores if flat is None else flat, self.example, 0)

    def _flat(self, parts: Any) -> Array:
        return flatten(parts, self.scores.shape[:1])

    def feasible(self) -> Array:
        """Whether each example has an outcome, as far as its structure can tell."""
        if self.is_vector:
            least = (self.structure.exactly or 0) if self.bits else 1
            return jnp.sum(self.scores != -jnp.inf, axis=-1) >= least
        if not self.has_top_k:
            return jnp.ones(self.scores.shape[:1], bool)
        scores = self.shaped(lax.stop_gradient(self.scores))
        return jnp.asarray(self.structure.top_k(scores, 1, self.lengths)[1][:, 0] != -jnp.inf)

    def indicators(self, outcomes: Array) -> Array:
        """Flat, for outcomes with any leading axes."""
        like = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.example)
        parts = outcomes.astype(self.scores.dtype)
        if "to_indicators" in available(self.structure):
            parts = self.structure.to_indicators(outcomes, like)
        elif not isinstance(like, Array):
            return parts
        first, shape = jax.tree.leaves(parts)[0], jax.tree.leaves(like)[0].shape
        return flatten(parts, first.shape[: first.ndim - len(shape)])

    def outcomes(self) -> tuple[Array, Array]:
        """For a vector: every outcome's code, and its score for each example."""
        width = self.scores.shape[-1]
        if not self.bits:
            return jnp.arange(width, dtype=jnp.int32), self.scores
        every = np.arange(2**width)[:, None] >> np.arange(width) & 1
        counts, most = every.sum(-1), self.structure._binding(self.scores)
        allowed = (counts <= (width if most is None else most)) & (
            counts >= (self.structure.exactly or 0)
        )
        bits = jnp.asarray(every[allowed], jnp.int32)
        return bits, jnp.sum(jnp.where(bits > 0, self.scores[:, None], 0), -1)

    def perturb(self, keys: Array) -> Array:
        """The best outcome under these is a draw only for classes and independent bits."""
        if self.is_vector:
            return jnp.asarray(self.structure._perturbed(keys, self.scores))
        # Centred, as it would otherwise favour the outcomes with more parts.
        return self.scores + (noise(jax.random.gumbel, keys, self.scores) - np.euler_gamma)

    def harden(self, perturbed: Array) -> Array:
        best = self.structure.argmax(self.shaped(lax.stop_gradient(perturbed)), self.lengths)
        return (self._flat(best) > 0).astype(perturbed.dtype)

    def soften(self, perturbed: Array, temperature: Array) -> Array:
        cooled = jnp.clip(perturbed, -CERTAIN, CERTAIN) / temperature
        cooled = jnp.where(perturbed == -jnp.inf, -jnp.inf, cooled)
        return self._flat(self.structure.marginals(self.shaped(cooled), self.lengths))

    def sample(self, keys: Array) -> Array:
        """From the Gibbs distribution. A structure that has none is perturbed."""
        if not self.has_gibbs:
            return self.harden(self.perturb(keys))
        return self.indicators(self.structure.sample(keys, self.shaped(), self.lengths))

    def log_prob(self, z: Array) -> Array:
        """For `z` of shape `(batch, draws, parts)`."""

        def one(z: Array) -> Any:
            return self.structure._log_prob(
                self.shaped(), self.shaped(z), self.lengths, z.shape[:1]
            )

        return jnp.asarray(jax.vmap(one, 1, 1)(z))

    def entropy(self) -> Array:
        if not self.has_gibbs:
            return jnp.full_like(self.scores[:, 0], jnp.nan)
        found: Array = self.structure._entropy(self.shaped(), self.lengths, self.scores.shape[:1])
        return found


def _check_batch(batch: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if len(batch) != 1 or batch[0] == 0:
        raise ValueError(
            f"scores must have one non-empty batch axis, as in (batch, width), not shape {shape}."
        )
