"""Generated houses, as an `Environment` with episodes of its own."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from cvljax._core.arrays import check_count
from cvljax.data.episodes import ACTIONS, STOP, Episode
from cvljax.embodied._environment import Map
from cvljax.embodied._paths import AHEAD, TURNS, follow, steps_to
from cvljax.embodied._plans import CELL_METRES, COLOURS, ROOMS, WALL, Plan, ask, draw_plan
from cvljax.embodied._render import render

# 640 houses then have about as many questions as the paper's.
_QUESTIONS, _STARTS = 11, 3
_CHUNK = 128


class _State(NamedTuple):
    house: int
    target: int
    heading: int
    row: int
    column: int


def _host_device() -> Any:
    """The CPU, or the default device if JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


class Houses:
    """Houses of eight rooms along a hallway. Each room has its own colour, and three things.

    A question names a room, and a thing's shape or colour. An episode goes from a random pose to
    a cell from which that thing is just ahead. A step is half a metre and a turn is 90 degrees.

    Args:
        count: The number of houses. Each has 33 episodes.
        name: Seeds the houses, and starts the names of their episodes.
        size: The side of a view in pixels; even.

    Attributes:
        episodes: Those of all the houses.

    Examples:
        >>> houses = Houses(1)
        >>> episode = houses.episodes[0]
        >>> end = houses.start(episode.name, len(episode.actions) - 1)
        >>> houses.distance(end), houses.render([end]).shape
        (0.0, (1, 32, 32, 3))
    """

    def __init__(self, count: int, name: str = "house", *, size: int = 32) -> None:
        check_count(count, "count")
        if size < 2 or size % 2:
            raise ValueError(f"size must be a positive even number, not {size}.")
        self.episodes: list[Episode] = []
        self._size = size
        self._plans: list[Plan] = []
        self._trails: dict[str, tuple[int, int, NDArray[np.int8]]] = {}
        for house in range(count):
            self._add(name, np.random.default_rng([zlib.crc32(name.encode()), house]))
        self._cells, self._things = (np.stack(part) for part in zip(*self._plans, strict=True))
        self._free = [plan.free for plan in self._plans]
        self._distances = functools.cache(self._measure)

    def _add(self, name: str, rng: np.random.Generator) -> None:
        house, plan = len(self._plans), draw_plan(rng)
        things = rng.permutation(len(plan.things))[:_QUESTIONS]
        questions = [ask(plan, thing, by_colour=rng.random() < 0.5) for thing in things]
        steps = steps_to(plan.free, plan.things[things], turning=True)
        asked = np.arange(_QUESTIONS * _STARTS) % _QUESTIONS
        poses = rng.choice(np.argwhere(steps[0] >= 0), len(asked))
        for question, trail, actions in zip(asked, *follow(steps, asked, poses), strict=True):
            taken = tuple(actions[: np.argmax(actions == STOP) + 1].tolist())
            own = f"{name}-{len(self.episodes)}"
            self.episodes.append(Episode(own, f"{name} {house}", questions[question], taken))
            self._trails[own] = house, int(things[question]), trail[: len(taken)]
        self._plans.append(plan)

    def start(self, episode: str, step: int) -> _State:
        if episode not in self._trails or not 0 <= step < len(self._trails[episode][2]):
            raise ValueError(f"These houses have no episode {episode!r} with a step {step}.")
        house, target, trail = self._trails[episode]
        return _State(house, target, *trail[step].tolist())

    def move(self, state: _State, action: int) -> _State:
        """A step into a wall or a thing leaves the agent where it is."""
        if not 0 <= action < STOP:
            raise ValueError(f"action must be the index of one of {ACTIONS[:STOP]}, not {action}.")
        if action:
            return state._replace(heading=(state.heading + TURNS[action]) % 4)
        row, column = (AHEAD[state.heading] + state[-2:]).tolist()
        blocked = not self._free[state.house][row, column]
        return state if blocked else state._replace(row=row, column=column)

    def _measure(self, house: int, target: int) -> NDArray[np.int16]:
        steps = steps_to(self._free[house], self._things[house, target][None], turning=False)
        return np.array(steps[0, 0])

    def distance(self, state: _State) -> float:
        """In metres, around walls and things, to the nearest cell beside the target."""
        return CELL_METRES * int(self._distances(*state[:2])[state[-2:]])

    def render(self, states: Sequence[_State]) -> NDArray[np.uint8]:
        # Whole chunks, so that the renderer compiles once.
        chunks = np.resize(np.array(states), (-(-len(states) // _CHUNK), _CHUNK, 5))
        # The views are wanted on the host, and should not queue behind an accelerator's steps.
        with jax.default_device(_host_device()):
            views = [
                render(self._cells[each[:, 0]], self._things[each[:, 0]], each[:, 2:], self._size)
                for each in chunks
            ]
        return np.concatenate(views)[: len(states)]

    def map(self, states: Sequence[_State]) -> Map:
        """The plan of the house that these states are in, with one pixel per cell."""
        cells, things = self._plans[states[0].house]
        floors = (np.array(list(ROOMS.values()))[cells.clip(0)] + 2 * 225) // 3
        picture = np.where(cells[..., None] <= WALL, 90, floors).astype(np.uint8)
        picture[things[:, 0], things[:, 1]] = np.array(list(COLOURS.values()))[things[:, 3]]
        row, column = things[states[0].target, :2].tolist()
        return Map(picture, np.array([(s.column, s.row) for s in states], float), (column, row))
