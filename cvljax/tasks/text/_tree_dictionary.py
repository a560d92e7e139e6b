"""The reverse dictionary (Hill et al., 2016), with a latent-tree TreeLSTM."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from cvljax._io.errors import InputError
from cvljax._io.storage import Location
from cvljax.data.text import Example
from cvljax.nn import TreeEncoding
from cvljax.nn._text import Constant
from cvljax.report import Section
from cvljax.tasks._methods import list_methods
from cvljax.tasks._optimizer import make_optimizer
from cvljax.tasks.text._text import Info
from cvljax.tasks.text._tree import (
    METHODS,
    PAPER,
    QUICK,
    Encoder,
    Model,
    Query,
    Reader,
    TreeSettings,
    check_tree,
    explain,
    predict,
    tree_output,
)
from cvljax.tasks.text._tree_data import check_parses, load_definitions
from cvljax.train import Data, Histogram, Output, Step, Trained
from cvljax.train._task import Metrics, Rows, as_path

_SHOWN = 10


def _unit(x: Array) -> Array:
    return x / optax.safe_norm(x, 1e-6, axis=-1, keepdims=True)  # type: ignore[no-any-return]


class _Lookup(nnx.Module):
    def __init__(self, hidden: int, width: int, words: int, rngs: nnx.Rngs) -> None:
        self.output = nnx.Linear(hidden, width, use_bias=False, rngs=rngs)
        self.targets = Constant(jnp.zeros((words, width), jnp.float32))

    def __call__(self, encoding: TreeEncoding) -> Array:
        """The expectation of the trees' unit vectors."""
        vectors = _unit(self.output(encoding.roots))
        return jnp.sum(encoding.trees.probs[..., None] * vectors, axis=(1, 2))

    def scores(self, guess: Array) -> Array:
        # Rounding would reorder and tie near neighbours, and a tie counts in the model's favour.
        return jnp.matmul(guess, _unit(self.targets[...]).T, precision="highest")

    def ranking(self, guess: Array, wanted: Array, prefix: str = "") -> Metrics:
        scores = self.scores(guess)
        own = jnp.take_along_axis(scores, wanted[:, None], axis=1)
        # No word scores above a guess of zero or NaN, which must not count as a hit.
        rank = jnp.where(
            jnp.abs(guess).sum(axis=1) > 0, jnp.sum(scores > own, axis=1), scores.shape[1]
        )
        hits = {f"{prefix}accuracy_at_{k}": 100.0 * (rank < k) for k in (10, 100)}
        return {f"{prefix}rank": Histogram(rank, scores.shape[1]), **hits}


def _judge(model: Model, batch: Any, encoding: TreeEncoding, training: bool) -> Output:
    guess, wanted = model.head(encoding), batch["label"]
    loss = -jnp.sum(guess * _unit(model.head.targets[...][wanted]), axis=1)
    return Output(loss, {} if training else model.head.ranking(guess, wanted))


def _answer(model: Model, encoding: TreeEncoding) -> Array:
    scores = model.head.scores(model.head(encoding))
    return lax.top_k(scores, min(_SHOWN, scores.shape[1]))[1]


def _row(info: Info, example: Example, answer: Any) -> dict[str, Any]:
    words = [info["labels"][index] for index in answer]
    return {"text": example.sentences[0].written, "words": words}


READER = Reader(_judge, _answer, _row)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeDictionary(TreeSettings):
    """Find the word that a description defines."""

    name: ClassVar[str] = "tree-dictionary"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy_at_100"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": QUICK,
        "paper": {**PAPER, "steps": 200_000, "eval_every": 10_000},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Query, "explain": Query}

    steps: int = 4000
    """The number of updates."""
    batch_size: int = 32
    """Examples per update, over all devices."""
    learning_rate: float = 4e-3
    """The initial learning rate."""
    eval_every: int = 500
    """Steps between validations. The best accuracy at 100 chooses the weights that are reported."""
    held_out: float = 0.03
    """The share of the headwords, with all their definitions, for each of val and test."""
    dropout: float = 0.0
    """On the word vectors and on the encodings."""
    descriptions: Path | None = None
    """A CSV, TSV or JSONL file with the fields word and description, to score as one more split."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tree(self)

    def check(self, path: Path | None) -> None:
        check_parses(self, path)
        if self.glove is None:
            raise InputError(f"{self.name} needs --glove: the headwords' vectors are its targets.")

    def load(self, path: Location | None, info: Info | None) -> Data:
        return load_definitions(self, as_path(path), info)

    def build(self, info: Info, rngs: nnx.Rngs) -> Model:
        encoder = Encoder(self, info, rngs)
        return Model(encoder, _Lookup(self.hidden, info["embedding"], len(info["labels"]), rngs))

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self)

    def loss(self, model: Model, batch: Any, step: Step) -> Output:
        return tree_output(self, READER, model, batch, step.keys)

    def evaluate(self, model: Model, batch: Any, step: Step) -> Output:
        return tree_output(self, READER, model, batch, None)

    def assess(self, model: Model, batch: Any, step: Step) -> Metrics:
        """The baseline: the mean of the definition's pretrained vectors."""
        ids = batch["words"][:, 0]
        mean = jnp.sum(model.encoder.words.fixed[...][ids], axis=1, where=(ids > 0)[..., None])
        metrics: Metrics = model.head.ranking(mean, batch["label"], "mean_vector_")
        return metrics

    def predict(self, trained: Trained, query: Query) -> Rows:
        return predict(self, READER, trained, query)

    def explain(self, trained: Trained, query: Query) -> list[Section]:
        return explain(self, READER, trained, query)
