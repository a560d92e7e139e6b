"""Pictures of sparse distributions: the simplex, an alignment and the sizes of supports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from cvljax.report._plots import canvas, pen

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])


def _named(values: ArrayLike | Mapping[str, ArrayLike]) -> dict[str, Any]:
    groups = values if isinstance(values, Mapping) else {"": values}
    return {name: np.asarray(each, float) for name, each in groups.items()}


def plot_simplex(
    probs: ArrayLike | Mapping[str, ArrayLike],
    classes: Sequence[str] = ("0", "1", "2"),
    *,
    ax: Axes | None = None,
) -> Figure:
    """Distributions over three classes, as points in a triangle. Sparse ones are on its edges.

    Args:
        probs: Shape `(..., 3)`, or several such arrays by name.
        classes: The names of the corners.
        ax: Where to draw; by default in a new figure.
    """
    groups = _named(probs)
    if len(classes) != 3 or any(each.shape[-1:] != (3,) for each in groups.values()):
        raise ValueError("probs must have shape (..., 3), and classes must name those three.")
    with canvas(ax, (3.2, 3)) as (figure, axes):
        axes.fill(*_CORNERS.T, facecolor="#f1f3f6", edgecolor="#8894a4")
        for name, corner, shift in zip(classes, _CORNERS, (-0.09, -0.09, 0.07), strict=True):
            axes.text(corner[0], corner[1] + shift, name, ha="center", va="center")
        for index, (name, each) in enumerate(groups.items()):
            x, y = (each.reshape(-1, 3) @ _CORNERS).T
            size = 40 if len(x) < 20 else 9
            axes.scatter(x, y, s=size, color=pen(index)["color"], label=name, zorder=2)
        if any(groups):
            axes.legend(loc="upper left", frameon=False, handletextpad=0, borderaxespad=0)
        axes.set(aspect="equal", xlim=(-0.15, 1.15), ylim=(-0.15, 1))
        axes.set_axis_off()
    return figure


def plot_alignment(
    weights: ArrayLike, rows: Sequence[str], columns: Sequence[str], *, ax: Axes | None = None
) -> Figure:
    """A matrix of marginals or attention weights. Exact zeros stay white.

    Args:
        weights: One example's, from 0 to 1. Any padding beyond the names is left out.
        rows: The name of each row.
        columns: The name of each column.
        ax: Where to draw; by default in a new figure.
    """
    values = np.asarray(weights, float)
    if values.ndim != 2 or values.shape[0] < len(rows) or values.shape[1] < len(columns):
        raise ValueError(
            f"weights must be a matrix of at least {len(rows)} rows and {len(columns)} columns, "
            f"not of shape {values.shape}."
        )
    values = values[: len(rows), : len(columns)]
    with canvas(ax, (1.2 + 0.45 * len(columns), 1 + 0.45 * len(rows))) as (figure, axes):
        # The scale starts below zero, so that the smallest weight still differs from none.
        axes.imshow(np.where(values == 0, np.nan, values), cmap="Blues", vmin=-0.2, vmax=1)
        for row, column in np.argwhere(values) if values.size <= 400 else ():
            colour = "white" if (value := values[row, column]) > 0.5 else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, size=8)
        axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right")
        axes.set_yticks(range(len(rows)), rows)
    return figure


def plot_support(sizes: ArrayLike | Mapping[str, ArrayLike], *, ax: Axes | None = None) -> Figure:
    """The size of the support over training, which is the decoder calls that an example costs.

    Args:
        sizes: Shape `(steps,)`, or `(steps, examples)` for the mean in a band from the first to the
            last decile; or several such arrays by name.
        ax: Where to draw; by default in a new figure.
    """
    groups = _named(sizes)
    if any(each.ndim not in (1, 2) or not each.size for each in groups.values()):
        raise ValueError("sizes must have shape (steps,) or (steps, examples).")
    with canvas(ax, (4.2, 2.8)) as (figure, axes):
        for index, (name, each) in enumerate(groups.items()):
            table, style = each.reshape(len(each), -1), pen(index)
            axes.plot(table.mean(1), label=name, **style)
            band = np.quantile(table, [0.1, 0.9], axis=1)
            axes.fill_between(np.arange(len(table)), *band, color=style["color"], alpha=0.2, lw=0)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="step", ylabel="outcomes with probability")
        if any(groups):
            axes.legend(frameon=False)
    return figure
