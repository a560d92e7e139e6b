"""Filling a network from a safetensors file with PyTorch's names and layouts."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from cvljax._io.errors import InputError
from cvljax.nn._pretrained.files import WEIGHTS

M = TypeVar("M", bound=nnx.Module)

Names = Mapping[str, str]
"""From our layers to the file's. `#` stands for a block's number."""

_LEAVES = {"kernel": ".weight", "scale": ".weight", "embedding": ".weight", "bias": ".bias"}
# A model with a head for some task keeps its encoder under the family's name.
_PREFIX = re.compile(r"^(bert|roberta|distilbert|dinov2)\.")
_PACKED = ("query", "key", "value")


def block_names(prefix: str, *theirs: str) -> dict[str, str]:
    """Given the file's names for a block's parts, in the order below."""
    ours = [f"attention.{name}" for name in (*_PACKED, "out")]
    ours += ["norm1", "mlp.up", "mlp.down", "norm2", "scale1", "scale2"]
    return {f"blocks.#.{a}": f"{prefix}.#.{b}" for a, b in zip(ours, theirs, strict=False)}


def siglip_names(side: str) -> dict[str, str]:
    attention = (f"self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
    rest = "layer_norm1", "mlp.fc1", "mlp.fc2", "layer_norm2"
    return block_names(f"{side}.encoder.layers", *attention, *rest)


def _their_name(path: list[str], names: Names) -> str:
    ours = ".".join("#" if part.isdigit() else part for part in path)
    layer, _, leaf = ours.rpartition(".")
    name = names[ours] if ours in names else names[layer] + _LEAVES[leaf]
    return name.replace("#", next(filter(str.isdigit, path), ""))


def _usual(name: str) -> str:
    """The first BERT files call a normalisation's parameters gamma and beta."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", _PREFIX.sub("", name)))


def _laid_out(value: NDArray[Any], path: list[str], shape: tuple[int, ...]) -> NDArray[Any] | None:
    """PyTorch puts a kernel's outputs first, and does not set the heads apart."""
    if path[-1] == "kernel":
        value = value.transpose(*range(2, value.ndim), 1, 0) if value.ndim > 1 else value
    if value.size != np.prod(shape):
        return None
    fits = value.shape[0] == shape[0] or value.shape[-1] == shape[-1] or path[-1] == "bias"
    return value.reshape(shape) if fits else None


def load(make: Callable[[], M], folder: Path, names: Callable[[M], Names]) -> M:
    """The network that `make` builds, with every parameter from the folder's file."""
    try:
        blank = nnx.eval_shape(make)
    except InputError as error:
        raise InputError(f"The model in {folder} cannot be used: {error}") from None
    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            return _fill(blank, names(blank), file, folder / WEIGHTS)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(
            f"{folder / WEIGHTS} is not a readable safetensors file: {error}."
        ) from None


def _fill(blank: M, names: Names, file: Any, place: Path) -> M:
    stored = {_usual(name): name for name in list(file.keys())}
    unused = set(stored)

    def fill(keys: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        path = [str(key.key) for key in keys if hasattr(key, "key")]
        name = _their_name(path, names).replace("in_proj.", "in_proj_")
        if name not in stored:
            raise InputError(f"{place} does not fit its config: it lacks {name}.")
        value = file.get_tensor(stored[name])
        unused.discard(name)
        part = np.array_split(value, 3)[_PACKED.index(path[-2])] if "in_proj" in name else value
        fitted = _laid_out(part, path, wanted.shape)
        if fitted is None or not jnp.issubdtype(value.dtype, jnp.floating):
            raise InputError(
                f"{place} does not fit its config: {name} is {value.dtype} of shape {value.shape}."
            )
        return jnp.asarray(np.asarray(fitted, np.float32))

    graph, state = nnx.split(blank)
    model = nnx.merge(graph, jax.tree_util.tree_map_with_path(fill, state))
    blocks = names["blocks.#.norm1"].partition("#")[0]
    if left := sorted(name for name in unused if name.startswith(blocks)):
        raise InputError(f"{place} does not fit its config, which has no place for {left[0]}.")
    return model
