"""Natural language inference, summed over pairs of latent trees."""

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
from cvljax.latent import expectation
from cvljax.nn import TreeEncoding
from cvljax.report import Section
from cvljax.report._audit import Audit
from cvljax.tasks._data_settings import GroupSettings
from cvljax.tasks._groups import accuracy_tables
from cvljax.tasks._methods import list_methods
from cvljax.tasks._optimizer import make_optimizer
from cvljax.tasks.text._arrays import group_scores
from cvljax.tasks.text._pairs import Pairs, audit_pairs, pair_row
from cvljax.tasks.text._text import Info
from cvljax.tasks.text._tree import (
    METHODS,
    PAPER,
    QUICK,
    Encoder,
    Model,
    Reader,
    TreeOptions,
    TreeSettings,
    ask,
    check_tree,
    classify,
    explain,
    predict,
    tree_output,
)
from cvljax.tasks.text._tree_data import check_parses, load_pairs
from cvljax.train import Data, Output, Step, Trained
from cvljax.train._task import Rows, as_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(Pairs, TreeOptions):
    pass


class _Comparison(nnx.Module):
    def __init__(self, width: int, labels: int, signed: bool, rngs: nnx.Rngs) -> None:
        self.mix = nnx.Linear(4 * width, width, rngs=rngs)
        self.output = nnx.Linear(width, labels, rngs=rngs)
        self.signed = signed

    def __call__(self, a: Array, b: Array) -> Array:
        features = jnp.concatenate([a, b, a - b if self.signed else jnp.abs(a - b), a * b], -1)
        return jax.nn.log_softmax(self.output(jnp.tanh(self.mix(features))))


def _over_pairs(model: Model, encoding: TreeEncoding) -> tuple[Array, Array]:
    """The expected log-probability and probability of each label."""
    probs, roots = encoding.trees.probs, encoding.roots
    size, _, slots = probs.shape

    def compare(example: Array, pair: Array) -> tuple[Array, Array]:
        log_probs = model.head(roots[example, 0, pair // slots], roots[example, 1, pair % slots])
        return log_probs, jnp.exp(log_probs)

    if slots == 1:
        return jax.vmap(compare)(jnp.arange(size), jnp.zeros(size, int))
    joint = (probs[:, 0, :, None] * probs[:, 1, None, :]).reshape(size, -1)
    log_probs, mixed = expectation(compare, joint, jnp.arange(size), chunk_size=512)
    return log_probs, mixed


def _judge(model: Model, batch: Any, encoding: TreeEncoding, training: bool) -> Output:
    log_probs, probs = _over_pairs(model, encoding)
    loss = -jnp.take_along_axis(log_probs, batch["label"][:, None], axis=1)[:, 0]
    return classify(loss, probs, batch["label"])


def _answer(model: Model, encoding: TreeEncoding) -> Array:
    return _over_pairs(model, encoding)[1]


READER = Reader(_judge, _answer, pair_row)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeNLI(TreeSettings, GroupSettings):
    """Say whether one sentence entails or contradicts another, over the latent trees of both."""

    name: ClassVar[str] = "tree-nli"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": QUICK,
        # 20 epochs of SNLI.
        "paper": {**PAPER, "steps": 686_720, "eval_every": 34_336, "difference": "signed"},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Query, "explain": Query}

    steps: int = 800
    """The number of updates."""
    batch_size: int = 32
    """Examples per update, over all devices."""
    learning_rate: float = 4e-3
    """The initial learning rate."""
    eval_every: int = 100
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    dropout: float = 0.0
    """On the word vectors and on the encodings."""
    word_dropout: float = 0.0
    """The chance that training replaces a word by the unknown word."""
    difference: Literal["absolute", "signed"] = "absolute"
    """Which difference of the two encodings is a feature. The published one is signed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tree(self)

    def check(self, path: Path | None) -> None:
        check_parses(self, path)

    def load(self, path: Location | None, info: Info | None) -> Data:
        return load_pairs(self, as_path(path), info)

    def build(self, info: Info, rngs: nnx.Rngs) -> Model:
        encoder, signed = Encoder(self, info, rngs), self.difference == "signed"
        return Model(encoder, _Comparison(self.hidden, len(info["labels"]), signed, rngs))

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

    def audit(self, trained: Trained, splits: Mapping[str, Any], **options: Any) -> Audit:
        def answer(pairs: list[Example]) -> Rows:
            return [row for row, _ in ask(self, READER, trained, pairs)]

        return audit_pairs(self, answer, splits, **options)

    def predict(self, trained: Trained, query: Query) -> Rows:
        return predict(self, READER, trained, query)

    def explain(self, trained: Trained, query: Query) -> list[Section]:
        return explain(self, READER, trained, query)
