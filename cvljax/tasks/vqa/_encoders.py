"""The frozen layers of Transformers, whose features of the images and questions are cached."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data import vqa
from cvljax.data.images import Encoder, Regions, Source, read_images
from cvljax.nn import TextTransformer, VisionTransformer
from cvljax.nn._pretrained import text, vision
from cvljax.nn._pretrained.files import locate
from cvljax.tasks._resnet import known_digest
from cvljax.train._task import require_positive, require_range

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

LEARNED, TRANSFORMER = "words of its own vocabulary", "transformer"


def _find(name: str, copy: Path | None, files: Sequence[str], flag: str) -> tuple[Path, str]:
    """The model's folder, and a digest of its files, which is the same wherever they lie."""
    model, _, revision = name.partition("@")
    try:
        folder = locate(Path(copy), files, None) if copy else locate(model, files, revision or None)
    except InputError as error:
        raise InputError(f"{error}\nGive the folder of {model} with {flag}.") from None
    digests = " ".join(known_digest(folder / file) for file in files)
    return folder, hashlib.sha256(digests.encode()).hexdigest()[:16]


def image_folder(task: "VQA") -> tuple[Path, str]:
    return _find(str(task.image_model), task.weights, vision.FILES, "--weights")


def text_folder(task: "VQA") -> tuple[Path, str]:
    return _find(str(task.text_model), task.text_weights, text.FILES, "--text-weights")


def _source(digest: str, tuned: int) -> str:
    return f"{TRANSFORMER} {digest}" + (f" less {tuned} layers" if tuned else "")


def frozen_depth(model: VisionTransformer | TextTransformer, tuned: int) -> int:
    """How many blocks precede the `tuned` last ones."""
    side = "image" if isinstance(model, VisionTransformer) else "text"
    if tuned > len(model.blocks):
        raise InputError(
            f"--tune-{side}-layers is {tuned}, but --{side}-model has {len(model.blocks)}."
        )
    if tuned and side == "text" and model.head is not None:
        raise InputError(
            "SigLIP's text side reads its padding, which is not cached, so --tune-text-layers "
            "needs a BERT."
        )
    return len(model.blocks) - tuned


def _shares(patches: int, cells: int) -> NDArray[np.float32]:
    """What each patch of a row gives to each cell's mean. A patch may straddle two cells."""
    overlap = np.eye(patches).repeat(cells, 0).reshape(cells, patches, patches).mean(1)
    return np.asarray(overlap, np.float32)


def as_regions(tokens: Array, pooled: Array, cells: int) -> Array:
    """The mean patch of each cell of a square grid and, last, the summary."""
    side = math.isqrt(tokens.shape[1])
    shares, patches = _shares(side, cells), tokens.reshape(len(tokens), side, side, -1)
    grid = jnp.einsum("ry,cx,byxw->brcw", shares, shares, patches)
    return jnp.concatenate([grid.reshape(len(grid), cells**2, -1), pooled[:, None]], axis=1)


# The latest of each kind is kept, so that a second `predict` neither loads nor compiles it.
@functools.lru_cache(maxsize=1)
def _image_encoder(folder: Path, digest: str, size: int, cells: int, tuned: int) -> Encoder:
    model = VisionTransformer.pretrained(folder)
    if size < cells * model.patch_size:
        raise InputError(
            f"--image-size {size} has fewer than --grid {cells} patches of {model.patch_size} "
            "pixels to a side."
        )
    depth = frozen_depth(model, tuned)

    @nnx.jit
    def run(model: VisionTransformer, pixels: Any) -> Array:
        if not tuned:
            return as_regions(*model(pixels), cells)
        # In the store, what stands for the whole image comes last.
        return jnp.roll(model._states(pixels, depth), -(model.head is None), axis=1)

    return lambda pixels: np.asarray(run(model, pixels))


def image_regions(task: "VQA", images: Mapping[str, Source], keep: bool) -> tuple[Regions, str]:
    """Each image's regions, or what its tuned layers read. With what they were made by."""
    folder, digest = image_folder(task)
    source = _source(digest, task.tune_image_layers)
    name = f"{source} on a grid of {task.grid}"
    shape = task.image_size, task.grid, task.tune_image_layers
    encoder = functools.partial(_image_encoder, folder, digest, *shape)
    return read_images(images, task.image_size, name, encoder, keep), source


@functools.lru_cache(maxsize=1)
def _text_encoder(folder: Path, digest: str, tuned: int) -> vqa.TextEncoder:
    model = TextTransformer.pretrained(folder)
    depth = frozen_depth(model, tuned)

    @nnx.jit
    def run(model: TextTransformer, ids: Any, mask: Any) -> Array:
        return model._states(ids, mask, depth) if tuned else model(ids, mask).tokens

    def encode(texts: Sequence[str]) -> list[NDArray[Any]]:
        # Few lengths, so that the encoder compiles few times.
        length = min(-(-model.tokenize(texts)[0].shape[1] // 16) * 16, model.max_length)
        ids, mask = model.tokenize(texts, length)
        tokens = np.asarray(run(model, ids, mask))
        return [own[real] for own, real in zip(tokens, mask, strict=True)]

    return encode


def question_features(task: "VQA", texts: Sequence[str], keep: bool) -> tuple[Regions | None, str]:
    """The texts' vectors and what they were made by, unless the model learns its own words."""
    if task.question_features is not None:
        return vqa.read_text_features(Path(task.question_features), texts), "your own"
    if task.text_model is None:
        return None, LEARNED
    (folder, digest), tuned = text_folder(task), task.tune_text_layers
    source = _source(digest, tuned)
    return vqa.encode_texts(
        texts, source, lambda: _text_encoder(folder, digest, tuned), keep
    ), source


def check_encoders(task: "VQA") -> None:
    require_positive(task, "grid")
    if task.image_model is not None and task.encoder == "scratch":
        raise InputError("--encoder scratch and --image-model exclude each other.")
    if task.glove is not None and (task.text_model or task.question_features):
        raise InputError("--glove has no use with --text-model or --question-features.")
    if task.text_weights is not None and task.text_model is None:
        raise InputError("--text-weights is a copy of --text-model, which is not given.")
    require_range(task, 0, math.inf, "tune_image_layers", "tune_text_layers", "tuned_rate_share")
    if task.tune_image_layers and task.image_model is None:
        raise InputError("--tune-image-layers needs --image-model.")
    if task.tune_text_layers and (task.text_model is None or task.question_features):
        raise InputError("--tune-text-layers needs --text-model, and no --question-features.")
