"""An agent's walk on a map."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cvljax.report._plots import pen, styled


@styled()
def draw_walk(
    picture: NDArray[np.uint8],
    path: NDArray[Any],
    target: tuple[float, float],
    shortest: NDArray[Any],
) -> Figure:
    height = min(7.5 * picture.shape[0] / picture.shape[1], 6)
    figure = Figure(figsize=(7.5, height + 0.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(picture, interpolation="nearest")
    axes.plot(*np.transpose(shortest), linewidth=5, alpha=0.4, label="the shortest path", **pen(0))
    axes.plot(*np.transpose(path), label="its walk", **pen(1))
    axes.plot(*path[0], "o", color=pen(1)["color"], label="start")
    axes.plot(*path[-1], "X", color=pen(1)["color"], markersize=8, label="end")
    axes.plot(*target, "o", color="black", fillstyle="none", markersize=16, label="target")
    axes.set_axis_off()
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure
