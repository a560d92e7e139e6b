"""Text classification with interventions on the word vectors."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax._io.storage import Location
from cvljax.data.text import Example, count_words
from cvljax.report import Section
from cvljax.tasks._apply import likeliest, require_few, warn_of_unknown_words
from cvljax.tasks._data_settings import GroupSettings, TableSettings, check_fraction
from cvljax.tasks._groups import accuracy_tables
from cvljax.tasks._interventions import (
    ERM,
    MIXING,
    InterventionSettings,
    check_interventions,
    choose_objective,
    classified,
    first_state,
    held_out_output,
    intervene,
    tuned,
)
from cvljax.tasks._methods import list_methods
from cvljax.tasks._optimizer import make_optimizer
from cvljax.tasks.text import _sentiment_explain
from cvljax.tasks.text._arrays import apply_to, encode, group_scores, sentiment_columns
from cvljax.tasks.text._classifier import TextClassifier
from cvljax.tasks.text._data import LONGEST_TEXT, load_sentiment
from cvljax.tasks.text._input import Sentences
from cvljax.tasks.text._text import Info, TextSettings, check_text, embed, word_vectors
from cvljax.train import Data, Output, Step, Trained
from cvljax.train._steps import leaf_name
from cvljax.train._task import Rows, as_path, require_positive, require_range

# The defaults of Tai et al.'s code, which the paper follows. Both presets take ten epochs.
_PAPER = {
    "batch_size": 25,
    "algorithm": "adagrad",
    "learning_rate": 0.05,
    "word_rate": 0.1,
    "final_rate_share": 1.0,
    "weight_decay": 1e-4,
    "max_gradient_norm": float("inf"),
    "embedding": 300,
    "hidden": 150,
    "min_word_count": 1,
    "dropout": 0.0,
    "word_dropout": 0.0,
    "output_dropout": 0.5,
}


METHODS = {"erm": ERM, **MIXING, "counterfactual-tuned": tuned()}


def _one_per_row(batch: Any) -> dict[str, Array]:
    """Without the axis of an example's sentences."""
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in batch.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sentiment(TextSettings, TableSettings, InterventionSettings, GroupSettings):
    """Label a text, on SST or on your own table."""

    name: ClassVar[str] = "sentiment"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {
            "steps": 30,
            "eval_every": 15,
            "batch_size": 16,
            "hidden": 16,
            "buckets": 1,
            "phrases": False,
            "search_steps": 2,
        },
        "cpu-tree": {"model": "tree-lstm", "steps": 1000, "eval_every": 100, "batch_size": 32},
        "paper": {**_PAPER, "steps": 26_940, "eval_every": 2694},
        "paper-tree": {**_PAPER, "model": "tree-lstm", "steps": 2770, "eval_every": 277},
    }
    queries: ClassVar[Mapping[str, type]] = {
        "predict": Sentences,
        "explain": _sentiment_explain.Query,
    }

    steps: int = 3000
    """The number of updates."""
    batch_size: int = 128
    """Examples per update, over all devices."""
    learning_rate: float = 8e-3
    """The initial learning rate."""
    weight_decay: float = 0.03
    """On the matrices, and on each word's change from its first vector."""
    eval_every: int = 250
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    model: Literal["lstm", "tree-lstm"] = "lstm"
    """tree-lstm follows SST's constituency trees, and a balanced tree for any other text."""
    hidden: int = 64
    """The width of the state."""
    classes: Literal[2, 5] = 2
    """SST: 2 leaves out the neutral sentences and merges the degrees. Other files keep theirs."""
    phrases: bool = True
    """SST: learn from the phrases' labels too. Only whole sentences are scored."""
    edits: Path | None = None
    """Texts with edits that change their label, as in imdb_cad. They are one more test split."""
    fraction: float = 1.0
    """The share of each label's training texts to learn from, with all their phrases."""
    max_words: int = 1024
    """Longer texts are not trained on, and a note counts them. They are still scored."""
    dropout: float = 0.4
    """On the word vectors."""
    word_dropout: float = 0.15
    """The chance that training replaces a word by the unknown word."""
    output_dropout: float = 0.3
    """On the state that is classified."""
    word_rate: float | None = None
    """If given, the word vectors are trained by plain SGD at this learning rate."""
    clip: float = 2.0
    """M, the largest importance weight (Eq. 4)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text(self, longest=LONGEST_TEXT, directions=1)
        check_fraction(self.fraction)
        check_interventions(self, METHODS)
        require_range(self, 0, 1, "output_dropout")
        require_positive(self, *(() if self.word_rate is None else ("word_rate",)))

    def optimizer(self) -> optax.GradientTransformation:
        if self.word_rate is None:
            return make_optimizer(self)

        def is_word(path: Any, _: Any) -> bool:
            return leaf_name(path).startswith("encoder.words.")

        return optax.partition(
            {True: optax.sgd(self.word_rate), False: make_optimizer(self)},
            lambda params: jax.tree.map_with_path(is_word, params),
        )

    def load(self, path: Location | None, info: Info | None) -> Data:
        return load_sentiment(self, as_path(path), info)

    def build(self, info: Info, rngs: nnx.Rngs) -> TextClassifier:
        words, tree = word_vectors(self, info, rngs), self.model == "tree-lstm"
        sizes = self.hidden, len(info["labels"])
        return TextClassifier(words, *sizes, tree=tree, dropout=self.output_dropout, rngs=rngs)

    def init_state(self, info: dict[str, Any], key: Array) -> cf.State:
        return first_state(self, METHODS)

    def objective(self) -> cf.Objective:
        """The method's objective. A subclass may give its own."""
        return choose_objective(self, METHODS)

    def loss(self, model: TextClassifier, batch: Any, step: Step) -> Output:
        def embedded(model: TextClassifier, rows: Any) -> dict[str, Any]:
            return {"text": (_vectors_of(self, model, rows, step.keys), rows["words"] >= 0)}

        def predict(model: TextClassifier, inputs: dict[str, Any], rows: Any) -> cf.Prediction:
            # The length and the tree go with the labels, so mixup reads a mix once as each text.
            whole, parts = model(inputs["text"][0], rows, step.keys)
            found = classified(whole, rows["label"])
            if parts is None or not self.phrases:
                return found
            labels = rows["phrase_labels"]
            each = optax.softmax_cross_entropy_with_integer_labels(parts, jnp.maximum(labels, 0))
            return found._replace(loss=each.sum((1, 2), where=labels >= 0) - found.log_prob)

        objective, rows = self.objective(), _one_per_row(batch)
        mixup = isinstance(objective, cf.Mixup)
        return intervene(objective, embedded, predict, model, rows, step, mixes_padding=mixup)

    def evaluate(self, model: TextClassifier, batch: Any, step: Step) -> Output:
        found = classified(_logits(self, model, batch), batch["label"].ravel())
        if batch["label"].ndim == 1:
            return held_out_output(found)
        right = 100.0 * jnp.asarray(found.correct).reshape(-1, 2)
        metrics = {
            "accuracy": right.mean(1),
            "accuracy_originals": right[:, 0],
            "accuracy_edits": right[:, 1],
            "accuracy_both": right.min(1),
        }
        return Output(-found.log_prob.reshape(-1, 2).mean(1), metrics)

    def tables(self, model: Any, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
        return accuracy_tables(self, model, splits)

    def score_groups(self, model: Any, split: Any) -> Rows:
        return group_scores(self, model, split)

    def predict(self, trained: Trained, query: Sentences) -> Rows:
        return _label(self, trained, query.examples(self))

    def explain(self, trained: Trained, query: _sentiment_explain.Query) -> list[Section]:
        examples = query.examples(self)
        require_few(len(examples))
        labelled, first = _label(self, trained, examples), np.arange(1)
        partners = query.draw(dataclasses.replace(self, edits=None, natural=None), trained)[
            "words"
        ][:, 0]
        return [
            _sentiment_explain.explain(
                trained,
                row,
                example.sentences[0].words,
                _one_per_row(encode(self, [example], trained.info, sentiment_columns)[first]),
                partners,
            )
            for example, row in zip(examples, labelled, strict=True)
        ]


def _vectors_of(
    task: Sentiment, model: TextClassifier, rows: Any, keys: Array | None = None
) -> Array:
    real = rows["words"][..., None] >= 0
    return jnp.where(real, embed(task, model.encoder.words, rows["words"], keys), 0)


def _logits(task: Sentiment, model: TextClassifier, batch: Any) -> Array:
    rows = _one_per_row(batch)
    return model(_vectors_of(task, model, rows), rows)[0]


def _label(task: Sentiment, trained: Trained, examples: list[Example]) -> Rows:
    warn_of_unknown_words(count_words(examples), trained.info)
    found = apply_to(task, _logits, trained, examples, sentiment_columns, LONGEST_TEXT)
    each = np.asarray(jax.nn.softmax(np.array(found)))
    return [
        {"text": example.sentences[0].written, **likeliest(trained.info, probs)}
        for example, probs in zip(examples, each, strict=True)
    ]
