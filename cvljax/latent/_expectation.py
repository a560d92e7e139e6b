"""Expectations whose cost follows the support."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from cvljax._arrays import as_float, batch_size, check_count
from cvljax._mixture import Mixture
from cvljax.latent._packed import reduce_support
from cvljax.latent._reductions import Collect, LogSum, Reduction, Sum


def expectation(
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | Float[ArrayLike, "batch k"],
    inputs: Any,
    *,
    chunk_size: int | None = None,
) -> Any:
    r"""Sum `fn` over the outcomes with non-zero probability, and pay for those alone.

    $$E_i = \sum_{z:\,p_i(z) \ne 0} p_i(z)\, \mathrm{fn}(x_i, z)$$

    The non-zero (example, outcome) pairs of the whole batch are packed into chunks, and a
    loop runs as many chunks as there are. Nothing is truncated, supports of any size share
    one compilation, and the backward pass holds one chunk's activations at a time.

    Gradients reach the probabilities, `inputs` and whatever `fn` closes over. `fn` is never
    called on an outcome of probability zero, and such a probability gets no gradient.
    `jax.grad` and `jax.hessian` work; `jax.jvp` and `grad` of `grad` do not.

    Args:
        fn: Maps one example's inputs and one outcome to a pytree of arrays. It may close over
            parameters or a Flax module. It must change no state, use no collectives and take
            any random key from `inputs`, because the backward pass runs it again.
        distribution: A `Mixture` with one batch axis, or probabilities of shape
            `(batch, k)`, whose outcome is the class index.
        inputs: A pytree whose leaves have a leading batch axis, or `None`.
        chunk_size: The most pairs that run at once; what is left runs in quarter chunks.
            The default is four times the batch, kept between 32 and 1024.

    Returns:
        `fn`'s pytree with a leading batch axis. An example with no support gives zeros.

    Examples:
        >>> losses = jnp.array([[2.0, 4.0, jnp.inf]])
        >>> expectation(lambda x, z: x[z], jnp.array([[0.75, 0.25, 0.0]]), losses).tolist()
        [2.5]
    """
    return _over_support(Sum(), fn, distribution, inputs, chunk_size)


def log_expectation(
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | Float[ArrayLike, "batch k"],
    inputs: Any,
    *,
    chunk_size: int | None = None,
) -> Any:
    r"""The log of the expectation of `exp(fn)`: a marginal likelihood, without overflow.

    $$\log \sum_{z:\,p_i(z) \ne 0} p_i(z) \exp \mathrm{fn}(x_i, z)$$

    The arguments are those of `expectation`. `fn` may return `-inf`. An example with no
    support is taken for padding and gives zeros.

    Examples:
        >>> log_likelihoods = jnp.array([[-1000.0, -1000.0]])
        >>> probs = jnp.array([[0.5, 0.5]])
        >>> round(float(log_expectation(lambda x, z: x[z], probs, log_likelihoods)[0]), 2)
        -1000.0
    """
    return _over_support(LogSum(), fn, distribution, inputs, chunk_size)


def map_support(
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | Float[ArrayLike, "batch k"],
    inputs: Any,
    *,
    chunk_size: int | None = None,
) -> Any:
    """Evaluate `fn` on every outcome in the support, without the sum.

    The arguments are those of `expectation`. The probabilities only choose the outcomes, so
    they get no gradient.

    Returns:
        `fn`'s pytree with leading axes `(batch, slots)`, and zeros in unused slots.

    Examples:
        >>> probs = jnp.array([[0.5, 0.0, 0.5]])
        >>> map_support(lambda x, z: x + z, probs, jnp.array([10])).tolist()
        [[10, 0, 12]]
    """
    return _over_support(Collect(), fn, distribution, inputs, chunk_size)


def _over_support(
    reduction: Reduction,
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | ArrayLike,
    inputs: Any,
    chunk_size: int | None,
) -> Any:
    outcomes = None
    if isinstance(distribution, Mixture):
        outcomes, distribution = jnp.asarray(distribution.outcomes), distribution.probs
    probs = as_float(distribution, "distribution")
    if probs.ndim != 2 or probs.size == 0:
        raise ValueError(
            f"distribution must have non-empty probabilities of shape (batch, slots), not "
            f"{probs.shape}. Reshape or vmap over any further batch axes."
        )
    if outcomes is not None and outcomes.shape[:2] != probs.shape:
        raise ValueError(
            f"distribution has outcomes of shape {outcomes.shape} for probabilities of shape "
            f"{probs.shape}."
        )
    inputs = jax.tree.map(jnp.asarray, inputs)
    batch = batch_size(inputs, "inputs", len(probs))
    if chunk_size is None:
        chunk_size = min(max(4 * batch, 32), 1024)
    check_count(chunk_size, "chunk_size")
    return reduce_support(reduction, fn, probs, outcomes, inputs, min(chunk_size, probs.size))
