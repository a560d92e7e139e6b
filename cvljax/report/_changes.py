"""The pixels or words of a change that alters a label."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cvljax.report._plots import pen, styled

Floats = NDArray[np.float32]


@styled()
def draw_pixel_change(
    own: Floats, partner: Floats, mixed: Floats, effects: Floats, replaced: NDArray[np.bool_]
) -> Figure:
    panels = {"The image": own, "Its partner": partner, "The mix": mixed}
    if replaced.any():
        panels["The fewest pixels"] = np.where(replaced[..., None], partner, own)
    figure = Figure(figsize=(1.9 * (len(panels) + 1), 2.2), layout="constrained")
    *pictures, last = figure.subplots(1, len(panels) + 1)
    for axes, (title, pixels) in zip(pictures, panels.items(), strict=True):
        axes.imshow(pixels.clip(0, 1), interpolation="nearest")
        axes.set_title(title)
    most = np.abs(effects).max()
    last.imshow(effects, cmap="RdBu_r", vmin=-most, vmax=most, interpolation="nearest")
    last.set_title("Effect (red: new label)")
    for axes in figure.axes:
        axes.set_axis_off()
    return figure


@styled()
def draw_word_change(changes: Sequence[str], effects: Floats) -> Figure:
    figure = Figure(figsize=(5, 0.7 + 0.22 * len(changes)), layout="constrained")
    axes = figure.subplots()
    colours = [pen(int(effect > 0))["color"] for effect in effects]
    axes.barh(range(len(changes)), effects, color=colours, tick_label=changes)
    axes.invert_yaxis()
    axes.set_xlabel("the new label's gain in log-odds")
    return figure
