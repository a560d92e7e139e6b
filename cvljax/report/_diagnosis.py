"""The result of `cvljax.latent.diagnose`, as a table and as a plot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from cvljax.report._plots import pen, styled
from cvljax.report._summary import Table
from cvljax.report._text import print_tables

_HEADER = ["method", "against", "bias", "noise alone", "biased", "variance", "calls", "ms"]


def print_diagnosis(diagnoses: Sequence[Any]) -> None:
    """Print one row per estimator on standard output."""
    rows = [
        [
            each.method,
            each.reference,
            f"{each.bias:.2g}",
            f"{each.standard_error:.2g}",
            {True: "yes", False: "no", None: "too few draws"}[each.biased],
            f"{each.variance:.3g}",
            f"{each.calls:.4g}",
            f"{1000 * each.seconds:.3g}",
        ]
        for each in diagnoses
    ]
    note = "Bias and variance are relative to the exact gradient of the method in `against`."
    print_tables([Table("Gradients", _HEADER, rows)], note)


def plot_diagnosis(diagnoses: Sequence[Any]) -> Figure:
    """Each estimator's bias, variance and time, side by side. `.savefig(path)` stores it."""
    if not diagnoses:
        raise ValueError("diagnoses is empty.")
    places = np.arange(len(diagnoses))
    colours = [pen(int(bool(each.biased)))["color"] for each in diagnoses]
    panels = {
        "Relative bias\n(orange: real; tick: noise alone)": [each.bias for each in diagnoses],
        "Relative variance": [each.variance for each in diagnoses],
        "Milliseconds per gradient": [1000 * each.seconds for each in diagnoses],
    }
    with styled():
        figure = Figure(figsize=(8.5, 1.1 + 0.27 * len(diagnoses)), layout="constrained")
        plots = figure.subplots(1, 3, sharey=True)
        for axes, (title, values) in zip(plots, panels.items(), strict=True):
            bars = axes.barh(places, values, color=colours if axes is plots[0] else "#8894a4")
            axes.bar_label(bars, [f"{v:.3g}" if v > 1e-4 else "0" for v in values], padding=4)
            positive = [v for v in values if 1e-4 < v < np.inf] or [1]
            if max(positive) > 30 * min(positive):
                axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(min(positive))))
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter(NullFormatter())
            axes.margins(x=0.22)
            axes.set_title(title, fontsize=9)
        noise = [each.standard_error or np.nan for each in diagnoses]
        plots[0].plot(noise, places, "k|", markersize=9)
        plots[0].set_yticks(places, [each.method for each in diagnoses])
        plots[0].invert_yaxis()
    return figure
