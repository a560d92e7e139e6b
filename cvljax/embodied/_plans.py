"""Random floor plans: a hallway with four furnished rooms on each side."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOMS = {
    "hallway": (205, 200, 190),
    "kitchen": (235, 205, 80),
    "bedroom": (215, 110, 190),
    "bathroom": (90, 205, 220),
    "study": (80, 110, 215),
    "lounge": (215, 85, 75),
    "garage": (105, 105, 115),
    "nursery": (115, 205, 105),
    "pantry": (170, 110, 50),
}
COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 190, 0),
    "blue": (0, 40, 255),
    "yellow": (255, 255, 0),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
}
SHAPES = ("ball", "box", "cone")
WALL = -1
CELL_METRES = 0.5

_ROWS, _COLUMNS, _PER_SIDE, _NARROWEST, _FRAME = 19, 54, 4, 9, 2


class Plan(NamedTuple):
    cells: NDArray[np.int8]
    """An index into `ROOMS`, or a wall: `WALL`, less the index of any room whose door it frames."""
    things: NDArray[np.int8]
    """Each one's row, column, shape and colour. In a room, no two share a shape or a colour."""

    @property
    def free(self) -> NDArray[np.bool_]:
        free: NDArray[np.bool_] = self.cells > WALL
        free[self.things[:, 0], self.things[:, 1]] = False
        return free


def draw_plan(rng: np.random.Generator) -> Plan:
    cells, things, middle = np.full((_ROWS, _COLUMNS), WALL, np.int8), [], _ROWS // 2
    cells[middle - 1 : middle + 2, 1:-1] = 0
    kinds = iter(1 + rng.permutation(len(ROOMS) - 1))
    spare = _COLUMNS - 1 - _PER_SIDE * (_NARROWEST + 1)
    for side in (-1, 1):
        widths = _NARROWEST + rng.multinomial(spare, rng.dirichlet(np.ones(_PER_SIDE)))
        for left, right in itertools.pairwise(np.cumsum([0, *(widths + 1)])):
            kind, rows = next(kinds), middle + side * np.arange(3, rng.integers(7, 10))
            cells[rows, left + 1 : right] = kind
            door = rng.integers(left + 1, right - 1)
            frame = slice(max(door - _FRAME, left + 1), min(door + 2 + _FRAME, right))
            cells[middle + 2 * side, frame] = WALL - kind
            cells[middle + 2 * side, door : door + 2] = kind
            # One to each third of the room, and none by the door, so that they block nothing.
            thirds = np.linspace(left + 1, right, len(SHAPES) + 1).astype(int)
            places = rng.choice(rows[2:], len(SHAPES)), rng.integers(thirds[:-1], thirds[1:])
            looks = rng.permutation(len(SHAPES)), rng.permutation(len(COLOURS))[: len(SHAPES)]
            things.append(np.column_stack([*places, *looks]))
    return Plan(cells, np.concatenate(things).astype(np.int8))


def ask(plan: Plan, thing: int, *, by_colour: bool) -> str:
    row, column, shape, colour = plan.things[thing]
    room = list(ROOMS)[plan.cells[row, column]]
    if by_colour:
        return f"What is the {list(COLOURS)[colour]} thing in the {room}?"
    return f"What colour is the {SHAPES[shape]} in the {room}?"
