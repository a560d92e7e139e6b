"""An image with the regions that a model used."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from cvljax.report._plots import pen, styled

# Lighter regions get an outline but no number.
_NUMBERED = 0.2


def draw_regions(
    pixels: NDArray[np.uint8] | None,
    boxes: NDArray[np.float32] | None = None,
    weights: NDArray[np.float32] | None = None,
    size: float = 3.2,
) -> Figure:
    """Boxes are fractions of the image. Without pixels they stand on grey."""
    with styled():
        figure = Figure(figsize=(size, size))
        axes = figure.add_axes((0, 0, 1, 1))
        shown = np.full((1, 1, 3), 225, np.uint8) if pixels is None else pixels
        axes.imshow(shown, extent=(0, 1, 1, 0))
        axes.set_axis_off()
        if boxes is None or weights is None:
            return figure
        for index in np.flatnonzero(weights > 0):
            (left, top, right, bottom), share = boxes[index], float(weights[index] / weights.max())
            fill, edge = ((pen(4)["color"], alpha) for alpha in (0.45 * share, 0.15 + 0.85 * share))
            box = (left, top), right - left, bottom - top
            axes.add_patch(
                Rectangle(*box, facecolor=fill, edgecolor=edge, linewidth=2 * share + 0.3)
            )
            if share >= _NUMBERED:
                backing = {"facecolor": "white", "linewidth": 0, "pad": 1}
                axes.text(left + 0.01, top + 0.01, str(index), va="top", bbox=backing)
        return figure
