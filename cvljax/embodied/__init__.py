"""Environments for the eqa task: the protocol that yours needs, and generated houses."""

from cvljax.data.episodes import ACTIONS, Episode
from cvljax.embodied._environment import Environment, Map
from cvljax.embodied._houses import Houses

__all__ = ["ACTIONS", "Environment", "Episode", "Houses", "Map"]
