"""A supervised dependency parser, with the SparseMAP loss or the CRF's."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from cvljax._io.storage import Location
from cvljax.data.text import Example, head_numbers
from cvljax.nn import ArcScorer
from cvljax.nn._layers import MLP, dropout
from cvljax.nn._text import BiLSTM, WordVectors
from cvljax.report import Section
from cvljax.report._trees import tree_section
from cvljax.tasks._apply import require_few
from cvljax.tasks._methods import Method, list_methods
from cvljax.tasks._optimizer import make_optimizer
from cvljax.tasks.text._arrays import CLUES, apply_to, parse_columns
from cvljax.tasks.text._data import load_parse
from cvljax.tasks.text._input import Sentences
from cvljax.tasks.text._parse_decoders import CRF, Likely, SparseMAP
from cvljax.tasks.text._text import Info, TextSettings, check_text, embed, word_vectors
from cvljax.tasks.text._valency import read_valency, valency_roles, within_budgets
from cvljax.train import Data, Output, Step, Trained
from cvljax.train._task import Rows, as_path, require_positive

_CLUE_WIDTH, _REACH = 32, 12
# Below every logit, and yet finite, so that the relations keep their order.
_RULED_OUT = -1e4


class _Encoder(nnx.Module):
    def __init__(self, task: "Parse", info: Info, rngs: nnx.Rngs) -> None:
        self.words: WordVectors = word_vectors(task, info, rngs)
        self.clues = nnx.Embed(CLUES, _CLUE_WIDTH, rngs=rngs)
        widths = [info["embedding"] + _CLUE_WIDTH, *[task.hidden] * task.layers]
        self.layers = nnx.data(
            [BiLSTM(a, b // 2, rngs=rngs) for a, b in itertools.pairwise(widths)]
        )


class Parser(nnx.Module):
    def __init__(self, task: "Parse", info: Info, rngs: nnx.Rngs) -> None:
        self.encoder = _Encoder(task, info, rngs)
        self.arcs = ArcScorer(task.hidden, task.hidden, kind="bilinear", reach=_REACH, rngs=rngs)
        self.relations = MLP([2 * task.hidden, task.hidden // 2, len(info["labels"])], rngs=rngs)
        self.roles = valency_roles(task.valency, info["labels"]) if task.valency else ()

    def name_arcs(self, states: Array, heads: Array) -> Array:
        """The logits of each word's relation to its head."""
        above = jnp.take_along_axis(states, jnp.maximum(heads, 0)[..., None], axis=1)
        from_root = heads == jnp.arange(heads.shape[1])
        return self.relations(jnp.dstack([states, jnp.where(from_root[..., None], 0, above)]))

    def name_every_arc(self, states: Array) -> Array:
        """The logits `[sentence, head, modifier, relation]`."""
        # The first layer is linear, so it runs once per word and not once per arc.
        (first, last), none = self.relations.layers, jnp.zeros_like(states)
        own, above = first(jnp.dstack([states, none])), first(jnp.dstack([none, states]))
        above -= first(none[:1, :1].repeat(2, axis=2))
        inner = ~np.eye(states.shape[1], dtype=bool)[None, :, :, None]
        return jnp.asarray(last(jax.nn.relu(own[:, None] + jnp.where(inner, above[:, :, None], 0))))


def _scores(task: "Parse", model: Parser, states: Array) -> Array:
    arcs = model.arcs(states)
    return arcs[..., None] + model.name_every_arc(states) if task.labelled_arcs else arcs


METHODS: dict[str, Method[CRF]] = {
    "sparsemap": Method(
        "The SparseMAP loss, which gives a few trees all the probability.",
        lambda task: SparseMAP(task.labelled_arcs, task.solver_steps),
        ("solver_steps",),
    ),
    "crf": Method(
        "The log-likelihood under a distribution over all trees.",
        lambda task: CRF(task.labelled_arcs),
    ),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parse(TextSettings):
    """Find each word's head and its relation to it, with one word under the root."""

    name: ClassVar[str] = "parse"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {"steps": 30, "eval_every": 15, "hidden": 16, "layers": 1, "buckets": 1},
        "paper": {"steps": 20_000, "eval_every": 1000, "hidden": 250, "learning_rate": 2e-3},
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Sentences, "explain": Sentences}

    steps: int = 1600
    """The number of updates."""
    batch_size: int = 32
    """Sentences per update, over all devices."""
    learning_rate: float = 4e-3
    """The initial learning rate."""
    eval_every: int = 400
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    hidden: int = 128
    """The width of a word's state, with both directions of the LSTM."""
    dropout: float = 0.15
    """On the word vectors and on the states."""
    layers: int = 2
    """The depth of the LSTM."""
    solver_steps: int = 20
    """sparsemap: the most steps of the solver in training, or for any loss over labelled arcs."""
    labelled_arcs: bool = False
    """Choose heads and relations together, in place of a tree first and then its relations."""
    valency: tuple[str, ...] = ()
    """In prediction, a head has at most one of each of these, such as nsubj obj; or obl=2."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text(self)
        require_positive(self, "layers", "solver_steps")
        read_valency(self.valency)

    def load(self, path: Location | None, info: Info | None) -> Data:
        return load_parse(self, as_path(path), info)

    def build(self, info: Info, rngs: nnx.Rngs) -> Parser:
        return Parser(self, info, rngs)

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self)

    def loss(self, model: Any, batch: Any, step: Step) -> Output:
        return _output(self, model, batch, step.keys)

    def evaluate(self, model: Any, batch: Any, step: Step) -> Output:
        return _output(self, model, batch, None)

    def predict(self, trained: Trained, query: Sentences) -> Rows:
        blocks = query.blocks(self)
        parses = best_parses(self, trained, [Example((block.sentence,)) for block in blocks])
        return [
            {
                "text": block.sentence.written,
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
        examples = query.examples(self)
        require_few(len(examples))
        found = apply_to(self, _likely, trained, examples, parse_columns)
        return [
            tree_section(example.sentences[0].words, trees, best, [])
            for example, trees, (best, _) in zip(
                examples, found, best_parses(self, trained, examples), strict=True
            )
        ]


def word_states(
    task: Parse, model: Parser, batch: Any, keys: Array | None = None
) -> tuple[Array, Any]:
    """Each word's state, and the batch without its axis of one sentence."""
    batch = {name: column[:, 0] for name, column in batch.items()}
    clues = model.encoder.clues(jnp.maximum(batch["clues"], 0)).sum(axis=2)
    x = jnp.dstack([embed(task, model.encoder.words, batch["words"], keys), clues])
    for stream, layer in enumerate(model.encoder.layers, 2):
        x = dropout(layer(x, batch["words"] >= 0), task.dropout, keys, stream)
    return x, batch


