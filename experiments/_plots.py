"""The counterfactual experiments' figures, from rows of their JSON."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cvljax.report._plots import pen, save, styled
from experiments._rows import Rows


def _accuracy(rows: list[dict[str, Any]], split: str) -> tuple[list[float], list[float]]:
    figures = [row["metrics"][split]["accuracy"] for row in rows]
    return [each["mean"] for each in figures], [each["std"] or 0 for each in figures]


def _by_method(rows: Rows) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows.values():
        groups.setdefault(row["settings"]["method"], []).append(row)
    return groups


def _panels(titles: list[str]) -> list[Axes]:
    figure = Figure(figsize=(3.9 * len(titles), 3.1), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set_ylabel(title)
        axes.grid(alpha=0.25)
    return panels


def _finish(panels: list[Axes], label: str, path: Path) -> None:
    for axes in panels:
        axes.set_xlabel(label)
    panels[0].legend(frameon=False, fontsize=8)
    save(panels[0].figure, path)
    print(f"Wrote {path}")


def _splits(rows: Rows) -> list[str]:
    return [s for s in ("test", "balanced") if s in next(iter(rows.values()))["metrics"]]


@styled()
def curve(rows: Rows, path: Path) -> None:
    """A hollow mark has the preset's own number of updates, and so less compute."""
    panels = _panels([f"{split} accuracy, %" for split in _splits(rows)])
    for axes, split in zip(panels, _splits(rows), strict=True):
        for index, (method, own) in enumerate(_by_method(rows).items()):
            for equal in (True, False):
                some = [row for row in own if ("steps" in row["settings"]) == equal]
                (x, dx), (y, dy) = _accuracy(some, "val"), _accuracy(some, split)
                style = {"label": method} if equal else {"markerfacecolor": "white"}
                axes.errorbar(x, y, dy, dx, marker="o", ms=4, elinewidth=0.5, **pen(index), **style)
    _finish(panels, "in-distribution (val) accuracy, %", path)


@styled()
def fraction(rows: Rows, path: Path) -> None:
    panels = _panels(["val accuracy, %", "test accuracy, %"])
    for axes, split in zip(panels, ("val", "test"), strict=True):
        for index, (method, own) in enumerate(_by_method(rows).items()):
            shares = [row["settings"].get("fraction", 1) for row in own]
            axes.errorbar(shares, *_accuracy(own, split), label=method, marker=".", **pen(index))
    _finish(panels, "share of the training data", path)


@styled()
def training(rows: Rows, path: Path) -> None:
    panels = _panels(["variance of the loss in a batch", "mean u"])
    for index, (label, row) in enumerate(rows.items()):
        log = row["training"]
        panels[0].plot(log["step"], log["loss_variance"], label=label, **pen(index))
        if u := log.get("u_image") or log.get("u_question"):
            panels[1].plot(log["step"], u, **pen(index))
    _finish(panels, "step", path)


@styled()
def variance(rows: Rows, path: Path) -> None:
    panels = _panels(["variance of the loss", "variance of the reweighted loss", "mean u"])
    for index, (label, row) in enumerate(rows.items()):
        log = {"loss_variance_ordinary": row["training"]["loss_variance"], **row["training"]}
        names = ("loss_variance_ordinary", "loss_variance_reweighted", "u_image")
        for axes, name in zip(panels, names, strict=True):
            if name in log:
                axes.plot(log["step"], log[name], label=label, **pen(index))
    _finish(panels, "step", path)


VQA = {"curve": curve, "fraction": fraction, "modalities": training}
