"""Bottom-up and top-down attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from cvljax.nn._layers import GRU, NormedLinear, dropout, embedding_table


class RegionAttention(nnx.Module):
    """The pass that UpDn and Pythia share. They differ in `read` and in their widths."""

    attention_dropout: float
    dropout: float
    region_key: NormedLinear
    question_key: NormedLinear
    attention: NormedLinear
    image: NormedLinear
    question: NormedLinear
    joint: NormedLinear
    answer: NormedLinear

    def read(
        self, words: Float[Array, "batch length embedding"], word_mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch question"]:
        """The question's encoding."""
        raise NotImplementedError

    def attend(
        self,
        question: Float[Array, "batch question"],
        region_keys: Float[Array, "batch regions hidden"],
        *,
        keys: Array | None = None,
    ) -> Float[Array, "batch regions"]:
        """The attention scores, from `region_key(regions)`."""
        match = jax.nn.relu(region_keys) * jax.nn.relu(self.question_key(question))[:, None]
        return self.attention(dropout(match, self.attention_dropout, keys, 0))[..., 0]

    def classify(
        self,
        question: Float[Array, "batch question"],
        image: Float[Array, "batch width"],
        *,
        keys: Array | None = None,
    ) -> Float[Array, "batch answers"]:
        """The answers' logits, from the attended features."""
        relu = jax.nn.relu
        joint = relu(self.joint(relu(self.image(image)) * relu(self.question(question))))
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
        question = self.read(words, word_mask)
        regions = jnp.where(region_mask[..., None], regions, 0)
        scores = self.attend(question, self.region_key(regions), keys=keys)
        image = jnp.einsum("br,brw->bw", jax.nn.softmax(scores, where=region_mask), regions)
        return self.classify(question, image, keys=keys)


class UpDn(RegionAttention):
    """A question attends to an image's regions, and their product scores the answers.

    The model takes embeddings, which is where counterfactuals are mixed; `embed` makes them
    from word ids. A call is `read`, `attend`, a softmax and `classify`, which can be joined
    in other ways.

    Args:
        words: The size of the vocabulary.
        answers: The number of answers.
        region_width: The width of a region's features.
        embedding: The width of a word embedding.
        hidden: The width of the GRU and of the joint layers.
        attention_dropout: The rate before the attention scores.
        dropout: The rate before the answer scores.

    References:
        Anderson et al. (2018), Bottom-Up and Top-Down Attention for Image Captioning and
        Visual Question Answering, arXiv:1707.07998.
    """

    def __init__(
        self,
        words: int,
        answers: int,
        region_width: int,
        *,
        embedding: int = 300,
        hidden: int = 1024,
        attention_dropout: float = 0.2,
        dropout: float = 0.5,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention_dropout, self.dropout = attention_dropout, dropout
        self.question_width = hidden
        self.embed = embedding_table(words, embedding, rngs)
        self.reader = GRU(embedding, hidden, rngs=rngs)
        self.region_key = NormedLinear(region_width, hidden, rngs=rngs)
        self.question_key = NormedLinear(hidden, hidden, rngs=rngs)
        self.attention = NormedLinear(hidden, 1, rngs=rngs)
        self.image = NormedLinear(region_width, hidden, rngs=rngs)
        self.question = NormedLinear(hidden, hidden, rngs=rngs)
        self.joint = NormedLinear(hidden, 2 * hidden, rngs=rngs)
        self.answer = NormedLinear(2 * hidden, answers, rngs=rngs)

    def read(
        self, words: Float[Array, "batch length embedding"], word_mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch question"]:
        return self.reader(words, word_mask)
