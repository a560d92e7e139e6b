"""A supervised dependency parser, with the SparseMAP loss or the CRF's."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from cvljax._io.errors import InputError
from cvljax.data.text._files import TREEBANK, Format
from cvljax.data.text._sentence import Example, head_numbers, spelling
from cvljax.nn import ArcScorer
from cvljax.nn._layers import MLP, dropout
from cvljax.nn._text import BiLSTM, WordVectors
from cvljax.report import Section
from cvljax.report._trees import tree_section
from cvljax.solvers import ActiveSet, sparsemap, sparsemap_loss
from cvljax.structures import DependencyTree
from cvljax.tasks._apply import require_few
from cvljax.tasks.text._input import Sentences
from cvljax.tasks.text._text import Info, OnePassTask
from cvljax.train import Data, Output, Trained
from cvljax.train._task import Rows, require_positive

_TREES = DependencyTree(single_root=True)
_CLUES, _CLUE_WIDTH, _REACH = 2**13, 32, 12
_SHOWN = 5


class _Encoder(nnx.Module):
    def __init__(self, task: "Parse", info: Info, rngs: nnx.Rngs) -> None:
        self.words: WordVectors = task._word_vectors(info, rngs)
        self.clues = nnx.Embed(_CLUES, _CLUE_WIDTH, rngs=rngs)
        widths = [info["embedding"] + _CLUE_WIDTH, *[task.hidden] * task.layers]
        self.layers = nnx.data(
            [BiLSTM(a, b // 2, rngs=rngs) for a, b in itertools.pairwise(widths)]
        )


class Parser(nnx.Module):
    def __init__(self, task: "Parse", info: Info, rngs: nnx.Rngs) -> None:
        self.encoder = _Encoder(task, info, rngs)
        self.arcs = ArcScorer(task.hidden, task.hidden, kind="bilinear", reach=_REACH, rngs=rngs)
        self.relations = MLP([2 * task.hidden, task.hidden // 2, len(info["labels"])], rngs=rngs)

    def name_arcs(self, states: Array, heads: Array) -> Array:
        """The logits of each word's relation to its head."""
        above = jnp.take_along_axis(states, jnp.maximum(heads, 0)[..., None], axis=1)
        from_root = heads == jnp.arange(heads.shape[1])
        return self.relations(jnp.dstack([states, jnp.where(from_root[..., None], 0, above)]))


