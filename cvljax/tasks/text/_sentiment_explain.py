"""The words of the smallest change that alters a text's label."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from cvljax.report import Section
from cvljax.report._changes import draw_word_change
from cvljax.tasks._smallest_change import Partners, smallest_change
from cvljax.tasks.text._input import Sentences
from cvljax.train import Trained

_SHOWN, _QUOTED = 12, 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(Partners, Sentences):
    pass


def _logits(model: Any, vectors: Array, rows: Any) -> Array:
    scores: Array = model(vectors, rows)[0]
    return scores


def _quoted(words: list[str]) -> str:
    return f"“{' '.join(words[:_QUOTED])}{' …' * (len(words) > _QUOTED)}”"


def explain(
    trained: Trained,
    row: Mapping[str, Any],
    words: Sequence[str],
    batch: Any,
    partners: NDArray[np.int32],
) -> Section:
    """`row` is the prediction for the one text in `batch`; `partners` are other texts' words."""
    model, labels = trained.model, trained.info["labels"]
    one, vectors = {name: column[0] for name, column in batch.items()}, model.encoder.words
    fitted = np.pad(partners, [(0, 0), (0, len(words))], constant_values=-1)[:, : len(words)]
    own, others, real = vectors(one["words"]), vectors(fitted), jnp.asarray(fitted >= 0)
    text = [f"The label is {row['label']}, with probability {row['probability']:.3f}."]
    if (change := smallest_change(_logits, model, own, one, others, real)) is None:
        text.append(f"It survives every move towards {len(partners)} real examples.")
        return Section(row["text"], text)
    theirs = [trained.info["words"][i] or "<unknown>" for i in partners[change.partner] if i >= 0]
    text.append(change.describe(_quoted(theirs), len(partners), labels))
    if change.replaced.any():
        edited = [
            f"[{word} → {theirs[place]}]" if change.replaced[place] else word
            for place, word in enumerate(words)
        ]
        text.append(
            f"Taking {change.replaced.sum()} of the {len(words)} words from that text outright "
            f"changes it to {labels[change.replaced_answer]}: {' '.join(edited)}"
        )
    shown = np.sort(np.argsort(-np.abs(change.effects[: len(theirs)]))[:_SHOWN])
    figure = draw_word_change([f"{words[i]} → {theirs[i]}" for i in shown], change.effects[shown])
    return Section(row["text"], text, figures={"The words that matter most in that move": figure})
