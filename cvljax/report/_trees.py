"""A sentence's dependency trees, drawn in text and as a figure."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Arc
from rich.cells import cell_len, set_cell_size

from cvljax.report._page import Section
from cvljax.report._plots import pen, styled

Heads = Sequence[int]

_SHOWN, _NEGLIGIBLE, _LINE = 6, 5e-4, 100
_UP, _DOWN, _LEFT, _RIGHT = 1, 2, 4, 8
# By the sum of the directions that a cell's lines leave in.
_BOXES = " │││─┘┐┤─└┌├─┴┬┼"


def _printable(words: Sequence[str]) -> list[str]:
    return ["".join(c if c.isprintable() else "?" for c in word) for word in words]


def _likeliest(probs: Any, most: int) -> list[int]:
    return [i for i in np.argsort(-probs, kind="stable")[:most] if probs[i] >= _NEGLIGIBLE]


def plot_trees(words: Sequence[str], mixture: Any, *, most: int = _SHOWN) -> Figure:
    """A sentence's likeliest dependency trees. The arcs that the first lacks are orange.

    Args:
        words: The sentence, without padding.
        mixture: Its `Mixture` over trees. Take one of a batch with `jax.tree.map`.
        most: How many trees to draw.
    """
    probs, heads = np.asarray(mixture.probs, float), np.asarray(mixture.outcomes)
    if heads.ndim != 2 or not (order := _likeliest(probs, most)):
        raise ValueError(
            f"mixture must be one sentence's, with a tree; its outcomes have shape {heads.shape}."
        )
    if (count := (heads[order[0]] >= 0).sum()) != len(words):
        raise ValueError(f"words has {len(words)} entries, but the trees have {count}.")
    trees = [(f"{probs[i]:.1%}", heads[i, : len(words)].tolist()) for i in order]
    return draw_trees(_printable(words), trees)


def tree_section(
    words: Sequence[str], mixture: tuple[Any, Any, Any], parsed: Heads | None, text: list[str]
) -> Section:
    """The likeliest trees of a mixture's `probs`, `outcomes` and `exact`, beside a parser's."""
    probs, outcomes, exact = mixture
    words = _printable(words)
    heads = [tuple(row[: len(words)]) for row in outcomes.tolist()]
    order = _likeliest(probs, _SHOWN)
    trees: list[tuple[str, Heads]] = [(f"{probs[i]:.1%}", heads[i]) for i in order]
    text = list(text)
    if (rest := 1 - probs[order].sum()) >= _NEGLIGIBLE:
        text.append(f"The trees that are not drawn share {rest:.1%}.")
    if not exact:
        text.append("The solver stopped early, so the exact mixture may have other trees.")
    if parsed is not None:
        share = sum(p for p, row in zip(probs, heads, strict=True) if row == tuple(parsed))
        trees.append((f"parser {share:.1%}", parsed))
    return Section(
        " ".join(words),
        text,
        figures={"Trees, with the arcs that the first lacks in orange": draw_trees(words, trees)},
        listings={"Trees": write_trees(words, trees)},
    )


def _levels(heads: Heads) -> dict[int, int]:
    """For each word with a head, a level above those of the shorter arcs that its own overlaps."""
    levels: dict[int, int] = {}
    above = np.zeros(len(heads), int)
    for word in sorted(range(len(heads)), key=lambda word: abs(heads[word] - word)):
        low, high = sorted((word, heads[word]))
        if low < high:
            levels[word] = above[low:high] = int(above[low:high].max()) + 1
    return levels


def _write_tree(heads: Heads) -> list[str]:
    levels = _levels(heads)
    grid = np.zeros((len(heads), 1 + max(levels.values(), default=0)), int)
    for word, level in levels.items():
        low, high = sorted((word, heads[word]))
        grid[[low, high], :level] |= _RIGHT
        grid[[low, high], 1 : level + 1] |= _LEFT
        grid[low:high, level] |= _DOWN
        grid[low + 1 : high + 1, level] |= _UP
    # Where arcs cross, the lines alone would not tell the head.
    marks = [f"{'●':>4}" if h == word else f"{h + 1:>3}◄" for word, h in enumerate(heads)]
    return [
        mark + "".join(_BOXES[i] for i in row[1:]) for mark, row in zip(marks, grid, strict=True)
    ]


def write_trees(words: Sequence[str], trees: Sequence[tuple[str, Heads]]) -> str:
    """One word per line and one tree per column. A number is a head, and a dot the root."""
    numbered = [f"{number:>3} {word}" for number, word in enumerate(words, 1)]
    columns = [["", *numbered], *([title, *_write_tree(heads)] for title, heads in trees)]
    first, *rest = ([set_cell_size(x, max(map(cell_len, c)) + 2) for x in c] for c in columns)
    panels = [[first]]
    for column in rest:
        if len(panels[-1]) > 1 and sum(len(c[0]) for c in [*panels[-1], column]) > _LINE:
            panels.append([first])
        panels[-1].append(column)
    return "\n\n".join(
        "\n".join("".join(cells).rstrip() for cells in zip(*panel, strict=True)) for panel in panels
    )


def draw_trees(words: Sequence[str], trees: Sequence[tuple[str, Heads]]) -> Figure:
    """One tree under another. Lengths are in inches, so that no word runs into the next."""
    edges = list(itertools.accumulate((0.075 * cell_len(w) + 0.2 for w in words), initial=1.05))
    x = [(a + b) / 2 for a, b in itertools.pairwise(edges)]
    with styled():
        figure, y = Figure(), 0.0
        axes = figure.add_axes((0, 0, 1, 1))
        for title, heads in trees:
            levels = _levels(heads)
            tallest = 0.11 * max(levels.values(), default=0) + 0.15
            y -= tallest + 0.35
            axes.text(0.05, y - 0.15, title, weight="bold")
            for word, head in enumerate(heads):
                colour = "#4a5565" if head == trees[0][1][word] else pen(1)["color"]
                axes.text(x[word], y - 0.15, words[word], ha="center")
                axes.plot(x[word], y + 0.02, marker="v", markersize=4, color=colour)
                if head == word:
                    axes.plot([x[word]] * 2, [y, y + tallest], color=colour, linewidth=0.9)
                    continue
                # An arc leaves its head off centre, clear of the arrow that comes in.
                start = x[head] + (0.05 if word > head else -0.05)
                shape = ((start + x[word]) / 2, y), abs(start - x[word]), 0.22 * levels[word] + 0.1
                axes.add_patch(Arc(*shape, theta1=0, theta2=180, color=colour, linewidth=0.9))
        axes.set(xlim=(0, edges[-1]), ylim=(y - 0.25, 0))
        axes.set_axis_off()
        figure.set_size_inches(edges[-1], 0.25 - y)
        return figure
