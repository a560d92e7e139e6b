"""How much each word and each region adds to one answer."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from cvljax.data.text import TOKENIZERS
from cvljax.tasks.vqa._data import with_vectors
from cvljax.tasks.vqa._model import Model
from cvljax.tasks.vqa._predict import answer, probabilities, tokens_of
from cvljax.train import Trained

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

_STEPS = 64


def word_effects(
    task: "VQA", trained: Trained, one: Any, text: str, index: int
) -> list[tuple[str, float]]:
    """The percentage points that the answer loses without each word."""
    words, gap = text.split(), " "
    if len(words) == 1 and not text.isascii():
        words, gap = list(TOKENIZERS[task.tokenizer].words(text)), ""
    # The user's own features exist for whole questions only.
    if len(words) < 2 or task.question_features is not None:
        return []
    shown = range(min(len(words), task.max_words))
    asked = [text, *(gap.join(words[:place] + words[place + 1 :]) for place in shown)]
    batch = {name: np.repeat(x, len(asked), axis=0) for name, x in one.items()}
    seen = answer(trained.model, batch | with_vectors(*tokens_of(task, trained.info, asked)[:2]))
    whole, *without = 100 * np.asarray(probabilities(trained.model, seen.logits))[:, index]
    return [(word, float(whole - rest)) for word, rest in zip(words, without, strict=False)]


@nnx.jit
def _integrated(model: Model, one: Any, others: Any, index: int) -> Array:
    inputs, (*theirs, present) = model.encode(one), model.encode(others)["image"]
    *own, real = inputs["image"]
    starts = [x.mean((0, 1), where=present[..., None]) for x in theirs]
    moves = [x - start for x, start in zip(own, starts, strict=True)]

    def probability(shares: Array) -> Array:
        image = (x + shares[..., None] * move for x, move in zip(starts, moves, strict=True))
        return probabilities(model, model({**inputs, "image": (*image, real)}).logits)[0, index]

    def slope(along: Array) -> Array:
        return jnp.asarray(jax.grad(probability)(jnp.full(real.shape, along)))

    return 100 * jnp.mean(jax.lax.map(slope, (jnp.arange(_STEPS) + 0.5) / _STEPS), axis=0)[0]


def region_effects(model: Model, one: Any, others: Any, index: int) -> NDArray[np.float32]:
    """Integrated gradients (Sundararajan et al., 2017), from the mean region of `others`.

    They add up to the percentage points that the answer gains over an image of such regions.
    """
    return np.asarray(_integrated(model, one, others, index))
