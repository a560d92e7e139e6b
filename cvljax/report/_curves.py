"""Learning curves as SVG."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cvljax.report._plots import Picture, embed, pen, styled

Log = list[dict[str, Any]]
Line = NDArray[np.float64]
"""Rows of x, y and the band's two edges."""

_NOT_METRICS = ("step", "split", "seconds")
_SPENT = "calls so far"


def curves(logs: dict[str, list[Log]]) -> list[Picture]:
    """One plot per split and metric, from each method's logs, one log per seed."""
    rows = [row for seeds in logs.values() for log in seeds for row in log]
    found = dict.fromkeys(
        (r["split"], name) for r in rows for name in r if name not in _NOT_METRICS
    )
    return [
        _metric(logs, split, name)
        for split, name in sorted(found, key=lambda pair: pair[0] != "val")
        if not (name.endswith(("_p10", "_p90")) and (split, f"{name[:-4]}_median") in found)
    ]


def cost_curves(logs: dict[str, list[Log]]) -> list[Picture]:
    """The validation accuracy, or else the loss, against decoder calls and against time."""
    names = {name for seeds in logs.values() for log in seeds for row in log for name in row}
    if "decoder_calls" not in names:
        return []
    name = "accuracy" if "accuracy" in names else "loss"
    counted = {method: [list(_with_calls(log)) for log in seeds] for method, seeds in logs.items()}
    axes = {
        "decoder calls": (_SPENT, "calls per example, summed over the steps"),
        "wall time": ("seconds", "seconds, with compiling and validation"),
    }
    return [
        _plot(f"val {name} against {title}", counted, _spread("val", x, name), label, log_x=True)
        for title, (x, label) in axes.items()
    ]


def _with_calls(log: Log) -> Iterator[dict[str, Any]]:
    """The rows, where a validation also has the calls that training has made."""
    spent, step, latest = 0.0, 0, 0.0
    for row in log:
        if row["split"] == "train":
            latest = row.get("decoder_calls") or 0.0
            spent, step = spent + latest * (row["step"] - step), row["step"]
        yield {**row, _SPENT: spent + latest * (row["step"] - step) or None}


def _metric(logs: dict[str, list[Log]], split: str, name: str) -> Picture:
    stem = name.removesuffix("_median")
    if stem == name:
        return _plot(f"{split} {name}", logs, _spread(split, "step", name), "step")

    def deciles(seeds: list[Log]) -> Line:
        groups = _by_step(seeds, split, "step", name, f"{stem}_p10", f"{stem}_p90")
        return np.array([np.mean(group, axis=0) for group in groups])

    return _plot(f"{split} {stem}: median, first to ninth decile", logs, deciles, "step", True)


def _by_step(seeds: list[Log], split: str, *names: str) -> list[NDArray[np.float64]]:
    """For each step, the named values of the seeds that have them all."""
    groups: dict[int, list[list[Any]]] = {}
    for row in (row for log in seeds for row in log if row["split"] == split):
        if None not in (values := [row.get(name) for name in names]):
            groups.setdefault(row["step"], []).append(values)
    return [np.array(groups[step], np.float64) for step in sorted(groups)]


def _spread(split: str, x: str, y: str) -> Callable[[list[Log]], Line]:
    def line(seeds: list[Log]) -> Line:
        groups = _by_step(seeds, split, x, y)
        return np.array([(*g.mean(axis=0), g[:, 1].min(), g[:, 1].max()) for g in groups])

    return line


def _plot(
    title: str,
    logs: dict[str, list[Log]],
    line: Callable[[list[Log]], Line],
    label: str,
    log_y: bool = False,
    *,
    log_x: bool = False,
) -> Picture:
    # Many methods would hide their own curves behind a legend.
    beside = len(logs) > 4
    with styled():
        figure = Figure(figsize=(4.9 if beside else 3.6, 2.5))
        axes = figure.add_axes((0.11, 0.17, 0.6, 0.78) if beside else (0.15, 0.17, 0.81, 0.78))
        for index, (method, seeds) in enumerate(logs.items()):
            if len(points := line(seeds)):
                x, y, low, high = points.T
                style = pen(index)
                axes.plot(x, y, label=method, marker="." if len(x) < 20 else "", **style)
                axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
        axes.locator_params(nbins=5)
        # A logarithmic axis needs positive values, and a range that is worth it.
        if log_x and 0 < 20 * axes.dataLim.x0 < axes.dataLim.x1:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:,.0f}")
        if log_y and 0 < 20 * axes.dataLim.y0 < axes.dataLim.y1:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(label)
        axes.grid(alpha=0.25)
        if len(logs) > 1 and axes.lines:
            place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside else {}
            axes.legend(frameon=False, fontsize=8, **place)
        return embed(title, figure)
