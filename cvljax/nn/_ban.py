"""Bilinear attention between a question's words and an image's regions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from cvljax._core.arrays import check_count
from cvljax.nn._layers import GRU, NormedLinear, dropout, embedding_table

# The attention's rank, as a multiple of `hidden`.
_RANK = 3


class _Glimpse(nnx.Module):
    def __init__(self, region_width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.image = NormedLinear(region_width, hidden, rngs=rngs)
        self.question = NormedLinear(hidden, hidden, rngs=rngs)
        self.project = NormedLinear(hidden, hidden, rngs=rngs)

    def __call__(self, states: Array, regions: Array, weights: Array) -> Array:
        seen = jnp.einsum("blr,brh->blh", weights, jax.nn.relu(self.image(regions)))
        return self.project(jnp.sum(seen * jax.nn.relu(self.question(states)), axis=1))


class BAN(nnx.Module):
    """Attention over pairs of a word and a region, in glimpses that each add to every word.

    It is called as `UpDn` is. A call is `read`, `attend` and `classify`. Unlike the authors'
    code it has no counting module, which needs a detector's boxes, it ignores a question's
    padding, and it has no dropout before its other layers.

    Args:
        words: The size of the vocabulary.
        answers: The number of answers.
        region_width: The width of a region's features.
        embedding: The width of a word embedding.
        hidden: The width of the GRU and of the joint layers.
        glimpses: The number of attention maps.
        attention_dropout: The rate on the regions' keys.
        dropout: The rate before the answer scores.

    References:
        Kim, Jun and Zhang (2018), Bilinear Attention Networks, arXiv:1805.07932.
    """

    def __init__(
        self,
        words: int,
        answers: int,
        region_width: int,
        *,
        embedding: int = 300,
        hidden: int = 1024,
        glimpses: int = 8,
        attention_dropout: float = 0.5,
        dropout: float = 0.5,
        rngs: nnx.Rngs,
    ) -> None:
        check_count(glimpses, "glimpses")
        self.attention_dropout, self.dropout = attention_dropout, dropout
        self.question_width = hidden
        self.embed = embedding_table(words, embedding, rngs)
        self.reader = GRU(embedding, hidden, rngs=rngs)
        self.region_key = NormedLinear(region_width, _RANK * hidden, rngs=rngs)
        self.word_key = NormedLinear(hidden, _RANK * hidden, rngs=rngs)
        self.maps = nnx.Param(jax.random.normal(rngs.params(), (glimpses, _RANK * hidden), "f4"))
        self.maps_norm = nnx.Param(jnp.linalg.norm(self.maps[...]))
        self.glimpses = nnx.data([_Glimpse(region_width, hidden, rngs) for _ in range(glimpses)])
        self.joint = NormedLinear(hidden, 2 * hidden, rngs=rngs)
        self.answer = NormedLinear(2 * hidden, answers, rngs=rngs)

    def read(
        self, words: Float[Array, "batch length embedding"], word_mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch length hidden"]:
        """The state after each word."""
        return self.reader.states(words, word_mask)

    def attend(
        self,
        states: Float[Array, "batch length hidden"],
        word_mask: Bool[Array, "batch length"],
        region_keys: Float[Array, "batch regions rank"],
        region_mask: Bool[Array, "batch regions"],
        *,
        mapping: Callable[..., Array] = jax.nn.softmax,
        keys: Array | None = None,
    ) -> Float[Array, "batch glimpses length regions"]:
        """Each glimpse's distribution over the real pairs, from `region_key(regions)`.

        `mapping` may also be `cvljax.sparsemax`.
        """
        maps = self.maps[...] * (self.maps_norm[...] / jnp.linalg.norm(self.maps[...]))
        asked = jax.nn.relu(self.word_key(states))[:, None] * maps[None, :, None]
        shown = dropout(jax.nn.relu(region_keys), self.attention_dropout, keys, 0)
        scores = jnp.einsum("bglk,brk->bglr", asked, shown)
        real = (word_mask[:, :, None] & region_mask[:, None]).reshape(len(scores), 1, -1)
        return mapping(scores.reshape(*scores.shape[:2], -1), where=real).reshape(scores.shape)

    def classify(
        self,
        states: Float[Array, "batch length hidden"],
        word_mask: Bool[Array, "batch length"],
        regions: Float[Array, "batch regions width"],
        weights: Float[Array, "batch glimpses length regions"],
        *,
        keys: Array | None = None,
    ) -> Float[Array, "batch answers"]:
        """The answers' logits."""
        for index, glimpse in enumerate(self.glimpses):
            states += glimpse(states, regions, weights[:, index])[:, None]
        joint = jax.nn.relu(self.joint(states.sum(1, where=word_mask[..., None])))
        return self.answer(dropout(joint, self.dropout, keys, 1))

    def __call__(
        self,
        words: Float[Array, "batch length embedding"],
        word_mask: Bool[Array, "batch length"],
        regions: Float[Array, "batch regions width"],
        region_mask: Bool[Array, "batch regions"],
        *,
        keys: Array | None = None,
    ) -> Float[Array, "batch answers"]:
        """The answers' logits. `keys`, one per example, switches dropout on."""
        states, regions = self.read(words, word_mask), jnp.where(region_mask[..., None], regions, 0)
        weights = self.attend(states, word_mask, self.region_key(regions), region_mask, keys=keys)
        return self.classify(states, word_mask, regions, weights, keys=keys)
