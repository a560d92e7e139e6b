"""Generated digits that stand in for MNIST."""

import numpy as np
from PIL import Image, ImageDraw

from cvljax.data.images._idx import Images

# Each digit is one pen stroke through points "xy" of a 10 by 10 grid, y pointing down.
_STROKES = (
    "50 21 14 17 49 78 85 82 50",
    "32 50 55 59",
    "22 40 70 82 65 29 89",
    "21 50 81 73 44 75 87 59 28",
    "69 60 16 86",
    "80 30 24 54 86 78 49 28",
    "70 32 26 39 69 86 54 26",
    "10 80 64 39",
    "50 22 44 77 59 27 54 72 50",
    "72 50 22 24 54 72 75 59",
)
_SIDE, _ZOOM = 28, 3


def _draw(digit: int, rng: np.random.Generator) -> Image.Image:
    points = np.array([[int(c) for c in point] for point in _STROKES[digit].split()]) - 4.5
    points += rng.normal(0, 0.55, points.shape)
    for _ in range(2):
        # Cutting each corner twice rounds the stroke (Chaikin's scheme).
        cuts = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], axis=1) / 4
        points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
    slant = np.diag([1.8, 2.0]) + rng.normal(0, [[0.25, 0.15], [0.4, 0.12]])
    points = (points @ slant + _SIDE / 2 + rng.normal(0, 0.8, 2)) * _ZOOM
    canvas = Image.new("L", (_SIDE * _ZOOM, _SIDE * _ZOOM))
    ImageDraw.Draw(canvas).line(points.ravel().tolist(), fill=255, width=int(rng.integers(6, 11)))
    return canvas.reduce(_ZOOM)


def generate_digits(count: int, seed: int) -> Images:
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 10, count, dtype=np.int32)
    return Images(np.stack([np.asarray(_draw(label, rng)) for label in labels]), labels)
