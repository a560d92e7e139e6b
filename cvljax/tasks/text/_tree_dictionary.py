"""The reverse dictionary (Hill et al., 2016), with a latent-tree TreeLSTM."""

import dataclasses
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from cvljax._io.errors import InputError
from cvljax.data._hold_out import choose_share
from cvljax.data._sources import read_corpus
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._files import DEFINITIONS, NEW, Format
from cvljax.data.text._glove import stack_vectors
from cvljax.data.text._sentence import Example
from cvljax.nn import TreeEncoding
from cvljax.nn._text import Constant
from cvljax.tasks.text._text import Info
from cvljax.tasks.text._tree import PAPER, QUICK, Encoder, Model, Query, TreeTask
from cvljax.train import Data, Histogram, Output, Step
from cvljax.train._task import Metrics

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeDictionary(TreeTask):
    """Find the word that a description defines."""

    name: ClassVar[str] = "tree-dictionary"
    select: ClassVar[str] = "accuracy_at_100"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": QUICK,
        "paper": {**PAPER, "steps": 200_000, "eval_every": 10_000},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Query, "explain": Query}
    _format: ClassVar[Format] = DEFINITIONS

    steps: int = 4000
    """The number of updates."""
    eval_every: int = 500
    """Steps between validations. The best accuracy at 100 chooses the weights that are reported."""
    held_out: float = 0.03
    """The share of the headwords, with all their definitions, for each of val and test."""
    dropout: float = 0.0
    """On the word vectors and on the encodings."""
    descriptions: Path | None = None
    """A CSV, TSV or JSONL file with the fields word and description, to score as one more split."""

    def check(self, path: Path | None) -> None:
        super().check(path)
        if self.glove is None:
            raise InputError(f"{self.name} needs --glove: the headwords' vectors are its targets.")

    def load(self, path: Path | None, info: Info | None) -> Data:
        corpus, initial = self._read(path, info), dict[str, Any]()
        if self.descriptions is not None:
            own = read_corpus(Path(self.descriptions), self._format, NEW).splits
            corpus.splits["descriptions"] = [x for split in own.values() for x in split]
        if info is not None:
            self._arrange(corpus, set(info["labels"]))
        else:
            self.check(path)
            headwords = {example.label for split in corpus.splits.values() for example in split}
            vectors = self._vectors(corpus, list(headwords))
            self._arrange(corpus, headwords & set(vectors))
            info, initial = self._describe(corpus, vectors)
            info["labels"] = sorted(headwords & set(vectors))
            initial["head.targets"] = stack_vectors(vectors, info["labels"])
        self._add_parses(corpus, path)
        data = self._data(corpus, info, initial)
        return dataclasses.replace(data, assessed={n: len(x) for n, x in data.splits.items()})

    def _arrange(self, corpus: Corpus, headwords: Container[str]) -> None:
        corpus.keep(lambda x: x.label in headwords, "defines a word outside the shortlist")
        self._split(corpus, by_label=True)
        if "train" not in corpus.splits:
            return
        # Synonyms share their definitions.
        held = {x.text for name, split in corpus.splits.items() if name != "train" for x in split}
        corpus.keep(lambda x: x.text not in held, "repeats a held-out definition", "train")
        texts = {example.text for example in corpus.splits["train"]}
        seen = choose_share(texts, self.held_out) or texts
        corpus.splits["seen"] = [x for x in corpus.splits["train"] if x.text in seen]

    def build(self, info: Info, rngs: nnx.Rngs) -> Model:
        encoder = Encoder(self, info, rngs)
        return Model(encoder, _Lookup(self.hidden, info["embedding"], len(info["labels"]), rngs))

    def _judge(self, model: Model, batch: Any, encoding: TreeEncoding, training: bool) -> Output:
        guess, wanted = model.head(encoding), batch["label"]
        loss = -jnp.sum(guess * _unit(model.head.targets[...][wanted]), axis=1)
        return Output(loss, {} if training else model.head.ranking(guess, wanted))

    def assess(self, model: Model, batch: Any, step: Step) -> Metrics:
        """The baseline: the mean of the definition's pretrained vectors."""
        ids = batch["words"][:, 0]
        mean = jnp.sum(model.encoder.words.fixed[...][ids], axis=1, where=(ids > 0)[..., None])
        metrics: Metrics = model.head.ranking(mean, batch["label"], "mean_vector_")
        return metrics

    def _answer(self, model: Model, encoding: TreeEncoding) -> Array:
        scores = model.head.scores(model.head(encoding))
        return lax.top_k(scores, min(_SHOWN, scores.shape[1]))[1]

    def _row(self, info: Info, example: Example, answer: Any) -> dict[str, Any]:
        words = [info["labels"][index] for index in answer]
        return {"text": " ".join(example.sentences[0].words), "words": words}
