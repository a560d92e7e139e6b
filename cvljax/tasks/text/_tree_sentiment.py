"""Sentence classification with a latent-tree TreeLSTM."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from cvljax._io.storage import Location
from cvljax.data.text import Example
from cvljax.nn import TreeEncoding
from cvljax.report import Section
from cvljax.tasks._apply import likeliest
from cvljax.tasks._data_settings import GroupSettings
from cvljax.tasks._groups import accuracy_tables
from cvljax.tasks._methods import list_methods
from cvljax.tasks._optimizer import make_optimizer
from cvljax.tasks.text._arrays import group_scores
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
    classify,
    explain,
    predict,
    tree_output,
)
from cvljax.tasks.text._tree_data import check_parses, load_tree_sentiment
from cvljax.train import Data, Output, Step, Trained
from cvljax.train._task import Rows, as_path


def _judge(model: Model, batch: Any, encoding: TreeEncoding, training: bool) -> Output:
    log_probs = jax.nn.log_softmax(model.head(encoding.roots[:, 0]))
    wanted = jnp.take_along_axis(log_probs, batch["label"][:, None, None], axis=-1)[..., 0]
    # As published, this is the expected loss, not the loss of the mixture.
    loss = -jnp.sum(encoding.trees.probs[:, 0] * wanted, axis=1)
    return classify(loss, _answer(model, encoding), batch["label"])


def _answer(model: Model, encoding: TreeEncoding) -> Array:
    probs = jax.nn.softmax(model.head(encoding.roots))
    return jnp.sum(encoding.trees.probs[..., None] * probs, axis=(1, 2))


def _row(info: Info, example: Example, answer: Any) -> dict[str, Any]:
    return {"text": example.sentences[0].written, **likeliest(info, answer)}


READER = Reader(_judge, _answer, _row)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeSentiment(TreeSettings, GroupSettings):
    """Label a sentence, along dependency trees that are never observed."""

    name: ClassVar[str] = "tree-sentiment"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {**QUICK, "phrases": False},
        # 20 epochs of binary SST.
        "paper": {**PAPER, "steps": 8660, "eval_every": 433, "phrases": False},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Query, "explain": Query}

    steps: int = 4000
    """The number of updates."""
    batch_size: int = 32
    """Examples per update, over all devices."""
    learning_rate: float = 4e-3
    """The initial learning rate."""
    eval_every: int = 250
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    classes: Literal[2, 5] = 2
    """SST: 2 leaves out the neutral sentences and merges the degrees. Other files keep theirs."""
    phrases: bool = True
    """SST: train on each distinct labelled phrase too. Only whole sentences are scored."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tree(self)

    def check(self, path: Path | None) -> None:
        check_parses(self, path)

    def load(self, path: Location | None, info: Info | None) -> Data:
        return load_tree_sentiment(self, as_path(path), info)

    def build(self, info: Info, rngs: nnx.Rngs) -> Model:
        encoder = Encoder(self, info, rngs)
        return Model(encoder, nnx.Linear(self.hidden, len(info["labels"]), rngs=rngs))

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self)

    def loss(self, model: Model, batch: Any, step: Step) -> Output:
        return tree_output(self, READER, model, batch, step.keys)

    def evaluate(self, model: Model, batch: Any, step: Step) -> Output:
        return tree_output(self, READER, model, batch, None)

    def tables(self, model: Any, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
        return accuracy_tables(self, model, splits)

    def score_groups(self, model: Any, split: Any) -> Rows:
        return group_scores(self, model, split)

    def predict(self, trained: Trained, query: Query) -> Rows:
        return predict(self, READER, trained, query)

    def explain(self, trained: Trained, query: Query) -> list[Section]:
        return explain(self, READER, trained, query)
