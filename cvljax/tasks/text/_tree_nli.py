"""Natural language inference, summed over pairs of latent trees."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._table import read_records
from cvljax.data.text._files import PAIRS, Format
from cvljax.data.text._sentence import Example, tokenize
from cvljax.latent import expectation
from cvljax.nn import TreeEncoding
from cvljax.tasks._apply import likeliest
from cvljax.tasks.text._text import Info, list_labels
from cvljax.tasks.text._tree import (
    PAPER,
    QUICK,
    Encoder,
    Model,
    TreeOptions,
    TreeTask,
    classify,
)
from cvljax.train import Data, Output

_SIDES = ("premise", "hypothesis")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(TreeOptions):
    premise: str | None = None
    """The first sentence."""
    hypothesis: str | None = None
    """The second."""
    file: Path | None = None
    """Or a CSV, TSV or JSONL file with those two fields."""

    def examples(self) -> list[Example]:
        texts = self.premise, self.hypothesis
        if self.file is None and None not in texts:
            return [
                Example(
                    tuple(tokenize(str(t), f"--{s}") for t, s in zip(texts, _SIDES, strict=True))
                )
            ]
        if self.file is None or texts != (None, None):
            raise InputError("Give either --premise with --hypothesis, or --file.")
        records = list(read_records(File(Path(self.file)), {s: PAIRS.columns[s] for s in _SIDES}))
        if not records:
            raise InputError(f"{self.file} has no sentences.")
        return [Example(tuple(tokenize(text, place) for text in pair)) for place, pair in records]


class _Comparison(nnx.Module):
    def __init__(self, width: int, labels: int, signed: bool, rngs: nnx.Rngs) -> None:
        self.mix = nnx.Linear(4 * width, width, rngs=rngs)
        self.output = nnx.Linear(width, labels, rngs=rngs)
        self.signed = signed

    def __call__(self, a: Array, b: Array) -> Array:
        features = jnp.concatenate([a, b, a - b if self.signed else jnp.abs(a - b), a * b], -1)
        return jax.nn.log_softmax(self.output(jnp.tanh(self.mix(features))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeNLI(TreeTask):
    """Say whether one sentence entails or contradicts another, over the latent trees of both."""

    name: ClassVar[str] = "tree-nli"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": QUICK,
        # 20 epochs of SNLI.
        "paper": {**PAPER, "steps": 686_720, "eval_every": 34_336, "difference": "signed"},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Query, "explain": Query}
    _format: ClassVar[Format] = PAIRS

    steps: int = 800
    """The number of updates."""
    eval_every: int = 100
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    dropout: float = 0.0
    """On the word vectors and on the encodings."""
    word_dropout: float = 0.0
    """The chance that training replaces a word by the unknown word."""
    difference: Literal["absolute", "signed"] = "absolute"
    """Which difference of the two encodings is a feature. The published one is signed."""

    def load(self, path: Path | None, info: Info | None) -> Data:
        corpus, initial = self._read(path, info), dict[str, Any]()
        corpus.keep(lambda pair: pair.label not in ("-", "-1"), "has no agreed label")
        self._split(corpus)
        self._add_parses(corpus, path)
        if info is None:
            info, initial = self._describe(corpus, self._vectors(corpus))
            info["labels"] = list_labels(corpus)
        return self._data(corpus, info, initial)

    def build(self, info: Info, rngs: nnx.Rngs) -> Model:
        encoder, signed = Encoder(self, info, rngs), self.difference == "signed"
        return Model(encoder, _Comparison(self.hidden, len(info["labels"]), signed, rngs))

    def _over_pairs(self, model: Model, encoding: TreeEncoding) -> tuple[Array, Array]:
        """The expected log-probability and probability of each label."""
        probs, roots = encoding.trees.probs, encoding.roots
        size, _, slots = probs.shape

        def compare(example: Array, pair: Array) -> tuple[Array, Array]:
            log_probs = model.head(
                roots[example, 0, pair // slots], roots[example, 1, pair % slots]
            )
            return log_probs, jnp.exp(log_probs)

        if slots == 1:
            return jax.vmap(compare)(jnp.arange(size), jnp.zeros(size, int))
        joint = (probs[:, 0, :, None] * probs[:, 1, None, :]).reshape(size, -1)
        log_probs, mixed = expectation(compare, joint, jnp.arange(size), chunk_size=512)
        return log_probs, mixed

    def _judge(self, model: Model, batch: Any, encoding: TreeEncoding, training: bool) -> Output:
        log_probs, probs = self._over_pairs(model, encoding)
        loss = -jnp.take_along_axis(log_probs, batch["label"][:, None], axis=1)[:, 0]
        return classify(loss, probs, batch["label"])

    def _answer(self, model: Model, encoding: TreeEncoding) -> Array:
        return self._over_pairs(model, encoding)[1]

    def _row(self, info: Info, example: Example, answer: Any) -> dict[str, Any]:
        texts = (" ".join(sentence.words) for sentence in example.sentences)
        return {**dict(zip(_SIDES, texts, strict=True)), **likeliest(info, answer)}
