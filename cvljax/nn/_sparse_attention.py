"""Attention with exact zeros, for Flax's multi-head layers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from cvljax._core.arrays import check_range, widen
from cvljax.nn._attention_blocks import (
    Attention,
    Keys,
    Queries,
    Settings,
    attend,
    attend_in_blocks,
    block_rows,
)
from cvljax.nn._platforms import tuned_for_platform

P = ParamSpec("P")


def _refusing_hidden_parameters(fn: Callable[P, Array]) -> Callable[P, Array]:
    """Flax's layers always name `module` and never `alpha`, so with both a closure gave alpha."""

    @functools.wraps(fn)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Array:
        alpha = kwargs.get("alpha")
        if "module" in kwargs and isinstance(alpha, nnx.Param):
            traced = [isinstance(x, jax.core.Tracer) for x in (*jax.tree.leaves(alpha), *args[:1])]
            if traced == [False, True]:
                raise ValueError(
                    "alpha is an nnx.Param inside attention_fn, where Flax cannot see it, so it "
                    "would never learn. Use cvljax.nn.SparseMultiHeadAttention(learn_alpha=True), "
                    "or pass the parameter's value if it is meant to be fixed."
                )
        return fn(*args, **kwargs)

    return checked


@_refusing_hidden_parameters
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
    `MultiHeadDotProductAttention`, which give the other arguments. It has no parameters, so a
    trained model's weights still load. A fixed `alpha` can be set with `functools.partial`; to
    learn it, use `SparseMultiHeadAttention`.

    Long inputs run in blocks of queries, so memory is linear in the length, and a block skips the
    later keys that `is_causal` or `mask` hides from it. A hidden key changes nothing, whatever it
    holds, and a query that sees NaN or an infinity gives NaN.

    Args:
        query: Each head's queries.
        key: Its keys. With fewer heads than the queries', each serves a group of those.
        value: Its values.
        bias: Added to the scores `(*batch, heads, queries, keys)`.
        mask: Broadcasts to the scores; false or zero hides a key. A query with none gives zeros.
        alpha: 1 is the softmax and 2 is sparsemax. One number, or one for each head.
        is_causal: Whether to hide the keys after each query's own position. A single query is a
            step of decoding, and comes after all keys.
        dropout_rate: The share of the weights to drop.
        dropout_rng: The key for that.
        broadcast_dropout: Whether all heads and examples drop the same ones.
        deterministic: Whether to skip dropout.
        dtype: That to which the inputs and the result are rounded; by default the inputs' own.
            Half precision is computed in float32.
        precision: That of the two products.
        module: The layer in which to sow the weights, as `attention_weights`. They are then built
            whole.

    Examples:
        >>> layer = nnx.MultiHeadAttention(
        ...     2, 8, attention_fn=sparse_attention, decode=False, rngs=nnx.Rngs(0)
        ... )
        >>> jax.eval_shape(lambda x: layer(x), jnp.ones((3, 5, 8))).shape
        (3, 5, 8)

    References:
        Correia, Niculae and Martins (2019), Adaptively Sparse Transformers, arXiv:1909.00015.
    """
    dtype = jnp.result_type(query, key, value, 1.0) if dtype is None else dtype
    _check_shapes(query, key, value)
    size, heads, depth = query.shape[-3:]
    if jnp.shape(alpha) not in ((), (heads,)):
        raise ValueError(
            f"alpha must be a number or have shape ({heads},), not {jnp.shape(alpha)}."
        )
    fixed = float(alpha) if isinstance(alpha, int | float) else None
    if fixed is None:
        alpha = jnp.reshape(alpha[...] if isinstance(alpha, nnx.Variable) else alpha, (-1, 1, 1))
    check_range(alpha, "alpha", 1)
    drops = dropout_rate > 0 and not deterministic
    if drops and dropout_rng is None:
        raise ValueError("dropout_rate needs a dropout_rng, or deterministic=True.")
    batch = jnp.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
    shape = (*batch, heads, size, key.shape[-3])
    bias, mask = _like_scores(bias, shape, "bias"), _like_scores(mask, shape, "mask")

    def by_head(x: Array) -> tuple[Array, Array]:
        """Heads first, and zeros for broken vectors, since a weight of zero times NaN is NaN."""
        x = widen(jnp.asarray(x).astype(dtype)).swapaxes(-2, -3)
        x = x if x.shape[-3] == heads else jnp.repeat(x, heads // x.shape[-3], axis=-3)
        x = jnp.broadcast_to(x, (*batch, *x.shape[-3:]))
        finite = jnp.isfinite(x)
        return jnp.where(finite, x, 0), ~finite.all(axis=-1, keepdims=True)

    (query, bad_query), (key, bad_key), (value, bad_value) = map(by_head, (query, key, value))
    own_bias = bias is not None and bias.shape[-2] > 1
    bias = None if bias is None else bias.astype(query.dtype)
    # What a CPU takes whole, so does an accelerator.
    long, seeds = module is None and size > block_rows(shape, True), None
    if long and drops:
        assert dropout_rng is not None
        masks = (1,) * (len(shape) - 2) if broadcast_dropout else shape[:-2]
        seeds = jax.random.key_data(jax.random.split(dropout_rng, (*masks, size)))
    queries = Queries(
        query * depth**-0.5,
        bias if own_bias else None,
        jnp.arange(size),
        seeds,
    )
    keys = Keys(
        key,
        value,
        (bad_key | bad_value).swapaxes(-1, -2),
        None if own_bias else bias,
        mask,
        jnp.asarray(alpha) if fixed is None else None,
        dropout_rng if drops else None,
    )
    causal = is_causal and size > 1
    settings = Settings(fixed or 1.0, causal, dropout_rate, broadcast_dropout, precision, False)
    if long:
        result = tuned_for_platform(
            functools.partial(_attend_long, settings, shape), (queries, keys)
        )
    else:
        result, weights = attend(settings, shape[-1], queries, keys)
    spoiled = result.spoiled | (bad_query & result.seeing)
    if module is not None:
        collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
        module.sow(
            collection, "attention_weights", jnp.where(spoiled, jnp.nan, weights).astype(dtype)
        )
    # Through a product, the NaN reaches this query's gradient too, and no other's.
    nan = jnp.where(spoiled, jnp.nan, 0) * jnp.where(spoiled, query[..., :1], 0)
    return (result.outputs + nan).swapaxes(-2, -3).astype(dtype)


def _attend_long(
    settings: Settings, shape: tuple[int, ...], cpu: bool, args: tuple[Queries, Keys]
) -> Attention:
    count = -(-shape[-2] // block_rows(shape, cpu))
    if count == 1:
        return attend(settings, shape[-1], *args)[0]
    return attend_in_blocks(dataclasses.replace(settings, recomputed=True), count, *args, cpu)


def _check_shapes(query: Array, key: Array, value: Array) -> None:
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError(f"Each of {shapes} needs the axes (*batch, positions, heads, depth).")
    if query.shape[-1] != key.shape[-1] or key.shape[-3] != value.shape[-3]:
        raise ValueError(f"key needs query's depth and value's positions, but there are {shapes}.")
    for name, x in {"key": key, "value": value}.items():
        if query.shape[-2] % x.shape[-2]:
            raise ValueError(
                f"{name} has {x.shape[-2]} heads, which cannot serve {query.shape[-2]} of query."
            )


def _like_scores(x: ArrayLike | None, shape: tuple[int, ...], name: str) -> Array | None:
    """`x` with the rank of the scores. Its axes of length 1 stay, to keep it small."""
    if x is None:
        return None
    x = jnp.asarray(x)
    if x.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {x.shape}, which does not broadcast to {shape}.")
    return lax.expand_dims(x, range(len(shape) - x.ndim))
