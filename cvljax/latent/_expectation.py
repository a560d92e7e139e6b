"""Expectations whose cost follows the support."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from cvljax._core.arrays import as_float, check_count
from cvljax._core.loops import flat_batch
from cvljax._core.mixture import Mixture
from cvljax._core.sharding import over_slices
from cvljax.latent._packed import reduce_support
from cvljax.latent._reductions import Collect, LogSum, Reduction, Sum

_STATELESS = (
    "cvljax: fn runs inside a loop, and again in the backward pass, so it cannot change a module's "
    "state or draw from its random stream. For dropout, put one key for each example in `inputs`, "
    "and call dropout(x, rngs=nnx.Rngs(jax.random.fold_in(key, z))), or in Linen dropout(x, "
    "rng=...). Use running averages for batch statistics, and create parameters outside fn."
)


def expectation(
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | Float[ArrayLike, "*batch k"],
    inputs: Any,
    *,
    chunk_size: int | None = None,
    group: bool | None = None,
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
        distribution: A `Mixture`, or probabilities of shape `(*batch, k)`, whose outcome is the
            class index.
        inputs: A pytree whose leaves have the leading axes `batch`, or `None`.
        chunk_size: The most pairs that run at once; what is left runs in quarter chunks.
            The default is four times the number of examples, kept between 32 and 1024. Grouped,
            it is twice the examples per class, kept between 128 and 1024. A symbolic batch size,
            under `jax.export`, counts as 64.
        group: Whether each chunk holds one outcome, so that `W[z]` is one slice and `lax.switch`
            runs one branch. That suits experts, and wastes work on classes that few examples
            share. By default the cheaper way is estimated from `fn`. It needs outcomes that are
            single integers, and changes results only by rounding.

    Returns:
        `fn`'s pytree with the leading axes `batch`. An example with no support gives zeros.

    Examples:
        >>> losses = jnp.array([[2.0, 4.0, jnp.inf]])
        >>> expectation(lambda x, z: x[z], jnp.array([[0.75, 0.25, 0.0]]), losses).tolist()
        [2.5]
    """
    return _over_support(Sum(), fn, distribution, inputs, chunk_size, group)


def log_expectation(
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | Float[ArrayLike, "*batch k"],
    inputs: Any,
    *,
    chunk_size: int | None = None,
    group: bool | None = None,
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
    return _over_support(LogSum(), fn, distribution, inputs, chunk_size, group)


def map_support(
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | Float[ArrayLike, "*batch k"],
    inputs: Any,
    *,
    chunk_size: int | None = None,
    group: bool | None = None,
) -> Any:
    """Evaluate `fn` on every outcome in the support, without the sum.

    The arguments are those of `expectation`. The probabilities only choose the outcomes, so
    they get no gradient.

    Returns:
        `fn`'s pytree with leading axes `(*batch, slots)`, and zeros in unused slots.

    Examples:
        >>> probs = jnp.array([[0.5, 0.0, 0.5]])
        >>> map_support(lambda x, z: x + z, probs, jnp.array([10])).tolist()
        [[10, 0, 12]]
    """
    return _over_support(Collect(), fn, distribution, inputs, chunk_size, group)


def _over_support(
    reduction: Reduction,
    fn: Callable[[Any, Array], Any],
    distribution: Mixture | ArrayLike,
    inputs: Any,
    chunk_size: int | None,
    group: bool | None,
) -> Any:
    mixture = distribution if isinstance(distribution, Mixture) else None
    probs = as_float(
        distribution.probs if isinstance(distribution, Mixture) else distribution, "distribution"
    )
    if probs.ndim == 0 or probs.size == 0:
        raise ValueError(
            f"distribution must have non-empty probabilities of shape (*batch, slots), not "
            f"{probs.shape}."
        )
    batch, outcomes = probs.shape[:-1], None
    classes: int | None = probs.shape[-1]
    if mixture is not None:
        outcomes = jnp.asarray(mixture.outcomes)
        if outcomes.shape[: probs.ndim] != probs.shape:
            raise ValueError(
                f"distribution has outcomes of shape {outcomes.shape} for probabilities of shape "
                f"{probs.shape}."
            )
        shape = getattr(mixture.marginals, "shape", ())
        classes = math.prod(shape[len(batch) :]) if shape else None
        if outcomes.ndim > probs.ndim:
            if group:
                raise ValueError(
                    f"group=True needs outcomes that are single integers, but each has shape "
                    f"{outcomes.shape[probs.ndim :]}."
                )
            group = False
    inputs = jax.tree.map(jnp.asarray, inputs)
    for path, leaf in jax.tree_util.tree_leaves_with_path(inputs):
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"inputs{jax.tree_util.keystr(path)} has shape {leaf.shape}, but needs the "
                f"distribution's leading batch axes {batch}."
            )
    if chunk_size is not None:
        check_count(chunk_size, "chunk_size")
    options: Any = {"classes": classes, "chunk_size": chunk_size, "group": group}

    def reduce(own: tuple[Array, Array | None, Any]) -> Any:
        return flat_batch(
            lambda flat: reduce_support(reduction, _explained(fn), *flat, **options),
            own,
            own[0].shape[:-1],
        )

    args = probs, outcomes, inputs
    return over_slices(reduce, args) if batch else reduce(args)


def _explained(fn: Callable[[Any, Array], Any]) -> Callable[[Any, Array], Any]:
    def call(x: Any, z: Array) -> Any:
        try:
            return fn(x, z)
        except Exception as error:
            # NNX's and Linen's errors, by name because the core does not import Flax.
            if type(error).__name__ in ("TraceContextError", "JaxTransformError"):
                error.add_note(_STATELESS)
            raise

    return call
