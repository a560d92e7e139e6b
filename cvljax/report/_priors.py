"""The answers that each type of question has on the two sides of a split."""

import collections
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from cvljax.report._plots import pen, styled

_TYPES, _ANSWERS = 12, 7


def plot_priors(sides: Mapping[str, Sequence[tuple[str, str]]]) -> Figure:
    """One stacked bar per side for each common type, from (type, answer) pairs."""
    types = collections.Counter(kind for pairs in sides.values() for kind, _ in pairs)
    shown = [kind for kind, _ in types.most_common(_TYPES)]
    counts = {
        (kind, side): collections.Counter(answer for own, answer in pairs if own == kind)
        for kind in shown
        for side, pairs in sides.items()
    }
    with styled():
        figure = Figure(figsize=(8, 0.6 + 0.5 * len(shown)), layout="constrained")
        axes, labels = figure.add_subplot(), {}
        for index, kind in enumerate(shown):
            pooled = sum((counts[kind, side] for side in sides), collections.Counter[str]())
            for offset, side in enumerate(sides):
                own, y, left = counts[kind, side], index * (len(sides) + 0.5) + offset, 0.0
                labels[y] = f"{kind}: {side}, {own.total():,}"
                axes.barh(y, 100 * bool(own), 0.9, color="#e3e6ea")
                for colour, (answer, _) in enumerate(pooled.most_common(_ANSWERS)):
                    if not (width := 100 * own[answer] / max(own.total(), 1)):
                        continue
                    axes.barh(y, width, 0.9, left, color=(pen(colour)["color"], 0.45))
                    if width > 1.3 * len(answer):
                        axes.text(left + width / 2, y, answer, ha="center", va="center", fontsize=8)
                    left += width
        axes.set_yticks(list(labels), list(labels.values()))
        axes.set(xlim=(0, 100), ylim=(max(labels) + 0.7, -0.7))
        axes.set_xlabel("percent of the side's questions of this type; rarer answers are grey")
        return figure