def _clues(word: str) -> list[int]:
    """Hashes of the endings and the shape, which stand in for part-of-speech tags."""
    shape = "".join(
        "A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    features = spelling(word)[-2:], spelling(word)[-3:], re.sub(r"(.)\1+", r"\1\1", shape)
    return [zlib.crc32(f"{i}{x}".encode(errors="replace")) % _CLUES for i, x in enumerate(features)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parse(OnePassTask):
    """Find each word's head and its relation to it, with one word under the root."""

    name: ClassVar[str] = "parse"
    methods: ClassVar[tuple[str, ...]] = ("sparsemap", "crf")
    method_help: ClassVar[Mapping[str, str]] = {
        "sparsemap": "The SparseMAP loss, which gives a few trees all the probability.",
        "crf": "The log-likelihood under a distribution over all trees.",
    }
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {"steps": 30, "eval_every": 15, "hidden": 16, "layers": 1, "buckets": 1},
        "paper": {"steps": 20_000, "eval_every": 1000, "hidden": 250, "learning_rate": 2e-3},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Sentences, "explain": Sentences}
    _format: ClassVar[Format] = TREEBANK

    steps: int = 1600
    """The number of updates."""
    batch_size: int = 32
    """Sentences per update, over all devices."""
    eval_every: int = 400
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    hidden: int = 128
    """The width of a word's state, with both directions of the LSTM."""
    dropout: float = 0.15
    """On the word vectors and on the states."""
    layers: int = 2
    """The depth of the LSTM."""
    solver_steps: int = 20
    """sparsemap: the most steps of the solver in training. Evaluation solves to the end."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "layers", "solver_steps")

    def load(self, path: Path | None, info: Info | None) -> Data:
        corpus = self._read(path, info)
        for examples in corpus.splits.values():
            for sentence in (example.sentences[0] for example in examples):
                if (roots := head_numbers(sentence.heads or ()).count(0)) != 1:
                    raise InputError(f"{sentence.place}: {roots} words have head 0, not one.")
        self._split(corpus)
        if info is not None:
            return self._data(corpus, info, {})
        info, initial = self._describe(corpus, self._vectors(corpus))
        met = {
            r for example in corpus.splits["train"] for r in example.sentences[0].relations or ()
        }
        return self._data(corpus, {**info, "labels": sorted(met)}, initial)

    def _columns(self, examples: Sequence[Example], info: Info) -> tuple[Info, Info]:
        sentences = [example.sentences[0] for example in examples]
        known = {word: _clues(word) for word in {w for each in sentences for w in each.words}}
        columns: Info = {"clues": [known[word] for each in sentences for word in each.words]}
        if sentences[0].relations:
            ids = {label: index for index, label in enumerate(info["labels"])}
            columns["relations"] = [ids.get(r, -1) for s in sentences for r in s.relations or ()]
        return columns, {}

    def build(self, info: Info, rngs: nnx.Rngs) -> Parser:
        return Parser(self, info, rngs)

    def _states(self, model: Parser, batch: Any, keys: Array | None = None) -> tuple[Array, Any]:
        """Each word's state, and the batch without its axis of one sentence."""
        batch = {name: column[:, 0] for name, column in batch.items()}
        clues = model.encoder.clues(jnp.maximum(batch["clues"], 0)).sum(axis=2)
        x = jnp.dstack([self._embed(model.encoder.words, batch["words"], keys), clues])
        for stream, layer in enumerate(model.encoder.layers, 2):
            x = dropout(layer(x, batch["words"] >= 0), self.dropout, keys, stream)
        return x, batch

    def _output(self, model: Parser, batch: Any, keys: Array | None) -> Output:
        states, batch = self._states(model, batch, keys)
        scores, gold, lengths = model.arcs(states), batch["heads"], batch["lengths"]
        metrics: dict[str, Any] = {}
        if self.method == "crf":
            wanted = jnp.sum(scores * _TREES.to_indicators(gold, scores), axis=(1, 2))
            loss = _TREES.log_partition(scores, lengths) - wanted
        else:
            # The flat scores of the first steps have a vast support, and need no exact gradient.
            capped = ActiveSet(max_steps=self.solver_steps, capacity=self.solver_steps + 1)
            solver = ActiveSet() if keys is None else capped
            loss, trees = sparsemap_loss(
                scores, gold, _TREES, lengths=lengths, solver=solver, has_aux=True
            )
            metrics = {
                "decoder_calls": trees.support_size,
                "stopped_early": 100.0 * ~trees.exact,
                # The loss's gradient is the marginals themselves.
                "inexact_gradient": 100.0 * ~jnp.asarray(trees.exact_marginals),
            }
        relations = batch["relations"]
        logits = model.name_arcs(states, gold)
        naming = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(relations, 0))
        loss += jnp.sum(naming, axis=1, where=relations >= 0)
        if keys is None:
            heads = _TREES.to_outcome(_TREES.argmax(scores, lengths))
            attached = (heads == gold) & (gold >= 0)
            labelled = attached & (logits.argmax(-1) == relations)
            for name, right in {"accuracy": attached, "labelled_accuracy": labelled}.items():
                metrics[name] = 100 * right.sum(axis=1) / lengths, lengths
        return Output(loss, metrics)

    def _best(self, model: Parser, batch: Any) -> tuple[Array, Array]:
        states, batch = self._states(model, batch)
        heads = _TREES.to_outcome(_TREES.argmax(model.arcs(states), batch["lengths"]))
        return heads, model.name_arcs(states, heads).argmax(-1)

    def _likely(self, model: Parser, batch: Any) -> tuple[Array, Array, Array]:
        """Some trees' probabilities, their heads, and whether they are all there are."""
        states, batch = self._states(model, batch)
        scores, lengths = model.arcs(states), batch["lengths"]
        if self.method == "sparsemap":
            trees = sparsemap(scores, _TREES, lengths=lengths)
            return trees.probs, trees.outcomes, trees.exact
        heads, totals = _TREES.top_k(scores, _SHOWN, lengths)
        probs = jnp.exp(totals - _TREES.log_partition(scores, lengths)[:, None])
        return probs, heads, jnp.ones_like(lengths, bool)

    def _parse(self, trained: Trained, examples: Sequence[Example]) -> list[tuple[Any, Any]]:
        """Each sentence's heads and relations."""
        found = self._apply(Parse._best, trained.model, trained.info, examples)
        labels = np.array(trained.info["labels"])
        return [
            (tuple(heads[: example.length].tolist()), labels[names[: example.length]].tolist())
            for example, (heads, names) in zip(examples, found, strict=True)
        ]

    def predict(self, trained: Trained, query: Sentences) -> Rows:
        blocks = query.blocks()
        parses = self._parse(trained, [Example((block.sentence,)) for block in blocks])
        return [
            {
                "words": list(block.sentence.words),
                "heads": head_numbers(heads),
                "relations": relations,
                "conllu": block.with_parse(heads, relations),
            }
            for block, (heads, relations) in zip(blocks, parses, strict=True)
        ]

    def format(self, rows: Rows) -> str:
        return "".join(row["conllu"] for row in rows)

    def explain(self, trained: Trained, query: Sentences) -> list[Section]:
        examples = query.examples()
        require_few(len(examples))
        found = self._apply(Parse._likely, trained.model, trained.info, examples)
        return [
            tree_section(example.sentences[0].words, trees, best, [])
            for example, trees, (best, _) in zip(
                examples, found, self._parse(trained, examples), strict=True
            )
        ]
