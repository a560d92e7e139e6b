"""Natural language inference, with attention between the sentences that may be structured.

The model is a small ESIM (Chen et al., 2017), whose attention is replaced as in Niculae et al.
(2018), SparseMAP: Differentiable Sparse Structured Inference, section 5.2.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from cvljax._io.storage import Location
from cvljax.data.text import Example, count_words
from cvljax.nn._layers import MLP, dropout
from cvljax.nn._text import BiLSTM
from cvljax.report._audit import Audit
from cvljax.solvers import ActiveSet
from cvljax.solvers._sparsemap import sparse_marginals
from cvljax.structures import Matching, MonotoneAlignment, Structure
from cvljax.tasks._apply import warn_of_unknown_words
from cvljax.tasks._data_settings import GroupSettings
from cvljax.tasks._groups import accuracy_tables
from cvljax.tasks._methods import Method, list_methods
from cvljax.tasks._optimizer import make_optimizer
from cvljax.tasks.text._arrays import apply_to, group_scores, label_columns
from cvljax.tasks.text._pairs import Pairs, audit_pairs, pair_row
from cvljax.tasks.text._text import Info, TextSettings, check_text, embed, word_vectors
from cvljax.tasks.text._tree import QUICK, classify
from cvljax.tasks.text._tree_data import load_pairs
from cvljax.train import Data, Output, Step, Trained
from cvljax.train._task import Rows, as_path, require_positive

Attend = Callable[[Array, Array], tuple[Array, dict[str, Array]]]
"""From scores `[pair, premise, hypothesis]` and the real words `[pair, side, word]`, to weights
`[pair, side, word, other word]` and metrics."""


def _softmax(scores: Array, real: Array) -> tuple[Array, dict[str, Array]]:
    return jax.nn.softmax(jnp.stack([scores, scores.mT], 1), where=real[:, ::-1, None]), {}


def _structured(
    structure: Structure, solver: ActiveSet, scores: Array, real: Array
) -> tuple[Array, dict[str, Array]]:
    links, exact = sparse_marginals(scores, structure, tuple(real.sum(-1).T), solver)
    weights = jnp.stack([links, links.mT], 1)
    # A word takes the mean of its links, or less if it may stay unmatched.
    weights /= jnp.where((totals := weights.sum(-1, keepdims=True)) > 1, totals, 1)
    return weights, {"stopped_early": 100.0 * ~exact}


METHODS: dict[str, Method[Attend]] = {
    "matching": Method(
        "SparseMAP over matchings, in which each word has at most one partner.",
        lambda task: functools.partial(_structured, Matching(partial=True), ActiveSet()),
    ),
    "alignment": Method(
        "SparseMAP over alignments, which keep the order of both sentences' words.",
        lambda task: functools.partial(
            _structured,
            MonotoneAlignment(),
            ActiveSet(max_steps=task.solver_steps, capacity=task.solver_steps + 1),
        ),
        ("solver_steps",),
    ),
    "softmax": Method("Each word attends to all of the other sentence.", lambda task: _softmax),
}


class _Encoder(nnx.Module):
    def __init__(self, task: "AttentionNLI", info: Info, rngs: nnx.Rngs) -> None:
        self.words = word_vectors(task, info, rngs)
        self.context = BiLSTM(info["embedding"], task.hidden // 2, rngs=rngs)


class Model(nnx.Module):
    def __init__(self, task: "AttentionNLI", info: Info, rngs: nnx.Rngs) -> None:
        width = task.hidden
        self.encoder = _Encoder(task, info, rngs)
        self.compare = nnx.Linear(4 * width, width, rngs=rngs)
        self.compose = BiLSTM(width, width // 2, rngs=rngs)
        self.head = MLP([4 * width, width, len(info["labels"])], rngs=rngs)


def _read(
    task: "AttentionNLI", model: Model, batch: Any, keys: Array | None = None
) -> tuple[Array, dict[str, Array]]:
    """The labels' logits, and metrics of the attention."""
    real = batch["words"] >= 0

    def both_sides(layer: BiLSTM, x: Array) -> Array:
        states = layer(x.reshape(-1, *x.shape[2:]), real.reshape(-1, real.shape[-1]))
        return states.reshape(*real.shape, -1)

    own = both_sides(model.encoder.context, embed(task, model.encoder.words, batch["words"], keys))
    weights, metrics = METHODS[task.method].make(task)(own[:, 0] @ own[:, 1].mT, real)
    other = weights @ own[:, ::-1]
    compared = model.compare(jnp.concatenate([own, other, own - other, own * other], -1))
    states, words = both_sides(model.compose, jax.nn.relu(compared)), real[..., None]
    pooled = [states.mean(2, where=words), states.max(2, where=words, initial=-1)]
    features = dropout(jnp.dstack(pooled).reshape(len(real), -1), task.dropout, keys, 2)
    links = jnp.mean(jnp.sum(weights > 0, -1), (1, 2), where=real)
    return model.head(features), {**metrics, "links_per_word": links}


def _output(task: "AttentionNLI", model: Model, batch: Any, keys: Array | None) -> Output:
    logits, metrics = _read(task, model, batch, keys)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return Output(loss, {**classify(loss, logits, batch["label"]).metrics, **metrics})


def _probabilities(task: "AttentionNLI", model: Model, batch: Any) -> Array:
    return jax.nn.softmax(_read(task, model, batch)[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionNLI(TextSettings, GroupSettings):
    """Say whether one sentence entails or contradicts another, by linking their words."""

    name: ClassVar[str] = "attention-nli"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": QUICK,
        "paper": {"steps": 170_000, "eval_every": 17_000, "hidden": 300, "learning_rate": 4e-4},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Pairs}

    steps: int = 800
    """The number of updates."""
    batch_size: int = 32
    """Examples per update, over all devices."""
    learning_rate: float = 4e-3
    """The initial learning rate."""
    eval_every: int = 100
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    dropout: float = 0.1
    """On the word vectors and on the pair's encoding."""
    word_dropout: float = 0.0
    """The chance that training replaces a word by the unknown word."""
    solver_steps: int = 20
    """alignment: the most steps of the solver. A pair has at most one alignment more."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text(self)
        require_positive(self, "solver_steps")

    def load(self, path: Location | None, info: Info | None) -> Data:
        return load_pairs(self, as_path(path), info)

    def build(self, info: Info, rngs: nnx.Rngs) -> Model:
        return Model(self, info, rngs)

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self)

    def loss(self, model: Model, batch: Any, step: Step) -> Output:
        return _output(self, model, batch, step.keys)

    def evaluate(self, model: Model, batch: Any, step: Step) -> Output:
        return _output(self, model, batch, None)

    def tables(self, model: Any, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
        return accuracy_tables(self, model, splits)

    def score_groups(self, model: Any, split: Any) -> Rows:
        return group_scores(self, model, split)

    def audit(self, trained: Trained, splits: Mapping[str, Any], **options: Any) -> Audit:
        return audit_pairs(self, lambda pairs: self._answer(trained, pairs), splits, **options)

    def _answer(self, trained: Trained, pairs: list[Example]) -> Rows:
        found = apply_to(self, _probabilities, trained, pairs, label_columns)
        return [pair_row(trained.info, *each) for each in zip(pairs, found, strict=True)]

    def predict(self, trained: Trained, query: Pairs) -> Rows:
        pairs = query.examples(self)
        warn_of_unknown_words(count_words(pairs), trained.info)
        return self._answer(trained, pairs)
