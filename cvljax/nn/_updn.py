"""Bottom-up and top-down attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from cvljax.nn._layers import GRU, NormedLinear, dropout


class UpDn(nnx.Module):
    """A question attends to an image's regions, and their product scores the answers.

    The model takes embeddings, which is where counterfactuals are mixed; `embed` makes them
    from word ids.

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
        self.embed = nnx.Embed(
            words, embedding, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.reader = GRU(embedding, hidden, rngs=rngs)
        self.region_key = NormedLinear(region_width, hidden, rngs=rngs)
        self.question_key = NormedLinear(hidden, hidden, rngs=rngs)
        self.attention = NormedLinear(hidden, 1, rngs=rngs)
        self.image = NormedLinear(region_width, hidden, rngs=rngs)
        self.question = NormedLinear(hidden, hidden, rngs=rngs)
        self.joint = NormedLinear(hidden, 2 * hidden, rngs=rngs)
        self.answer = NormedLinear(2 * hidden, answers, rngs=rngs)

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
        relu = jax.nn.relu
        question = self.reader(words, word_mask)
        regions = jnp.where(region_mask[..., None], regions, 0)
        match = relu(self.region_key(regions)) * relu(self.question_key(question))[:, None]
        scores = self.attention(dropout(match, self.attention_dropout, keys, 0))[..., 0]
        image = jnp.einsum("br,brw->bw", jax.nn.softmax(scores, where=region_mask), regions)
        joint = relu(self.joint(relu(self.image(image)) * relu(self.question(question))))
        return self.answer(dropout(joint, self.dropout, keys, 1))
