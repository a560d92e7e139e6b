"""Flax's multi-head attention with entmax, whose alpha each head may learn."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from cvljax._core.arrays import check_range
from cvljax.nn._sparse_attention import sparse_attention


class SparseMultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` with `sparse_attention`, called in the same way.

    Masks, dropout, the decoding cache and `dtype` are Flax's, and so are the names of the weights.
    What `mask` hides from every query is zeroed before the projections, so that padding cannot put
    NaN into their gradients. So is a query that it leaves without a key.

    Args:
        num_heads: The number of heads.
        in_features: The width of the inputs.
        alpha: 1 is the softmax and 2 is sparsemax. One number, or one for each head.
        learn_alpha: Whether each head learns its alpha, as 1 plus the sigmoid of the parameter
            `alpha_logit`. `alpha` is then where they start, strictly between 1 and 2.
        decode: Whether to use the cache. Unlike Flax's it has a default.
        rngs: For the initial weights, and for dropout.
        **options: Any other keyword of `nnx.MultiHeadAttention` but `attention_fn`.

    Examples:
        >>> layer = SparseMultiHeadAttention(2, 8, learn_alpha=True, rngs=nnx.Rngs(0))
        >>> layer.alpha.tolist()
        [1.5, 1.5]

    References:
        Correia, Niculae and Martins (2019), Adaptively Sparse Transformers, arXiv:1909.00015.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        alpha: ArrayLike = 1.5,
        learn_alpha: bool = False,
        decode: bool | None = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        if "attention_fn" in options:
            raise ValueError("attention_fn cannot be set: this layer uses sparse_attention.")
        start = np.asarray(alpha, np.float64)
        if start.shape not in ((), (num_heads,)):
            raise ValueError(
                f"alpha must be a number or have shape ({num_heads},), not {start.shape}."
            )
        check_range(start, "alpha", 1)
        if learn_alpha and not np.all((start > 1) & (start < 2)):
            raise ValueError(
                f"With learn_alpha, alpha must be strictly between 1 and 2, not {alpha}."
            )
        super().__init__(num_heads, in_features, decode=decode, rngs=rngs, **options)
        # A stored function would hold on to this copy's parameters. The method sees the live ones.
        del self.attention_fn
        self.learn_alpha = learn_alpha
        if learn_alpha:
            # In half precision the small updates of so few numbers would be lost.
            dtype = jnp.promote_types(self.param_dtype, jnp.float32)
            logits = np.broadcast_to(np.log((start - 1) / (2 - start)), num_heads)
            self.alpha_logit = nnx.Param(jnp.asarray(logits, dtype))
        else:
            self._alpha = tuple(start.tolist()) if start.ndim else float(start)

    @property
    def alpha(self) -> Float[Array, " heads"]:
        """Each head's alpha."""
        if self.learn_alpha:
            return 1 + jax.nn.sigmoid(self.alpha_logit[...])
        return jnp.broadcast_to(jnp.asarray(self._alpha), (self.num_heads,))

    def attention_fn(self, *args: Any, **options: Any) -> Array:
        """What Flax's layer calls on the projected heads."""
        plain = not self.learn_alpha and isinstance(self._alpha, float)
        alpha: Any = self._alpha if plain else self.alpha
        return sparse_attention(*args, alpha=alpha, **options)

    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: Array | None = None,
        **options: Any,
    ) -> Array:
        """Attend from `inputs_q` to `inputs_k`. The keywords are those of Flax's layer."""
        decode = self.decode if options.get("decode") is None else options["decode"]
        if mask is not None and not decode:
            seen = jnp.atleast_2d(jnp.asarray(mask, bool))
            seen = seen.any(axis=-3) if seen.ndim > 2 else seen
            keys, queries = seen.any(axis=-2)[..., None], seen.any(axis=-1)[..., None]
            if inputs_k is None and inputs_v is None:
                inputs_k = inputs_q
            inputs_k, inputs_v = jax.tree.map(lambda x: jnp.where(keys, x, 0), (inputs_k, inputs_v))
            inputs_q = jnp.where(queries, inputs_q, 0)
        return jnp.asarray(super().__call__(inputs_q, inputs_k, inputs_v, mask=mask, **options))