def _output(task: Parse, model: Parser, batch: Any, keys: Array | None) -> Output:
    states, batch = word_states(task, model, batch, keys)
    gold, relations, lengths = batch["heads"], batch["relations"], batch["lengths"]
    scores, logits = _scores(task, model, states), model.name_arcs(states, gold)
    # A relation that training never met has no loss of its own, and counts as the model's.
    known = jnp.where(relations >= 0, relations, logits.argmax(-1))
    tree = jnp.stack([gold, known], axis=-1) if task.labelled_arcs else gold
    loss, metrics = METHODS[task.method].make(task).loss(scores, tree, lengths, keys is not None)
    if not task.labelled_arcs:
        naming = optax.softmax_cross_entropy_with_integer_labels(logits, known)
        loss += jnp.sum(naming, axis=1, where=relations >= 0)
    if keys is None:
        heads, logits = _decode(task, model, states, scores, lengths)
        attached = (heads == gold) & (gold >= 0)
        labelled = attached & (logits.argmax(-1) == relations)
        for name, right in {"accuracy": attached, "labelled_accuracy": labelled}.items():
            metrics[name] = 100 * right.sum(axis=1) / lengths, lengths
    return Output(loss, metrics)


def _decode(
    task: Parse, model: Parser, states: Array, scores: Array, lengths: Array
) -> tuple[Array, Array]:
    """Each word's head, and the logits of its relation."""
    if not task.valency:
        tree = METHODS[task.method].make(task).best(scores, lengths)
        heads = tree[..., 0] if task.labelled_arcs else tree
        return heads, model.name_arcs(states, heads)
    if not task.labelled_arcs:
        scores = scores[..., None] + jax.nn.log_softmax(model.name_every_arc(states))
    roles, most = np.array(model.roles), tuple(read_valency(task.valency).values())
    by_role = [scores[..., roles == role].max(-1) for role in range(len(most) + 1)]
    heads, chosen = jnp.unstack(within_budgets(jnp.stack(by_role, -1), lengths, most), axis=-1)
    return heads, model.name_arcs(states, heads) + _RULED_OUT * (chosen[..., None] != roles)


def _best(task: Parse, model: Parser, batch: Any) -> tuple[Array, Array]:
    states, batch = word_states(task, model, batch)
    return _decode(task, model, states, _scores(task, model, states), batch["lengths"])


def _likely(task: Parse, model: Parser, batch: Any) -> Likely:
    states, batch = word_states(task, model, batch)
    return METHODS[task.method].make(task).likely(_scores(task, model, states), batch["lengths"])


def best_parses(
    task: Parse, trained: Trained, examples: Sequence[Example]
) -> list[tuple[Any, Any]]:
    """Each sentence's heads and relations."""
    found = apply_to(task, _best, trained, examples, parse_columns)
    parses = []
    for example, (heads, logits) in zip(examples, found, strict=True):
        heads = tuple(heads[: example.length].tolist())
        parses.append((heads, name_relations(heads, logits, trained.info)))
    return parses


def name_relations(heads: Sequence[int], logits: Any, info: Info) -> list[str]:
    """Each word's likeliest relation among those that its arc may have.

    Universal Dependencies gives `root` to the root's arc, and to no other. In a treebank without
    that relation, each kind of arc takes those that it had in training.
    """
    labels = info["labels"]
    root: Any = [label for label in labels if label.lower() == "root"]
    inner: Any = [label for label in labels if label not in root]
    if not root:
        root, inner = info.get("root_labels", labels), info.get("inner_labels", labels)
    names = []
    for word, head in enumerate(heads):
        scores = dict(zip(labels, logits[word].tolist(), strict=True))
        names.append(max(root if head == word else inner, key=scores.__getitem__, default="dep"))
    return names
