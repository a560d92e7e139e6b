"""Shannon entropy that is safe at zero."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from cvljax._core.arrays import as_float, widen
from cvljax._core.mixture import Mixture


def entropy(distribution: Mixture | Float[ArrayLike, "*batch k"]) -> Float[Array, "*batch"]:
    r"""The Shannon entropy in nats, $-\sum_{z:\,p(z) > 0} p(z) \log p(z)$.

    A probability of zero adds nothing and gets zero gradient.

    Args:
        distribution: A `Mixture`, or probabilities along the last axis.

    Examples:
        >>> round(float(entropy(jnp.array([0.5, 0.5, 0.0]))), 4)
        0.6931
    """
    probs = distribution.probs if isinstance(distribution, Mixture) else distribution
    probs = as_float(probs, "distribution")
    if probs.ndim == 0:
        raise ValueError("distribution needs an axis of outcomes, but is a scalar.")
    safe = jnp.where(probs == 0, 1, widen(probs))
    return jnp.sum(-safe * jnp.log(safe), axis=-1).astype(probs.dtype)
