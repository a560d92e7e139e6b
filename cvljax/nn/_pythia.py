"""Pythia's network for visual question answering."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from cvljax.nn._layers import GRU, NormedLinear, embedding_table
from cvljax.nn._updn import RegionAttention

_GLIMPSES = 2


class Pythia(RegionAttention):
    """UpDn with attention over the question's words too, and wider joint layers.

    It is called as `UpDn` is, and has the same parts. It reads one set of regions, where the
    original also reads a ResNet-152 grid.

    Args:
        words: The size of the vocabulary.
        answers: The number of answers.
        region_width: The width of a region's features.
        embedding: The width of a word embedding.
        hidden: The width of the GRU. A question is two glimpses of its states.
        fusion: The width of the joint layers.
        attention_dropout: The rate before the regions' attention scores.
        dropout: The rate before the answer scores.

    References:
        Jiang et al. (2018), Pythia v0.1: the Winning Entry to the VQA Challenge 2018,
        arXiv:1807.09956.
    """

    def __init__(
        self,
        words: int,
        answers: int,
        region_width: int,
        *,
        embedding: int = 300,
        hidden: int = 1024,
        fusion: int = 5000,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention_dropout, self.dropout = attention_dropout, dropout
        self.question_width = width = _GLIMPSES * hidden
        self.embed = embedding_table(words, embedding, rngs)
        self.reader = GRU(embedding, hidden, rngs=rngs)
        self.word_key = NormedLinear(hidden, -(-hidden // 2), rngs=rngs)
        self.glimpses = NormedLinear(-(-hidden // 2), _GLIMPSES, rngs=rngs)
        self.region_key = NormedLinear(region_width, fusion, rngs=rngs)
        self.question_key = NormedLinear(width, fusion, rngs=rngs)
        self.attention = NormedLinear(fusion, 1, rngs=rngs)
        self.image = NormedLinear(region_width, fusion, rngs=rngs)
        self.question = NormedLinear(width, fusion, rngs=rngs)
        # The original's two classifiers, of a word's and of a region's width, side by side.
        self.joint = NormedLinear(fusion, embedding + region_width, rngs=rngs)
        self.answer = NormedLinear(embedding + region_width, answers, rngs=rngs)

    def read(
        self, words: Float[Array, "batch length embedding"], word_mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch question"]:
        states = self.reader.states(words, word_mask)
        scores = self.glimpses(jax.nn.relu(self.word_key(states)))
        weights = jax.nn.softmax(scores, axis=1, where=word_mask[..., None])
        return jnp.einsum("blg,blh->bgh", weights, states).reshape(len(words), -1)
