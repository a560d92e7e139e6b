"""Means and spreads over seeds, and the tables that show them."""

import itertools
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax.report._glossary import is_percent, legend


def summarize(runs: Iterable[str | os.PathLike[str]]) -> dict[str, Any]:
    """Each method's results over its seeds, from finished runs of one task.

    Returns:
        `{"task", "methods": {method: {"seeds", "steps", "metrics": {split: {metric: {"mean",
        "std", "values"}}}}}}`. `std` is the sample standard deviation, and `None` for one seed.
        A method also has its first run's `counts`, and `choose_weights` unless that is "best".
    """
    return summarize_results([RunFolder(Path(run)).result() for run in runs])


def summarize_results(results: list[dict[str, Any]]) -> dict[str, Any]:
    tasks = {result["task"] for result in results}
    if len(tasks) != 1:
        raise InputError(f"A summary needs runs of one task, not of {sorted(tasks)}.")
    methods = {}
    for method in dict.fromkeys(result["method"] for result in results):
        group = [result for result in results if result["method"] == method]
        seeds = [result["seed"] for result in group]
        if len(set(seeds)) < len(seeds) or len({result["steps"] for result in group}) > 1:
            raise InputError(f"The runs of {method} must have equal steps and different seeds.")
        metrics = {
            split: {
                name: _spread([result["metrics"].get(split, {}).get(name) for result in group])
                for name in values
            }
            for split, values in group[0]["metrics"].items()
        }
        methods[method] = {"seeds": seeds, "steps": group[0]["steps"], "metrics": metrics}
        if group[0].get("choose_weights", "best") != "best":
            methods[method]["choose_weights"] = group[0]["choose_weights"]
        if "counts" in group[0]:
            methods[method]["counts"] = group[0]["counts"]
    return {"task": tasks.pop(), "methods": methods}


def _spread(values: list[Any]) -> dict[str, Any]:
    known = all(value is not None and not math.isnan(value) for value in values)
    return {
        "mean": statistics.fmean(values) if known else None,
        "std": statistics.stdev(values) if known and len(values) > 1 else None,
        "values": values,
    }


def seconds_per_step(log: list[dict[str, Any]]) -> float | None:
    """The mean between training rows, which leaves out compiling and validation."""
    spans = [
        (b["seconds"] - a["seconds"], b["step"] - a["step"])
        for a, b in itertools.pairwise(log)
        if b["split"] == "train" and b["step"] > a["step"]
    ]
    return sum(s for s, _ in spans) / sum(n for _, n in spans) if spans else None


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    """What follows a line break in a cell is an aside, such as an interval."""
    legend: Mapping[str, str] = {}
    """What its columns mean."""


def number(value: float, name: str = "") -> str:
    """The one format: a percentage has one decimal, and any other figure three."""
    return f"{value:z,.{1 if is_percent(name) else 3}f}"


def as_table(title: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    def cell(value: Any, name: str) -> str:
        if isinstance(value, float):
            return number(value, "accuracy" if "percent" in title else name)
        if isinstance(value, list):
            return ", ".join(cell(item, name) for item in value)
        return "" if value is None else str(value)

    cells = [[cell(value, name) for name, value in row.items()] for row in rows]
    return Table(title, list(rows[0]), cells, legend(rows[0]))


def figure_text(figure: dict[str, Any] | None, name: str = "") -> str:
    if figure is None:
        return ""
    if figure["mean"] is None:
        return "not finite"
    spread = "" if figure["std"] is None else f" ± {number(figure['std'], name)}"
    return number(figure["mean"], name) + spread


def tables(summary: dict[str, Any]) -> list[Table]:
    """For one method, a table of metrics by split; for several, one per metric."""
    methods = summary["methods"]
    scored = [each["metrics"] for each in methods.values()]
    splits = list(dict.fromkeys(split for metrics in scored for split in metrics))
    found = {name for metrics in scored for split in metrics.values() for name in split}
    names = sorted(found, key=lambda name: (name == "loss", name))

    def cell(method: dict[str, Any], split: str, name: str) -> str:
        text = figure_text(method["metrics"].get(split, {}).get(name), name)
        count = method.get("counts", {}).get(split, {}).get(name)
        return text if not text or count is None else f"{text}\nn = {count:,}"

    def row(label: str, method: str, name: str) -> list[str]:
        return [label, *(cell(methods[method], split, name) for split in splits)]

    counts = {k: x for each in methods.values() for k, x in each.get("counts", {}).items()}
    sizes = [f"{counts[split]['examples']:,}" if split in counts else "" for split in splits]
    last = [["examples", *sizes]] * bool(counts)
    if len(methods) == 1:
        (method,) = methods
        return [Table(method, ["metric", *splits], [*(row(n, method, n) for n in names), *last])]
    return [Table(n, ["method", *splits], [*(row(m, m, n) for m in methods), *last]) for n in names]


_WEIGHTS = {
    "best": "the weights that did best on val",
    "last": "the last weights",
    "worst-group": "the weights whose worst group did best on val",
}


def caption(summary: dict[str, Any]) -> str:
    counts = sorted({len(method["seeds"]) for method in summary["methods"].values()})
    chosen: dict[str, list[str]] = {}
    for name, method in summary["methods"].items():
        chosen.setdefault(_WEIGHTS[method.get("choose_weights", "best")], []).append(name)
    parts = (way + f" for {', '.join(names)}" * (len(chosen) > 1) for way, names in chosen.items())
    weights = f"Scored with {'; '.join(parts)}."
    if counts == [1]:
        return f"One seed, so no spread. {weights}"
    return f"Mean ± standard deviation over {' or '.join(map(str, counts))} seeds. {weights}"
