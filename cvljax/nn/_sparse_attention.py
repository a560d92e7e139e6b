"""Attention with exact zeros, for Flax's multi-head layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from cvljax.simplex import entmax


def sparse_attention(
    query: Float[Array, "*batch queries heads depth"],
    key: Float[Array, "*batch keys key_heads depth"],
    value: Float[Array, "*batch keys key_heads width"],
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.5,
    is_causal: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
) -> Float[Array, "*batch queries heads width"]:
    """Dot-product attention with `entmax` in place of the softmax.

    Pass it as `attention_fn` to `nnx.MultiHeadAttention` or to Linen's
    `MultiHeadDotProductAttention`, and set `alpha` with `functools.partial`. Those layers give the
    other arguments. It has no parameters, so a trained model's weights still load. All scores are
    computed, so it saves no time or memory.

    Args:
        query: Each head's queries.
        key: Its keys. With fewer heads than the queries', each serves a group of those.
        value: Its values.
        bias: Added to the scores `(*batch, heads, queries, keys)`.
        mask: Broadcasts to the scores; false or zero hides a key. A query with none gives zeros.
        alpha: 1 is the softmax and 2 is sparsemax. One number, or one for each head.
        is_causal: Whether to hide the keys after each query's own position.
        dropout_rate: The share of the weights to drop.
        dropout_rng: The key for that.
        broadcast_dropout: Whether all heads and examples drop the same ones.
        deterministic: Whether to skip dropout.
        dtype: The type to compute in; by default that of the inputs.
        precision: That of the two products.
        module: The layer in which to sow the weights, as `attention_weights`.

    Examples:
        >>> layer = nnx.MultiHeadAttention(
        ...     2, 8, attention_fn=sparse_attention, decode=False, rngs=nnx.Rngs(0)
        ... )
        >>> jax.eval_shape(lambda x: layer(x), jnp.ones((3, 5, 8))).shape
        (3, 5, 8)

    References:
        Correia, Niculae and Martins (2019), Adaptively Sparse Transformers, arXiv:1909.00015.
    """
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    heads, alphas = query.shape[-2], jnp.shape(alpha)
    if heads % key.shape[-2]:
        raise ValueError(f"key has {key.shape[-2]} heads, which cannot serve {heads} of query.")
    if alphas not in ((), (heads,)):
        raise ValueError(f"alpha must be a number or have shape ({heads},), not {alphas}.")
    key, value = (jnp.repeat(x.astype(dtype), heads // x.shape[-2], axis=-2) for x in (key, value))
    query = query.astype(dtype) * query.shape[-1] ** -0.5
    scores = jnp.einsum("...qhd,...khd->...hqk", query, key, precision=precision)
    scores = scores if bias is None else scores + bias
    where = jnp.broadcast_to(True if mask is None else jnp.asarray(mask, bool), scores.shape)
    if is_causal:
        where &= jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool)
    alpha = jnp.reshape(alpha, (heads, 1, 1)) if alphas else alpha
    weights = entmax(scores, alpha, where=where).astype(dtype)
    if module is not None:
        collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
        module.sow(collection, "attention_weights", weights)
    if dropout_rate > 0 and not deterministic:
        if dropout_rng is None:
            raise ValueError("dropout_rate needs a dropout_rng, or deterministic=True.")
        shape = weights.shape[-2:] if broadcast_dropout else weights.shape
        kept = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, shape)
        weights = jnp.where(kept, weights / (1 - dropout_rate), 0)
    return jnp.einsum("...hqk,...khd->...qhd", weights, value, precision=precision)
