"""What the tasks on sentences share: their settings, and the word vectors."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax._io.errors import InputError
from cvljax.data.text import MAX_WORDS, TokenizerName
from cvljax.nn._layers import dropout
from cvljax.nn._text import WordVectors
from cvljax.tasks._data_settings import NaturalSettings
from cvljax.tasks._optimizer import OptimizerSettings, check_optimizer
from cvljax.train._task import require_positive, require_range

Info = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSettings(OptimizerSettings, NaturalSettings):
    """For a task whose model has its `WordVectors` at `encoder.words`."""

    glove: Path | None = None
    """A file of word vectors, in GloVe's text format. Without it they start at random."""
    tokenizer: TokenizerName = dataclasses.field(default="unicode", metadata={"absent": "legacy"})
    """How text is split into words. Runs that were stored without this setting keep legacy."""
    tune_words: bool = True
    """Whether training changes the word vectors."""
    embedding: int = 50
    """The width of a word's vector, without --glove."""
    min_word_count: int = 2
    """Rarer training words become the unknown word, unless --glove has them."""
    extra_words: int = 30_000
    """How many of the first words in --glove the run keeps for new sentences."""
    max_words: int = 64
    """Longer sentences are not trained on, and a note counts them. They are still scored."""
    buckets: int = 3
    """How many lengths the training sentences are padded to. Each costs one compilation."""
    held_out: float = 0.1
    """The share of the training file for a val or test split that the files lack."""
    hidden: int = 64
    """The width of a word's state, with both directions of the LSTM."""
    dropout: float = 0.3
    """On the word vectors and on the states."""
    word_dropout: float = 0.05
    """The chance that training replaces a word by the unknown word."""


def check_text(task: TextSettings, *, longest: int = MAX_WORDS, directions: int = 2) -> None:
    check_optimizer(task)
    sizes = ("embedding", "min_word_count", "max_words", "buckets", "hidden")
    require_positive(task, *sizes, "held_out")
    require_range(task, 0, 1, "held_out", "dropout", "word_dropout")
    require_range(task, 0, math.inf, "extra_words")
    require_range(task, 1, longest + 1, "max_words")
    if task.hidden % directions:
        raise InputError(f"hidden must be even, for two directions, not {task.hidden}.")


def word_vectors(task: TextSettings, info: Info, rngs: nnx.Rngs) -> WordVectors:
    tuned = info["tuned"] if task.tune_words else 0
    return WordVectors(len(info["words"]), tuned, info["embedding"], rngs=rngs)


def embed(task: TextSettings, words: WordVectors, ids: Array, keys: Array | None) -> Array:
    """With dropout from streams 0 and 1 of the keys."""
    kept = dropout(jnp.ones(ids.shape), task.word_dropout, keys, 0) > 0
    return dropout(words(jnp.where(kept & (ids > 0), ids, 0)), task.dropout, keys, 1)
