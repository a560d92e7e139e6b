"""What the TreeLSTM tasks share: the encoder, and the ways to choose its trees."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cvljax._core.mixture import Mixture
from cvljax._io.errors import InputError
from cvljax.data.text import Example, count_words
from cvljax.nn import ArcScorer, LatentTreeEncoder, TreeEncoding
from cvljax.nn._layers import dropout
from cvljax.nn._text import BiLSTM, Constant
from cvljax.report import Section
from cvljax.report._trees import tree_section
from cvljax.solvers import ActiveSet, sparsemap
from cvljax.tasks._apply import require_few, warn_of_unknown_words
from cvljax.tasks._data_settings import TableSettings
from cvljax.tasks._methods import Method
from cvljax.tasks.text._arrays import apply_to, label_columns
from cvljax.tasks.text._input import Sentences
from cvljax.tasks.text._text import Info, TextSettings, check_text, embed, word_vectors
from cvljax.tasks.text._tree_data import SOURCES, with_parses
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
class TreeSettings(TextSettings, TableSettings):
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


def check_tree(task: TreeSettings) -> None:
    check_text(task)
    require_positive(task, "solver_steps")
    require_range(task, 0, math.inf, "reach")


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
    def __init__(self, task: TreeSettings, info: Info, rngs: nnx.Rngs) -> None:
        width, steps = task.hidden, task.solver_steps
        self.words = word_vectors(task, info, rngs)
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


class Reader(NamedTuple):
    """What one task makes of the encoded sentences."""

    judge: Callable[[Model, Any, TreeEncoding, bool], Output]
    """The loss and the task's own metrics for a batch, in training or not."""
    answer: Callable[[Model, TreeEncoding], Any]
    """Arrays from which `row` makes one example's prediction."""
    row: Callable[[Info, Example, Any], dict[str, Any]]


Chooser = Callable[[Encoder, Array, Any], Mixture]
"""From the encoder, the words' states and the batch to each sentence's trees."""


def _arc_scores(encoder: Encoder, states: Array) -> Array:
    return encoder.trees.scorer(states) / encoder.temperature[...]


def _sparse_trees(frozen: bool, encoder: Encoder, states: Array, batch: Any) -> Mixture:
    scores, trees = _arc_scores(encoder, states), encoder.trees
    scores = lax.stop_gradient(scores) if frozen else scores
    return sparsemap(scores, trees.structure, lengths=batch["lengths"], solver=trees.solver)


def _only_tree(heads: Array, lengths: Array) -> Mixture:
    heads = jnp.where(jnp.arange(heads.shape[1]) < lengths[:, None], heads, -1)
    return Mixture(jnp.ones((len(heads), 1)), heads[:, None], None, jnp.ones(len(heads), bool))


def _best_tree(encoder: Encoder, states: Array, batch: Any) -> Mixture:
    structure, lengths = encoder.trees.structure, batch["lengths"]
    best = structure.argmax(_arc_scores(encoder, states), lengths)
    return _only_tree(structure.to_outcome(best), lengths)


def _head_at(offset: int, encoder: Encoder, states: Array, batch: Any) -> Mixture:
    lengths = batch["lengths"]
    heads = jnp.minimum(jnp.arange(states.shape[1]) + offset, lengths[:, None] - 1)
    return _only_tree(heads, lengths)


def _given_tree(encoder: Encoder, states: Array, batch: Any) -> Mixture:
    return _only_tree(batch["heads"], batch["lengths"])


METHODS: dict[str, Method[Chooser]] = {
    "sparsemap": Method(
        "Sum over a few latent trees, learned from the task's loss alone.",
        lambda task: functools.partial(_sparse_trees, task.frozen_scorer),
        ("scorer", "reach", "frozen_scorer", "solver_steps"),
    ),
    "argmax": Method(
        "Use the scorer's best tree. No gradient reaches the scorer.",
        lambda task: _best_tree,
        ("scorer", "reach"),
    ),
    "left-to-right": Method(
        "Make each word's head the next word, which gives an LSTM.",
        lambda task: functools.partial(_head_at, 1),
    ),
    "flat": Method("Hang every word from the root.", lambda task: functools.partial(_head_at, 0)),
    "parsed": Method("Use the trees of --parses.", lambda task: _given_tree, ("parses",)),
}


