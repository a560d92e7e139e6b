"""Eq. 2: mix each input with a partner."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cvljax._core.arrays import (
    as_float,
    as_mask,
    batch_size,
    check_range,
    expand_like,
    is_float,
    widen,
)
from cvljax._core.sharding import over_shards, shard_like

Modalities = Mapping[str, Any]


def intervene(
    factual: Modalities,
    partner: Modalities,
    u: Mapping[str, ArrayLike],
    eps: float = 0.0,
    *,
    partner_mask: Modalities | None = None,
) -> dict[str, Any]:
    r"""Move each modality towards a partner's (Eq. 2).

    $$\tilde x = \begin{cases} x & u \ge 1 - \epsilon \\
      u x + (1 - u) x' & \text{otherwise} \end{cases}$$

    Floating-point leaves are mixed. The others (masks, lengths, keys) stay factual, and so
    does any value that is not finite, or whose partner's is not.

    Args:
        factual: One entry per modality: an array or a pytree, with a leading batch axis.
        partner: The same entries and shapes, from other examples.
        u: The same keys, each of shape `(batch,)`. 1 keeps the input and 0 replaces it.
        eps: In [0, 1). Changes smaller than this are dropped.
        partner_mask: For any of the modalities, booleans that mark the partner's real
            positions, shaped like the leading axes of its leaves, such as `(batch, words)`.
            Where the partner is padding, the factual value stays. For leaves of different
            shapes, give a pytree like the entry, with `None` for a leaf that has no padding.

    Returns:
        The counterfactual inputs, shaped like `factual`.

    Examples:
        >>> x, other = {"image": jnp.ones((1, 2))}, {"image": jnp.zeros((1, 2))}
        >>> intervene(x, other, {"image": jnp.array([0.75])})["image"].tolist()
        [[0.75, 0.75]]
    """
    check_range(eps, "eps", 0, 1)
    factual, partner, shares, masks = check_inputs(factual, partner, u, partner_mask)
    return mix(factual, partner, shares, masks, threshold=1 - eps)


def check_inputs(
    factual: Modalities, partner: Modalities, u: Mapping[str, Any], masks: Modalities | None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Array], dict[str, list[Array | None]]]:
    """The arguments as arrays, with one mask (or None) per leaf of each modality."""
    masks = {} if masks is None else masks
    given = {"factual": factual, "partner": partner, "u": u, "partner_mask": masks}
    for name, value in given.items():
        if not isinstance(value, Mapping):
            raise ValueError(f"{name} must be a dictionary with one entry per modality.")
        if set(value) - set(factual) or (name != "partner_mask" and set(factual) - set(value)):
            raise ValueError(f"{name} has keys {list(value)}, but factual has {list(factual)}.")
    factual, partner = (jax.tree.map(jnp.asarray, dict(x)) for x in (factual, partner))
    batch = batch_size(factual, "factual")
    shares = {key: as_float(u[key], "u") for key in factual}
    for key, entry in factual.items():
        if not any(map(is_float, jax.tree.leaves(entry))):
            raise ValueError(
                f"factual[{key!r}] has no floating-point values to mix. "
                "Pass embeddings, not token ids or raw bytes."
            )
        ours, theirs = (jax.tree.map(jnp.shape, x) for x in (entry, partner[key]))
        if ours != theirs:
            raise ValueError(f"partner[{key!r}] has shape {theirs}, but factual's is {ours}.")
        if shares[key].shape != (batch,):
            raise ValueError(f"u[{key!r}] must have shape ({batch},), not {shares[key].shape}.")
    per_leaf = {key: _leaf_masks(key, factual[key], masks.get(key)) for key in factual}
    # The mix is sharded if any part is, and a loop over u needs that type from its start.
    return dict(factual), dict(partner), shard_like(shares, (factual, partner, shares)), per_leaf


def _leaf_masks(key: str, entry: Any, mask: Any) -> list[Array | None]:
    tree: Any
    leaves, tree = jax.tree.flatten(entry)
    if mask is None or hasattr(mask, "shape"):
        masks = [mask] * len(leaves)
    else:
        try:
            masks = tree.flatten_up_to(mask)
        except ValueError:
            raise ValueError(
                f"partner_mask[{key!r}] must be an array, or a pytree like factual[{key!r}]."
            ) from None
    arrays = [None if m is None else as_mask(m, np.shape(m), "partner_mask") for m in masks]
    for leaf, m in zip(leaves, arrays, strict=True):
        if m is not None and is_float(leaf) and leaf.shape[: m.ndim] != m.shape:
            raise ValueError(
                f"partner_mask[{key!r}] has shape {m.shape}, which is not the leading axes "
                f"of a leaf with shape {leaf.shape}."
            )
    return arrays


def without_padding(key: str, entry: Any, mask: Any) -> list[Array]:
    """The leaves of one modality, with zeros at the padding of those that are mixed."""
    leaves = list(map(jnp.asarray, jax.tree.leaves(entry)))
    return [
        jnp.where(expand_like(real, x), x, 0) if real is not None and is_float(x) else x
        for x, real in zip(leaves, _leaf_masks(key, entry, mask), strict=True)
    ]


def fill_padding(key: str, entry: Any, mask: Any) -> Any:
    """One modality, with its real positions repeated over the padding of the leaves that mix."""

    def fill(x: Array, real: Array | None) -> Array:
        if real is None or not is_float(x):
            return x
        return over_shards(repeat, (x, real), x.shape[:1])  # type: ignore[no-any-return]

    def repeat(rows: tuple[Array, Array]) -> Array:
        x, real = rows
        real = real.reshape(len(real), -1)
        places, count = jnp.arange(real.shape[1]), real.sum(1, keepdims=True)
        rank = jnp.cumsum(real, axis=1) - 1
        wanted = jnp.where(real, rank, places[None] % jnp.maximum(count, 1))
        source = jnp.sum(rank[:, None] < wanted[..., None], axis=-1) % len(places)
        return jax.vmap(operator.getitem)(x.reshape(*real.shape, -1), source).reshape(x.shape)

    filled = map(fill, without_padding(key, entry, mask), _leaf_masks(key, entry, mask))
    return jax.tree.unflatten(jax.tree.structure(entry), filled)


def mix(
    factual: Modalities,
    partner: Modalities,
    u: Mapping[str, Array],
    masks: Mapping[str, list[Array | None]],
    threshold: float | None = None,
) -> dict[str, Any]:
    """Mix checked inputs. Without a threshold the result has a slope in u at u = 1 too."""

    def mix_leaf(x: Array, other: Array, mask: Array | None, share: Array) -> Array:
        if not is_float(x):
            return x
        wide = widen(x)
        keep = ~(jnp.isfinite(x) & jnp.isfinite(other))
        if mask is not None:
            keep |= ~expand_like(mask, x)
        if threshold is not None:
            keep |= expand_like(share >= threshold, x)
        share = expand_like(share, x).astype(wide.dtype)
        # Mask before multiplying: padding may hold NaN, which would reach u's gradient.
        ours, theirs = jnp.where(keep, 0, wide), jnp.where(keep, 0, other.astype(wide.dtype))
        return jnp.where(keep, x, (share * ours + (1 - share) * theirs).astype(x.dtype))

    mixed = {}
    for key, entry in factual.items():
        leaves, tree = jax.tree.flatten(entry)
        triples = zip(leaves, jax.tree.leaves(partner[key]), masks[key], strict=True)
        mixed[key] = jax.tree.unflatten(tree, [mix_leaf(*t, u[key]) for t in triples])
    return mixed
