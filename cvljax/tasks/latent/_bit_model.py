"""A VAE whose latent variable is a vector of bits."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer

from cvljax.nn._layers import MLP
from cvljax.structures import BitVector
from cvljax.tasks.latent._pixels import pixel_loss

_LEVELS, _RANK = 256, 5


class BitVAE(nnx.Module):
    """An encoder to the bits' scores, and a decoder to a softmax over each pixel's 256 levels.

    `encoder(x)` takes pixels from 0 to 1, and `distortion` is the function to sum over z.

    Args:
        pixels: The length of a flat image.
        bits: The number of bits.
        hidden: The width of the one hidden layer on each side.

    References:
        Correia et al. (2020), Efficient Marginalization of Discrete and Structured Latent
        Variables via Sparsity, arXiv:2007.01919.
    """

    def __init__(self, pixels: int, bits: int, *, hidden: int = 128, rngs: nnx.Rngs) -> None:
        self.encoder = MLP([pixels, hidden, bits], rngs=rngs)
        self.decoder = MLP([bits, hidden, pixels * _RANK], rngs=rngs)
        self.levels = nnx.Linear(_RANK, _LEVELS, rngs=rngs)

    def distortion(
        self, image: Integer[Array, " pixels"], z: Float[Array, " bits"]
    ) -> Float[Array, ""]:
        """-log p(image | z) in nats, for one image with levels from 0 to 255."""
        codes, layer = self.decoder(z).reshape(-1, _RANK), self.levels
        assert layer.bias is not None
        return pixel_loss(codes, layer.kernel[...], layer.bias[...], image.astype(jnp.int32))

    def reconstruct(
        self, x: Float[Array, "*batch pixels"], budget: int | None = None
    ) -> Float[Array, "*batch pixels"]:
        """The pixels' means, from the likeliest bits within the budget. Pixels run from 0 to 1."""
        codes = self.decoder(BitVector(budget).argmax(self.encoder(x))).reshape(*x.shape, _RANK)
        greys = jnp.linspace(0, 1, _LEVELS, dtype=x.dtype)
        # Rounded, the probabilities could sum to more than 1, and a mean leave the range.
        return jnp.matmul(jax.nn.softmax(self.levels(codes)), greys, precision="highest")
