"""What the TreeLSTM tasks share: the encoder, and the ways to choose its trees."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cvljax._core.mixture import Mixture
from cvljax._io.errors import InputError
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._lexicon import count_words
from cvljax.data.text._sentence import Example
from cvljax.nn import ArcScorer, LatentTreeEncoder, TreeEncoding
from cvljax.nn._layers import dropout
from cvljax.nn._text import BiLSTM, Constant
from cvljax.report import Section
from cvljax.report._trees import tree_section
from cvljax.solvers import ActiveSet, sparsemap
from cvljax.tasks._apply import require_few, warn_of_unknown_words
from cvljax.tasks.text._input import Sentences
from cvljax.tasks.text._parse_sources import SOURCES, has_parses, with_parses
from cvljax.tasks.text._text import Info, OnePassTask, label_ids
from cvljax.train import Output, Trained
from cvljax.train._task import Rows, require_positive, require_range

QUICK = {"steps": 30, "eval_every": 15, "batch_size": 16, "hidden": 16, "buckets": 1}
# The published rate of 1 is for the sum over a batch, which DyNet clips at 5. Ours is the mean.
PAPER = {
    "batch_size": 16,
    "algorithm": "sgd",
    "learning_rate": 16.0,
    "max_gradient_norm": 5 / 16,
    "final_rate_share": 0.1,
    "hidden": 300,
    "embedding": 300,
    "scorer": "mlp",
    "reach": 0,
    "tune_words": False,
    "dropout": 0.0,
    "word_dropout": 0.0,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeOptions:
    parses: Path | None = None
    """A run of the task parse, or CoNLL-U that holds these sentences; by default the run's."""
    temperature: float = 1.0
    """The arc scores are divided by this. A lower one gives fewer trees."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(TreeOptions, Sentences):
    pass


class Encoder(nnx.Module):
    def __init__(self, task: "TreeTask", info: Info, rngs: nnx.Rngs) -> None:
        width, steps = task.hidden, task.solver_steps
        self.words = task._word_vectors(info, rngs)
        self.context = BiLSTM(info["embedding"], width // 2, rngs=rngs)
        self.trees = LatentTreeEncoder(
            width,
            width,
            scorer=ArcScorer(width, width, kind=task.scorer, reach=task.reach, rngs=rngs),
            solver=ActiveSet(max_steps=steps, capacity=steps + 1, break_ties=True),
            rngs=rngs,
        )
        # An array, so that another temperature needs no compilation.
        self.temperature = Constant(jnp.ones((), jnp.float32))


class Model(nnx.Module):
    def __init__(self, encoder: Encoder, head: Any) -> None:
        self.encoder, self.head = encoder, head


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeTask(OnePassTask):
    methods: ClassVar[tuple[str, ...]] = ("sparsemap", "argmax", "left-to-right", "flat", "parsed")
    method_help: ClassVar[Mapping[str, str]] = {
        "sparsemap": "Sum over a few latent trees, learned from the task's loss alone.",
        "argmax": "Use the scorer's best tree. No gradient reaches the scorer.",
        "left-to-right": "Make each word's head the next word, which gives an LSTM.",
        "flat": "Hang every word from the root.",
        "parsed": "Use the trees of --parses.",
    }

    batch_size: int = 32
    """Examples per update, over all devices."""
    parses: Path | None = None
    """parsed: a run of the task parse, CoNLL-U files, or SICK's .toks and .parents files."""
    scorer: Literal["bilinear", "mlp"] = "bilinear"
    """How arcs are scored."""
    reach: int = 4
    """An arc's length adds a learned score, up to this many words; 0 for none."""
    frozen_scorer: bool = False
    """sparsemap: keep the arc scorer as it was drawn, to see whether learning the trees helps."""
    solver_steps: int = 10
    """sparsemap: the most steps of the solver. A sentence has at most one tree more."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "solver_steps")
        require_range(self, 0, math.inf, "reach")

    def check(self, path: Path | None) -> None:
        if self.method == "parsed" and self.parses is None and not has_parses(path):
            raise InputError(f"The method parsed needs --parses: {SOURCES}.")

    @abc.abstractmethod
    def _judge(self, model: Model, batch: Any, encoding: TreeEncoding, training: bool) -> Output:
        """The loss and the task's own metrics."""

    @abc.abstractmethod
    def _answer(self, model: Model, encoding: TreeEncoding) -> Any:
        """Arrays from which `_row` makes one example's prediction."""

    @abc.abstractmethod
    def _row(self, info: Info, example: Example, answer: Any) -> dict[str, Any]: ...

    def _add_parses(self, corpus: Corpus, path: Path | None) -> None:
        if self.method == "parsed":
            pooled = [example for split in corpus.splits.values() for example in split]
            parsed = iter(with_parses(pooled, Path(self.parses or path or "")))
            corpus.splits = {
                n: list(itertools.islice(parsed, len(x))) for n, x in corpus.splits.items()
            }

    def _columns(self, examples: Sequence[Example], info: Info) -> tuple[Info, Info]:
        return {}, label_ids(examples, info["labels"])

    def _choose_trees(self, encoder: Encoder, states: Array, batch: Any) -> Mixture:
        lengths, word, trees = batch["lengths"], jnp.arange(states.shape[1]), encoder.trees
        if self.method in ("sparsemap", "argmax"):
            scores = trees.scorer(states) / encoder.temperature[...]
            if self.method == "sparsemap":
                scores = lax.stop_gradient(scores) if self.frozen_scorer else scores
                return sparsemap(scores, trees.structure, lengths=lengths, solver=trees.solver)
            heads = trees.structure.to_outcome(trees.structure.argmax(scores, lengths))
        elif self.method == "parsed":
            heads = batch["heads"]
        else:
            heads = jnp.minimum(word + (self.method == "left-to-right"), lengths[:, None] - 1)
        heads = jnp.where(word < lengths[:, None], heads, -1)
        return Mixture(jnp.ones((len(heads), 1)), heads[:, None], None, jnp.ones(len(heads), bool))

    def _read_sentences(self, model: Model, batch: Any, keys: Array | None = None) -> TreeEncoding:
        """The result has the leading axes (batch, sentences)."""
        shape, encoder = batch["lengths"].shape, model.encoder
        if keys is not None:
            keys = jax.vmap(lambda key: jax.random.split(key, shape[1]))(keys).ravel()
        names = {"words", "heads", "lengths"} & set(batch)
        flat = {name: batch[name].reshape(-1, *batch[name].shape[2:]) for name in names}
        states = encoder.context(
            self._embed(encoder.words, flat["words"], keys), flat["words"] >= 0
        )
        trees = self._choose_trees(encoder, states, flat)
        roots = encoder.trees.along(trees, states, flat["lengths"]).roots
        # A sentence's trees share one mask, or noise would decide between them.
        roots *= dropout(jnp.ones_like(roots[:, :1]), self.dropout, keys, 2)
        encoding = TreeEncoding(dataclasses.replace(trees, marginals=None), roots)
        return TreeEncoding(*jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), encoding))

    def _output(self, model: Model, batch: Any, keys: Array | None) -> Output:
        encoding = self._read_sentences(model, batch, keys)
        output, trees = self._judge(model, batch, encoding, keys is not None), encoding.trees
        costs = {"decoder_calls": trees.support_size}
        if self.method == "sparsemap":
            costs["trees_over_1_percent"] = jnp.sum(trees.probs > 0.01, axis=-1)
            costs["stopped_early"] = 100 * ~trees.exact
            costs["inexact_gradient"] = 100 * ~jnp.asarray(trees.exact_gradient)
        return Output(output.loss, {**output.metrics, **{k: v.mean(1) for k, v in costs.items()}})

    def _respond(self, model: Model, batch: Any) -> tuple[Any, Mixture]:
        encoding = self._read_sentences(model, batch)
        return self._answer(model, encoding), encoding.trees

    def _ask(self, trained: Trained, query: Any, examples: list[Example]) -> list[Any]:
        """Each example's row of `predict`, and its trees."""
        if not 0 < query.temperature < math.inf:
            raise InputError(f"temperature must be positive, not {query.temperature}.")
        trained.model.encoder.temperature[...] = jnp.float32(query.temperature)
        warn_of_unknown_words(count_words(examples), trained.info)
        found = self._apply(TreeTask._respond, trained.model, trained.info, examples)
        return [
            (self._row(trained.info, example, answer), trees)
            for example, (answer, trees) in zip(examples, found, strict=True)
        ]

    def predict(self, trained: Trained, query: Any) -> Rows:
        examples = query.examples()
        if self.method == "parsed":
            examples = self._parsed(trained, query, examples)
        return [row for row, _ in self._ask(trained, query, examples)]

    def _parsed(self, trained: Trained, query: Any, examples: list[Example]) -> list[Example]:
        if query.parses is None and all(s.heads for example in examples for s in example.sentences):
            return examples
        if (source := query.parses or self.parses or trained.data) is None:
            raise InputError(f"Give --parses: {SOURCES}.")
        return with_parses(examples, Path(source))

    def explain(self, trained: Trained, query: Any) -> list[Section]:
        examples, hint = query.examples(), []
        require_few(len(examples))
        try:
            examples = self._parsed(trained, query, examples)
        except InputError:
            if query.parses or self.method == "parsed":
                raise
            hint = ["To see a parser's tree beside these, give --parses."]
        found, sections = self._ask(trained, query, examples), []
        for example, (row, trees) in zip(examples, found, strict=True):
            said = [
                ", ".join(f"{k}: {_short(v)}" for k, v in row.items() if k not in _ECHOED),
                *hint,
            ]
            for index, sentence in enumerate(example.sentences):
                own = trees.probs[index], trees.outcomes[index], trees.exact[index]
                sections.append(tree_section(sentence.words, own, sentence.heads, said))
        return sections


_ECHOED = ("text", "premise", "hypothesis")


def _short(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def classify(loss: Array, probs: Array, labels: Array) -> Output:
    return Output(loss, {"accuracy": 100.0 * (probs.argmax(-1) == labels)})
