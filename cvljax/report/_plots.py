"""The look that all plots share, and their form in a page."""

import base64
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "cvljax",
    "text.parse_math": False,
}


class Picture(NamedTuple):
    title: str
    address: str
    """A data: URL."""


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE):
        yield


@contextlib.contextmanager
def canvas(axes: Axes | None, size: tuple[float, float]) -> Iterator[tuple[Figure, Axes]]:
    """The given axes or new ones, with their figure."""
    with styled():
        axes = axes or Figure(figsize=size, layout="constrained").add_subplot()
        figure: Any = axes.get_figure(root=True)
        yield figure, axes


def pen(index: int) -> dict[str, Any]:
    """A colour, and a dash once the colours run out."""
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": ("-", "--", ":")[turn % 3]}


def save(figure: Figure, target: Path | io.BytesIO) -> None:
    """The same figure always gives the same SVG."""
    with styled():
        figure.savefig(target, format="svg", metadata={"Date": None})


def embed(title: str, figure: Figure) -> Picture:
    save(figure, image := io.BytesIO())
    encoded = base64.b64encode(image.getvalue()).decode()
    return Picture(title, f"data:image/svg+xml;base64,{encoded}")


def animate(title: str, frames: NDArray[np.uint8]) -> Picture:
    """A GIF that loops, after a pause on the last frame."""
    first, *rest = map(Image.fromarray, frames)
    times = [*[200] * len(rest), 1500] if rest else 1500
    first.save(
        image := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=times, loop=0
    )
    return Picture(title, f"data:image/gif;base64,{base64.b64encode(image.getvalue()).decode()}")
