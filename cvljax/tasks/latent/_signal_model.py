"""The two players of the signalling game."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float


class _GatedSender(nnx.Module):
    """The published sender: one small network, shared by every coordinate of an embedding."""

    def __init__(
        self, features: int, symbols: int, width: int, hidden: int, rngs: nnx.Rngs
    ) -> None:
        self.embed = nnx.Linear(features, width, use_bias=False, rngs=rngs)
        self.spread = nnx.Linear(1, hidden, use_bias=False, rngs=rngs)
        self.gather = nnx.Linear(hidden, 1, use_bias=False, rngs=rngs)
        self.score = nnx.Linear(width, symbols, use_bias=False, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        spread = jax.nn.sigmoid(self.spread(self.embed(x)[..., None]))
        return self.score(jax.nn.sigmoid(self.gather(spread))[..., 0]) / 10


class SignalPlayers(nnx.Module):
    """A sender that names an image with one symbol, and a receiver that looks for that image.

    `sender(image)` gives the symbols' scores, `embed(images)` what the receiver sees of the
    candidates, and `guess` its log-probabilities.

    Args:
        features: The width of an image's features.
        symbols: The size of the vocabulary.
        embedding: The width in which symbols and images meet.
        hidden: The hidden width of the published sender; `None` for a linear one.

    References:
        Lazaridou, Peysakhovich and Baroni (2017), Multi-Agent Cooperation and the Emergence of
        (Natural) Language, arXiv:1612.07182, as changed by Correia et al. (2020).
    """

    def __init__(
        self,
        features: int,
        symbols: int = 256,
        *,
        embedding: int = 256,
        hidden: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.sender = (
            nnx.Linear(features, symbols, use_bias=False, rngs=rngs)
            if hidden is None
            else _GatedSender(features, symbols, embedding, hidden, rngs)
        )
        self.embed = nnx.Linear(features, embedding, use_bias=False, rngs=rngs)
        self.meanings = nnx.Param(
            jax.random.normal(rngs.params(), (symbols, embedding), jnp.float32)
        )

    def guess(
        self, embedded: Float[Array, "images embedding"], symbol: Float[Array, " symbols"]
    ) -> Float[Array, " images"]:
        """For one game and one symbol, which is one-hot or relaxed."""
        # This product is a lookup, which rounds nothing.
        meaning = jnp.matmul(symbol, self.meanings[...], precision="highest")
        return jax.nn.log_softmax(embedded @ meaning)
