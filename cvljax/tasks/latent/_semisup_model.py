"""A VAE whose discrete latent variable is the class."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from cvljax._core.arrays import is_float
from cvljax.nn._layers import MLP


class SemiSupervisedVAE(nnx.Module):
    """A classifier q(z | x), a Gaussian style q(h | x, z) and a Bernoulli decoder p(x | h, z).

    `classifier(x)` gives the classes' scores, and `negative_elbo` is the function to sum over z.

    Args:
        pixels: The length of a flat image.
        classes: The number of classes.
        style: The width of h.
        hidden: The width of the encoder and the decoder; the classifier's is twice that.

    References:
        Kingma et al. (2014), Semi-Supervised Learning with Deep Generative Models,
        arXiv:1406.5298, with the sizes of Correia et al. (2020), arXiv:2007.01919.
    """

    def __init__(
        self, pixels: int, classes: int = 10, *, style: int = 8, hidden: int = 128, rngs: nnx.Rngs
    ) -> None:
        self.classes = classes
        self.classifier = MLP([pixels, *[2 * hidden] * 3, classes], rngs=rngs)
        self.encoder = MLP([pixels + classes, hidden, hidden, 2 * style], rngs=rngs)
        self.decoder = MLP([style + classes, hidden, hidden, pixels], rngs=rngs)

    def negative_elbo(
        self,
        x: Float[Array, "*batch pixels"],
        z: Int[Array, "*batch"] | Float[Array, "*batch classes"],
        noise: Float[Array, "*batch style"],
    ) -> Float[Array, "*batch"]:
        """The reconstruction loss of one draw of h, made from standard `noise`, plus h's KL.

        `z` is the class's index, or floating-point weights over the classes.
        """
        z = jnp.asarray(z)
        label = z if is_float(z) else jax.nn.one_hot(z, self.classes, dtype=x.dtype)
        mean, log_std = jnp.split(self.encoder(jnp.concatenate([x, label], -1)), 2, axis=-1)
        logits = self.decoder(jnp.concatenate([mean + jnp.exp(log_std) * noise, label], -1))
        divergence = (mean**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std
        return jnp.sum(jax.nn.softplus(logits) - x * logits, -1) + jnp.sum(divergence, -1)

    def reconstruct(self, x: Float[Array, "*batch pixels"]) -> Float[Array, "*batch pixels"]:
        """The pixels' means, from the likeliest class and the mean of its style."""
        label = jax.nn.one_hot(jnp.argmax(self.classifier(x), -1), self.classes, dtype=x.dtype)
        mean, _ = jnp.split(self.encoder(jnp.concatenate([x, label], -1)), 2, axis=-1)
        return jax.nn.sigmoid(self.decoder(jnp.concatenate([mean, label], -1)))