def read_sentences(
    task: TreeSettings, model: Model, batch: Any, keys: Array | None = None
) -> TreeEncoding:
    """The result has the leading axes (batch, sentences)."""
    shape, encoder = batch["lengths"].shape, model.encoder
    if keys is not None:
        keys = jax.vmap(lambda key: jax.random.split(key, shape[1]))(keys).ravel()
    names = {"words", "heads", "lengths"} & set(batch)
    flat = {name: batch[name].reshape(-1, *batch[name].shape[2:]) for name in names}
    states = encoder.context(embed(task, encoder.words, flat["words"], keys), flat["words"] >= 0)
    trees = METHODS[task.method].make(task)(encoder, states, flat)
    roots = encoder.trees.along(trees, states, flat["lengths"]).roots
    # A sentence's trees share one mask, or noise would decide between them.
    roots *= dropout(jnp.ones_like(roots[:, :1]), task.dropout, keys, 2)
    encoding = TreeEncoding(dataclasses.replace(trees, marginals=None), roots)
    return TreeEncoding(*jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), encoding))


def tree_output(
    task: TreeSettings, reader: Reader, model: Model, batch: Any, keys: Array | None
) -> Output:
    encoding = read_sentences(task, model, batch, keys)
    output, trees = reader.judge(model, batch, encoding, keys is not None), encoding.trees
    costs = {"decoder_calls": trees.support_size}
    if task.method == "sparsemap":
        costs["trees_over_1_percent"] = jnp.sum(trees.probs > 0.01, axis=-1)
        costs["stopped_early"] = 100 * ~trees.exact
        costs["inexact_gradient"] = 100 * ~jnp.asarray(trees.exact_gradient)
    return Output(output.loss, {**output.metrics, **{k: v.mean(1) for k, v in costs.items()}})


@functools.cache
def _responder(reader: Reader) -> Callable[[Any, Model, Any], tuple[Any, Mixture]]:
    """One function per task, since a new one would be compiled again."""

    def respond(task: TreeSettings, model: Model, batch: Any) -> tuple[Any, Mixture]:
        encoding = read_sentences(task, model, batch)
        return reader.answer(model, encoding), encoding.trees

    return respond


def _ask(
    task: TreeSettings, reader: Reader, trained: Trained, query: Any, examples: list[Example]
) -> list[Any]:
    """Each example's row of `predict`, and its trees."""
    if not 0 < query.temperature < math.inf:
        raise InputError(f"temperature must be positive, not {query.temperature}.")
    trained.model.encoder.temperature[...] = jnp.float32(query.temperature)
    warn_of_unknown_words(count_words(examples), trained.info)
    return ask(task, reader, trained, examples)


def ask(task: TreeSettings, reader: Reader, trained: Trained, examples: list[Example]) -> list[Any]:
    found = apply_to(task, _responder(reader), trained, examples, label_columns)
    return [
        (reader.row(trained.info, example, answer), trees)
        for example, (answer, trees) in zip(examples, found, strict=True)
    ]


def _parsed(
    task: TreeSettings, trained: Trained, query: Any, examples: list[Example]
) -> list[Example]:
    if query.parses is None and all(s.heads for example in examples for s in example.sentences):
        return examples
    if (source := query.parses or task.parses or trained.data) is None:
        raise InputError(f"Give --parses: {SOURCES}.")
    return with_parses(examples, Path(source))


def predict(task: TreeSettings, reader: Reader, trained: Trained, query: Any) -> Rows:
    examples = query.examples(task)
    if task.method == "parsed":
        examples = _parsed(task, trained, query, examples)
    return [row for row, _ in _ask(task, reader, trained, query, examples)]


def explain(task: TreeSettings, reader: Reader, trained: Trained, query: Any) -> list[Section]:
    examples, hint = query.examples(task), []
    require_few(len(examples))
    try:
        examples = _parsed(task, trained, query, examples)
    except InputError:
        if query.parses or task.method == "parsed":
            raise
        hint = ["To see a parser's tree beside these, give --parses."]
    found, sections = _ask(task, reader, trained, query, examples), []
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
