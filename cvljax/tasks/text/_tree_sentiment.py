"""Sentence classification with a latent-tree TreeLSTM."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax.data.text._files import SENTIMENT, Format
from cvljax.data.text._sentence import Example
from cvljax.data.text._sst import add_phrases, keep_two_classes
from cvljax.nn import TreeEncoding
from cvljax.tasks._apply import likeliest
from cvljax.tasks.text._text import Info, list_labels
from cvljax.tasks.text._tree import PAPER, QUICK, Encoder, Model, Query, TreeTask, classify
from cvljax.train import Data, Output


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeSentiment(TreeTask):
    """Label a sentence, along dependency trees that are never observed."""

    name: ClassVar[str] = "tree-sentiment"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {**QUICK, "phrases": False},
        # 20 epochs of binary SST.
        "paper": {**PAPER, "steps": 8660, "eval_every": 433, "phrases": False},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Query, "explain": Query}
    _format: ClassVar[Format] = SENTIMENT

    steps: int = 4000
    """The number of updates."""
    eval_every: int = 250
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    classes: Literal[2, 5] = 2
    """SST: 2 leaves out the neutral sentences and merges the degrees. Other files keep theirs."""
    phrases: bool = True
    """SST: train on each distinct labelled phrase too. Only whole sentences are scored."""

    def load(self, path: Path | None, info: Info | None) -> Data:
        corpus, initial = self._read(path, info), dict[str, Any]()
        if self.classes == 2:
            keep_two_classes(corpus)
        self._split(corpus)
        self._add_parses(corpus, path)
        if info is None:
            info, initial = self._describe(corpus, self._vectors(corpus))
        if self.phrases:
            add_phrases(corpus)
        return self._data(
            corpus, {"labels": info.get("labels") or list_labels(corpus), **info}, initial
        )

    def build(self, info: Info, rngs: nnx.Rngs) -> Model:
        encoder = Encoder(self, info, rngs)
        return Model(encoder, nnx.Linear(self.hidden, len(info["labels"]), rngs=rngs))

    def _judge(self, model: Model, batch: Any, encoding: TreeEncoding, training: bool) -> Output:
        log_probs = jax.nn.log_softmax(model.head(encoding.roots[:, 0]))
        wanted = jnp.take_along_axis(log_probs, batch["label"][:, None, None], axis=-1)[..., 0]
        # As published, this is the expected loss, not the loss of the mixture.
        loss = -jnp.sum(encoding.trees.probs[:, 0] * wanted, axis=1)
        return classify(loss, self._answer(model, encoding), batch["label"])

    def _answer(self, model: Model, encoding: TreeEncoding) -> Array:
        probs = jax.nn.softmax(model.head(encoding.roots))
        return jnp.sum(encoding.trees.probs[..., None] * probs, axis=(1, 2))

    def _row(self, info: Info, example: Example, answer: Any) -> dict[str, Any]:
        return {"text": " ".join(example.sentences[0].words), **likeliest(info, answer)}
