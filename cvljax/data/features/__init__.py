"""Feature vectors with one label each."""

from cvljax.data.features._games import count_copies, draw_games, generate_concepts, hold_out
from cvljax.data.features._labelled import Labelled
from cvljax.data.features._npy import read_array
from cvljax.data.features._prepared import CONVERTERS, FEATURES, read_features

__all__ = [
    "CONVERTERS",
    "FEATURES",
    "Labelled",
    "count_copies",
    "draw_games",
    "generate_concepts",
    "hold_out",
    "read_array",
    "read_features",
]
