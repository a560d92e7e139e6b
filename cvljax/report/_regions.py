"""A picture, alone or under a heat map of its regions."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from cvljax.report._plots import styled

_SIDE, _CELLS = 320, 64
HEAT = "RdBu_r"


def _pixels(picture: Image.Image) -> NDArray[np.uint8]:
    small = picture.copy()
    small.thumbnail((_SIDE, _SIDE))
    return np.asarray(small)


@styled()
def draw_picture(picture: Image.Image, size: float = 1.8) -> Figure:
    figure = Figure(figsize=(size, size))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(_pixels(picture), interpolation="none")
    axes.set_axis_off()
    return figure


@styled()
def draw_heat(
    picture: Image.Image | None,
    boxes: NDArray[np.float32],
    effects: NDArray[np.float32],
    label: str,
) -> Figure:
    """Boxes are fractions of the image. Where they overlap, their effects add up."""
    centres = (np.arange(_CELLS) + 0.5) / _CELLS
    across, down = ((boxes[:, [i]] <= centres) & (centres < boxes[:, [i + 2]]) for i in (0, 1))
    heat = np.einsum("r,ry,rx->yx", effects, down, across)
    most, aspect = np.abs(heat).max() or 1, 1 if picture is None else picture.height / picture.width
    figure = Figure(figsize=(4.2, 3.3), layout="constrained")
    axes, whole = figure.add_subplot(), (0, 1, aspect, 0)
    if picture is not None:
        # In grey, the picture's own reds and blues cannot be taken for effects.
        grey = _pixels(picture.convert("L"))
        axes.imshow(grey, "gray", extent=whole, vmin=0, vmax=255, interpolation="none")
    alpha = 1 if picture is None else 0.55
    shown = axes.imshow(heat, HEAT, extent=whole, vmin=-most, vmax=most, alpha=alpha)
    for index in np.argsort(-np.abs(effects))[:3]:
        backing = {"facecolor": "white", "linewidth": 0, "pad": 1}
        left, top = boxes[index, 0] + 0.015, aspect * boxes[index, 1] + 0.015
        axes.text(left, top, str(index), va="top", bbox=backing)
    figure.colorbar(shown, label=label, shrink=0.8)
    axes.set_axis_off()
    return figure
