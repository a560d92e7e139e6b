"""Mixed precision: a model's layers multiply in bfloat16, and all else stays as it is."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class _Halved:
    product: Callable[..., Array]

    def __call__(self, left: Array, right: Array, *args: Any, **options: Any) -> Array:
        halves = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
        # The way back through the last cast makes the gradient's products bfloat16 too.
        return self.product(*halves, *args, **options).astype(jnp.result_type(left, right))


def use_bfloat16(model: nnx.Module) -> None:
    """Flax's layers keep their product in an attribute. It is wrapped, as it may be the user's."""
    for _, layer in list(nnx.iter_graph(model)):
        for name in ("dot_general", "conv_general_dilated"):
            if isinstance(layer, nnx.Module) and hasattr(layer, name):
                setattr(layer, name, _Halved(getattr(layer, name) or getattr(lax, name)))
