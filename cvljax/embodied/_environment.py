"""What a navigator needs of a simulator, and a walk in one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cvljax.data.episodes import STOP, Episode


class Map(NamedTuple):
    """A view from above. Points are (x, y), in the picture's pixels.

    Attributes:
        picture: RGB, of shape `(height, width, 3)`.
        path: One point per state.
        target: What the question asks about.
    """

    picture: NDArray[np.uint8]
    path: NDArray[np.float64]
    target: tuple[float, float]


@runtime_checkable
class Environment(Protocol):
    """A simulator. It runs outside `jit`, so it may be any Python code.

    A state is any value that says where an agent is and what it looks for. Many agents walk at
    once, so no method may change a state. For `explain` to draw a map, also define
    `map(states) -> Map`.
    """

    def start(self, episode: str, step: int) -> Any:
        """The state of the episode with this name, after `step` of its recorded actions."""

    def move(self, state: Any, action: int) -> Any:
        """The state after forward, left or right: an index into `ACTIONS`."""

    def distance(self, state: Any) -> float:
        """The length of the shortest way to the target."""

    def render(self, states: Sequence[Any]) -> NDArray[np.uint8]:
        """What each agent sees, as RGB of shape `(states, height, width, 3)`."""


Agents = Callable[[list[Any], NDArray[np.int64]], NDArray[np.integer[Any]]]
"""From the states of the agents that still walk, and their indices, to their actions."""


class Walk(NamedTuple):
    states: list[Any]
    """The start, and the state after each move."""
    actions: list[int]


def walk(
    environment: Environment, episodes: Sequence[Episode], away: int, agents: Agents, limit: int
) -> list[Walk]:
    """Let agents start `away` moves before their episodes' ends, for at most `limit` actions."""
    walks = [Walk([environment.start(e.name, len(e.actions) - 1 - away)], []) for e in episodes]
    going = np.arange(len(walks))
    for _ in range(limit):
        actions = agents([walks[index].states[-1] for index in going], going)
        for index, action in zip(going, actions.tolist(), strict=True):
            walks[index].actions.append(action)
            if action != STOP:
                walks[index].states.append(environment.move(walks[index].states[-1], action))
        if not len(going := going[actions != STOP]):
            break
    return walks
