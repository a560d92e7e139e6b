"""The Transformer block of all the encoders, and the settings that it supports."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from cvljax._io.errors import InputError

AttentionFn = Callable[..., Array]
Config = Mapping[str, Any]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}
# Settings that change the computation, with the one value that we compute.
_FIXED = {
    "add_cross_attention": False,
    "auto_map": {},
    "is_decoder": False,
    "num_channels": 3,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "qkv_bias": True,
    "quantization_config": {},
    "use_swiglu_ffn": False,
    "vision_use_head": True,
}
# A config leaves out what equals these defaults of `transformers`.
BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}


class Encoded(NamedTuple):
    """What a pretrained encoder gives.

    Attributes:
        tokens: The last layer's vector for each patch, row by row, or for each token of a text.
        pooled: One vector for the whole image or text.
    """

    tokens: Float[Array, "batch tokens width"]
    pooled: Float[Array, "batch width"]


def require_among(name: str, value: Any, known: Collection[Any]) -> None:
    if value not in list(known):
        listed = " or ".join(map(repr, known))
        raise InputError(f"{name} = {value!r} is not supported; it must be {listed}.")


def count(config: Config, name: str) -> int:
    if type(value := config[name]) is not int or value < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}.")
    return value


@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int
    hidden: int
    heads: int
    layers: int
    activation: str
    epsilon: float

    def norm(self, rngs: nnx.Rngs) -> nnx.LayerNorm:
        # The fast variance loses digits on the few very large activations of these models.
        return nnx.LayerNorm(self.width, epsilon=self.epsilon, use_fast_variance=False, rngs=rngs)

    def attention(self, attention_fn: AttentionFn, rngs: nnx.Rngs) -> nnx.MultiHeadAttention:
        return nnx.MultiHeadAttention(
            self.heads, self.width, attention_fn=attention_fn, decode=False, rngs=rngs
        )


def read_sizes(config: Config) -> Sizes:
    for name, value in _FIXED.items():
        if config.get(name) is not None:
            require_among(name, config[name], [value])
    require_among("hidden_act", config["hidden_act"], _ACTIVATIONS)
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    width, hidden, heads, layers = (count(config, name) for name in names)
    if width % heads:
        raise InputError(f"num_attention_heads = {heads} does not divide hidden_size = {width}.")
    return Sizes(width, hidden, heads, layers, config["hidden_act"], config["layer_norm_eps"])


class FeedForward(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.activation = sizes.activation
        self.up = nnx.Linear(sizes.width, sizes.hidden, rngs=rngs)
        self.down = nnx.Linear(sizes.hidden, sizes.width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.down(_ACTIVATIONS[self.activation](self.up(x)))


class Block(nnx.Module):
    """Self-attention and a feed-forward layer. BERT normalises after each, the others before."""

    def __init__(
        self,
        sizes: Sizes,
        attention_fn: AttentionFn,
        rngs: nnx.Rngs,
        *,
        norm_first: bool = True,
        scaled: bool = False,
    ) -> None:
        self.norm_first = norm_first
        self.attention, self.mlp = sizes.attention(attention_fn, rngs), FeedForward(sizes, rngs)
        self.norm1, self.norm2 = sizes.norm(rngs), sizes.norm(rngs)
        self.scale1, self.scale2 = (
            nnx.Param(jnp.ones(sizes.width, jnp.float32)) if scaled else None for _ in range(2)
        )

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        attend = functools.partial(self.attention, mask=mask)
        parts: Any = (attend, self.norm1, self.scale1), (self.mlp, self.norm2, self.scale2)
        for layer, norm, scale in parts:
            change = layer(norm(x) if self.norm_first else x)
            x += change if scale is None else change * scale[...][None, None]
            x = x if self.norm_first else norm(x)
        return x
