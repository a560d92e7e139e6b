"""Signalling games, drawn from images with concepts."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax.data._hold_out import hold_out_by_label
from cvljax.data.features._labelled import Labelled


@dataclasses.dataclass(frozen=True)
class Games:
    features: NDArray[np.float32]
    images: NDArray[np.int32]
    """Shape `(games, size)`: rows of `features`."""
    targets: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        return {"images": self.features[self.images[rows]], "target": self.targets[rows]}


def draw_games(source: Labelled, count: int, size: int, seed: int) -> Games:
    """Games of `size` distinct concepts, all equally likely, with one image of each."""
    rng = np.random.default_rng(seed)
    _, concepts, counts = np.unique(source.labels, return_inverse=True, return_counts=True)
    # Floyd's algorithm: its cost does not grow with the number of concepts.
    chosen = np.zeros((count, size), np.int32)
    for place, last in enumerate(range(len(counts) - size, len(counts))):
        draw = rng.integers(0, last + 1, count, np.int32)
        chosen[:, place] = np.where((chosen[:, :place] == draw[:, None]).any(1), last, draw)
    chosen = rng.permuted(chosen, axis=1)
    places = (np.cumsum(counts) - counts)[chosen] + rng.integers(0, counts[chosen])
    images = np.argsort(concepts, kind="stable").astype(np.int32)[places]
    return Games(source.features, images, rng.integers(0, size, count, np.int32))


def hold_out(source: Labelled, share: float) -> tuple[Labelled, Labelled]:
    """The rest, and a fixed share of each concept."""
    held = hold_out_by_label(source.labels, share)
    return source.take(~held), source.take(held)


def count_copies(source: Labelled, train: Labelled) -> int:
    seen = {hash(row.tobytes()) for row in train.features}
    return sum(hash(row.tobytes()) in seen for row in source.features)


def generate_concepts(count: int, concepts: int, width: int = 64) -> Labelled:
    """Noisy copies of one random vector per concept."""
    rng = np.random.default_rng(0)
    labels = np.arange(count) % concepts
    features = rng.normal(size=(concepts, width))[labels] + rng.normal(size=(count, width))
    return Labelled(features.astype(np.float32), labels)
