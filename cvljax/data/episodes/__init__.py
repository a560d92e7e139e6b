"""Recorded episodes of navigation."""

from cvljax.data.episodes._episodes import ACTIONS, STOP, Episode, complete_episodes
from cvljax.data.episodes._prepared import CONVERTERS, Recorded, read_episodes
from cvljax.data.episodes._views import fit_views

__all__ = [
    "ACTIONS",
    "CONVERTERS",
    "STOP",
    "Episode",
    "Recorded",
    "complete_episodes",
    "fit_views",
    "read_episodes",
]
