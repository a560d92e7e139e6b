"""The parser under SparseMAP and the CRF, and with labelled arcs and a valency budget."""

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from matplotlib.figure import Figure

import cvljax
from cvljax import train
from cvljax._io.run_folder import RunFolder
from cvljax.data.text import TREEBANK
from cvljax.report._plots import pen, save, styled
from cvljax.structures import DependencyTree
from cvljax.tasks import Parse
from cvljax.tasks.text._arrays import apply_to, parse_columns
from cvljax.tasks.text._data import make_splits, read
from cvljax.tasks.text._parse import best_parses, word_states
from cvljax.tasks.text._valency import valency_roles
from cvljax.train._config import stored_task
from experiments import _table
from experiments._results import RESULTS

TREES = DependencyTree(single_root=True)
CORE = ("nsubj", "obj")
EDGES = (1, 3, 6, 10, 15, 20, 25, 30, 40, 257)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_table.Options):
    glove: Path
    """The word vectors."""


def _measure(task: Parse, model: Any, batch: Any) -> dict[str, jax.Array]:
    states, batch = word_states(task, model, batch)
    scores, lengths, found = model.arcs(states), batch["lengths"], {}
    if task.method == "crf":
        marginals = TREES.marginals(scores, lengths)
        entropy = TREES.entropy(scores, lengths)
    else:
        trees = cvljax.sparsemap(scores, TREES, lengths=lengths)
        marginals, entropy = trees.marginals, jax.scipy.special.entr(trees.probs).sum(axis=1)
        found["trees"] = trees.support_size
    heads = jnp.sum(marginals > 0.001, axis=(1, 2)) / lengths
    return {**found, "words": lengths, "effective trees": jnp.exp(entropy), "heads per word": heads}


def _opened(run: RunFolder) -> tuple[Parse, train.Trained, list[Any]]:
    task, info = stored_task(Parse, run), run.info()
    corpus = read(task, Path(run.config()["data"]["path"]), info, TREEBANK)
    make_splits(task, corpus)
    return task, train.Trained(train.load_model(Parse, run.path), info, None), corpus.splits["test"]


def _figures(parses: list[Any], gold: list[Any]) -> dict[str, float]:
    """Attachment scores, and the sentences with two subjects or objects of a head; in percent."""

    def doubles(heads: Any, relations: Any) -> bool:
        arcs = collections.Counter(zip(heads, (x.split(":")[0] for x in relations), strict=True))
        return any(count > 1 and name in CORE for (_, name), count in arcs.items())

    heads, relations = (
        np.concatenate([x[i] for x in parses]) == np.concatenate([x[i] for x in gold])
        for i in range(2)
    )
    found = heads, heads & relations, [doubles(*parse) for parse in parses]
    names = "unlabelled", "labelled", "doubled"
    return {name: 100 * float(np.mean(x)) for name, x in zip(names, found, strict=True)}


def valency(runs: list[RunFolder]) -> dict[str, Any]:
    """Each seed's test scores from the same weights, without the budgets and with them."""
    found: dict[str, Any] = {"free": [], "valency": []}
    for run in runs:
        task, trained, examples = _opened(run)
        gold = [(x.sentences[0].heads, x.sentences[0].relations) for x in examples]
        trained.model.roles = valency_roles(CORE, trained.info["labels"])
        for name, own in {"free": task, "valency": dataclasses.replace(task, valency=CORE)}.items():
            found[name].append(_figures(best_parses(own, trained, examples), gold))
    return {**found, "gold": _figures(gold, gold)}


def ambiguity(runs: list[RunFolder]) -> dict[str, Any]:
    """Quartiles over the test sentences of each range of lengths, for the first seed."""
    task, trained, examples = _opened(runs[0])
    found = apply_to(task, _measure, trained, examples, parse_columns)
    columns = {name: np.array([row[name] for row in found], float) for name in found[0]}
    ranges = np.digitize(columns["words"], EDGES)
    quartiles = {
        name: [
            np.percentile(x[ranges == r], (25, 50, 75)).round(2).tolist() for r in np.unique(ranges)
        ]
        for name, x in columns.items()
    }
    return {"ambiguity": quartiles}


@styled()
def plot(rows: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7.8, 3.1), layout="constrained")
    trees, heads = figure.subplots(1, 2)
    for index, (method, row) in enumerate(x for x in rows.items() if "ambiguity" in x[1]):
        lines = {name: np.array(x) for name, x in row["ambiguity"].items()}
        words = lines.pop("words")[:, 1]
        for name, quartiles in lines.items():
            axes, (low, middle, high) = heads if "heads" in name else trees, quartiles.T
            style = {**pen(index), "linestyle": "--" if name == "effective trees" else "-"}
            label = {"trees": "support", "effective trees": "exp(entropy)"}.get(name)
            axes.plot(words, middle, label=f"{method}: {label}" if label else method, **style)
            axes.fill_between(words, low, high, color=style["color"], alpha=0.12, linewidth=0)
    trees.set(yscale="log", ylabel="trees per sentence")
    trees.yaxis.set_major_formatter("{x:g}")
    heads.set(ylabel="heads per word with over 0.1%")
    for axes in (trees, heads):
        axes.set_xlabel("words in the sentence")
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize=8)
    save(figure, path)
    print(f"Wrote {path}")


def main(options: Options) -> None:
    def row(more: Any, **settings: Any) -> _table.Row:
        task = Parse.from_preset(options.preset, glove=options.glove, **settings)
        return _table.Row(task, _table.rates(task.learning_rate), more)

    rows = {method: row(ambiguity, method=method) for method in Parse.methods}
    rows["labelled"] = row(valency, method="crf", labelled_arcs=True)
    _table.run_table("parse", rows, options)
    name = f"parse-{options.preset}"
    plot(json.loads((RESULTS / f"{name}.json").read_text()), options.out / name / "ambiguity.svg")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
