"""Learning curves as SVG."""

import base64
import io
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

Log = list[dict[str, Any]]

_NOT_METRICS = ("step", "split", "seconds")
# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,
}


class Curve(NamedTuple):
    title: str
    address: str
    """A data: URL."""


def curves(logs: dict[str, list[Log]]) -> list[Curve]:
    """One plot per split and metric, from each method's logs, one log per seed."""
    rows = [row for seeds in logs.values() for log in seeds for row in log]
    found = dict.fromkeys(
        (r["split"], name) for r in rows for name in r if name not in _NOT_METRICS
    )
    with matplotlib.rc_context(_STYLE):
        return [_plot(logs, *pair) for pair in sorted(found, key=lambda pair: pair[0] != "val")]


def _plot(logs: dict[str, list[Log]], split: str, name: str) -> Curve:
    figure = Figure(figsize=(3.6, 2.5))
    axes = figure.add_axes((0.15, 0.17, 0.81, 0.78))
    for index, (method, seeds) in enumerate(logs.items()):
        by_step: dict[int, list[float]] = {}
        for row in (row for log in seeds for row in log):
            if row["split"] == split and row.get(name) is not None:
                by_step.setdefault(row["step"], []).append(row[name])
        if not by_step:
            continue
        steps, colour = sorted(by_step), _COLOURS[index % len(_COLOURS)]
        values = [by_step[step] for step in steps]
        mean, low, high = np.array([(np.mean(v), min(v), max(v)) for v in values]).T
        axes.plot(steps, mean, color=colour, label=method, marker="." if len(steps) < 20 else "")
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel("step")
    axes.locator_params(nbins=5)
    axes.grid(alpha=0.25)
    if len(logs) > 1 and axes.lines:
        axes.legend(frameon=False, fontsize=8)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return Curve(f"{split} {name}", f"data:image/svg+xml;base64,{encoded}")
