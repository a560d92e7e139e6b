"""Mixed precision: a model's layers multiply in bfloat16, and all else stays as it is."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


def _halved(product: Callable[..., Array]) -> Callable[..., Array]:
    def multiply(left: Array, right: Array, *args: Any, **options: Any) -> Array:
        halves = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
        # The way back through the last cast makes the gradient's products bfloat16 too.
        return product(*halves, *args, **options).astype(jnp.result_type(left, right))

    return multiply


_PRODUCTS: dict[str, Any] = {
    "dot_general": _halved(lax.dot_general),
    "conv_general_dilated": _halved(lax.conv_general_dilated),
}


def use_bfloat16(model: nnx.Module) -> None:
    """Flax's layers keep their product in an attribute, so that it can be replaced."""
    model.set_attributes(raise_if_not_found=False, **_PRODUCTS)
