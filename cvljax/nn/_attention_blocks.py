"""Attention for a block of queries at a time, so that the scores are never all in memory.

Arrays here have the heads before the positions. The batch stays whole, so that it can be sharded.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from cvljax._core.arrays import static_size
from cvljax._core.loops import largest_in_batch
from cvljax._core.tracing import vary, varying_axes
from cvljax.simplex._entmax import alpha_per_row, entmax_rows, entmax_threshold

# Each length to which the keys may be cut is compiled by itself.
_LENGTHS = 4
_KEPT = "entmax threshold"
# Blocks are planned for this many examples if the batch size is symbolic.
_ASSUMED_BATCH = 8


class Queries(NamedTuple):
    vectors: Array
    bias: Array | None
    positions: Array
    seeds: Array | None
    """The data of a dropout key for each query, so that the mask does not depend on the blocks."""


class Keys(NamedTuple):
    """What all blocks share."""

    vectors: Array
    values: Array
    broken: Array
    """Shape `(..., 1, keys)`: which held NaN or an infinity, and now hold zeros."""
    bias: Array | None
    """A bias that is the same for all queries."""
    mask: Array | None
    alpha: Array | None
    dropout_key: Array | None


@dataclasses.dataclass(frozen=True)
class Settings:
    alpha: float
    """A Python number selects a specialised mapping. It counts only if `Keys` has none."""
    is_causal: bool
    dropout_rate: float
    broadcast_dropout: bool
    precision: Any
    recomputed: bool
    """Whether the backward pass computes the scores again."""


class Attention(NamedTuple):
    outputs: Array
    spoiled: Array
    """Shape `(..., queries, 1)`: which queries see a broken key."""
    seeing: Array
    """Shaped alike: which see any key."""


def _visible(settings: Settings, positions: Array, mask: Array | None, length: int) -> Array:
    visible = jnp.ones((1, length), bool)
    if settings.is_causal:
        visible = jnp.arange(length)[None] <= positions[:, None]
    if mask is None:
        return visible
    mask = mask[..., :length]
    if mask.shape[-2] not in (1, len(positions)):
        mask = jnp.take(mask, positions, axis=-2, mode="clip")
    return mask.astype(bool) & lax.expand_dims(visible, range(mask.ndim - 2))


def _stays(settings: Settings, key: Array, seeds: Array | None, shape: tuple[int, ...]) -> Array:
    """The weights that dropout keeps."""
    draw = functools.partial(jax.random.bernoulli, p=1 - settings.dropout_rate)
    if seeds is None:
        return draw(key, shape=shape[-2:] if settings.broadcast_dropout else shape)
    own = jax.random.wrap_key_data(seeds, impl=jax.random.key_impl(key))
    return jax.vmap(functools.partial(draw, shape=shape[-1:]))(own.ravel()).reshape(*own.shape, -1)


def attend(
    settings: Settings, length: int, queries: Queries, keys: Keys
) -> tuple[Attention, Array]:
    """Attention to the first `length` keys, and its weights."""
    product = functools.partial(jnp.einsum, precision=settings.precision)
    scores = product("...qd,...kd->...qk", queries.vectors, keys.vectors[..., :length, :])
    visible = _visible(settings, queries.positions, keys.mask, length)
    visible = lax.expand_dims(visible, range(scores.ndim - visible.ndim))
    for bias in (queries.bias, keys.bias):
        if bias is not None:
            scores += bias[..., :length]
            visible &= bias[..., :length] != -jnp.inf
    scores = jnp.where(visible, scores, -jnp.inf)
    alpha = alpha_per_row(settings.alpha if keys.alpha is None else keys.alpha, scores, -1)
    start = entmax_threshold(scores, alpha) if settings.recomputed else None
    start = jax.tree.map(lambda x: checkpoint_name(x, _KEPT), start)
    weights = kept = entmax_rows(scores, alpha, start)
    if keys.dropout_key is not None:
        stays = _stays(settings, keys.dropout_key, queries.seeds, weights.shape)
        stays = jnp.broadcast_to(stays, weights.shape)
        kept = jnp.where(stays, weights / (1 - settings.dropout_rate), 0)
    outputs = product("...qk,...kd->...qd", kept, keys.values[..., :length, :])
    broken = keys.broken[..., :length]
    spoiled, seeing = (
        jnp.broadcast_to(jnp.any(x, axis=-1, keepdims=True), (*outputs.shape[:-1], 1))
        for x in (visible & broken, visible)
    )
    return Attention(outputs, spoiled, seeing), weights


def _attend_to_prefix(settings: Settings, queries: Queries, keys: Keys) -> Attention:
    """`attend`, without the keys after the last that any of these queries may see."""
    size = keys.vectors.shape[-2]

    def up_to(length: int, queries: Queries, keys: Keys) -> Attention:
        return attend(settings, length, queries, keys)[0]

    if not settings.is_causal and (keys.mask is None or 1 in keys.mask.shape[-2:]):
        return up_to(size, queries, keys)
    lengths = sorted({-(-size * (i + 1) // _LENGTHS) for i in range(_LENGTHS)})
    visible = _visible(settings, queries.positions, keys.mask, size)
    needed = jnp.max(
        jnp.where(visible, lax.broadcasted_iota(int, visible.shape, visible.ndim - 1), 0)
    )
    index = largest_in_batch(jnp.sum(needed >= jnp.array(lengths), dtype=jnp.int32))
    # Without checkpoints of their own, every branch would fill in the others' residuals.
    branches = [_recomputed(functools.partial(up_to, length)) for length in lengths]
    result: Attention = lax.switch(index, branches, queries, keys)
    return result


def _recomputed(fn: Any) -> Any:
    checkpoint: Any = jax.checkpoint
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
    return checkpoint(fn, prevent_cse=False, policy=policy)


def block_rows(shape: tuple[int, ...], cpu: bool) -> int:
    """How many queries go in a block, for scores of this shape."""
    # A CPU wants the scores in its cache, and an accelerator few, large kernels.
    scores, least = (2**18, 128) if cpu else (2**26, 256)
    batch = static_size(math.prod(shape[:-3]), _ASSUMED_BATCH)
    return max(scores // max(batch * shape[-3] * shape[-1], 1), least)


def attend_in_blocks(
    settings: Settings, count: int, queries: Queries, keys: Keys, cpu: bool
) -> Attention:
    """`attend`, for `count` blocks in turn. The backward pass computes the scores again."""
    heads = queries.vectors.shape[-3]
    if not cpu or any(jax.typeof(x).sharding.spec[-3] for x in (queries.vectors, *keys[:2])):
        return _each_block(settings, count, queries, keys)
    # To stay in its cache, a CPU also takes one head at a time.
    leaves, tree = jax.tree.flatten((queries, keys))
    own = [jnp.moveaxis(x, -3, 0) if x.shape[-3:-2] == (heads,) else None for x in leaves]

    def one(own: list[Array | None]) -> Attention:
        arrays = [x if y is None else y[..., None, :, :] for x, y in zip(leaves, own, strict=True)]
        return _each_block(settings, count, *jax.tree.unflatten(tree, arrays))

    found = lax.map(one, own)
    return Attention(*(jnp.moveaxis(x[..., 0, :, :], 0, -3) for x in found))


def _each_block(settings: Settings, count: int, queries: Queries, keys: Keys) -> Attention:
    size = len(queries.positions)
    rows = -(-size // count)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, count * rows - size), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count, rows, x.shape[-1]), -3, 0)

    def join(x: Array) -> Array:
        x = jnp.moveaxis(x, 0, -3)
        return x.reshape(*x.shape[:-3], count * rows, x.shape[-1])[..., :size, :]

    blocks = Queries(
        split(queries.vectors),
        None if queries.bias is None else split(queries.bias),
        jnp.arange(count * rows).reshape(count, rows),
        None if queries.seeds is None else split(queries.seeds),
    )
    # Cast here, or gradients would be summed over devices in branches that not all of them take.
    blocks, keys = vary((blocks, keys), varying_axes((blocks, keys)))
    one = _recomputed(functools.partial(_attend_to_prefix, settings))
    result: Attention = jax.tree.map(join, lax.map(lambda block: one(block, keys), blocks))
    return result
