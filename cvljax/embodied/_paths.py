"""Shortest paths on a grid. A pose is a heading, a row and a column."""

import numpy as np
from numpy.typing import NDArray

from cvljax.data.episodes import STOP

AHEAD = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
"""The step in rows and columns of each heading, clockwise from north."""
TURNS = (0, -1, 1)
"""What forward, left and right add to the heading."""


def steps_to(
    free: NDArray[np.bool_], targets: NDArray[np.int8], *, turning: bool
) -> NDArray[np.int16]:
    """The fewest actions from each pose until the target is just ahead; -1 if there is no way.

    The result is `(targets, 4, rows, columns)`. Without `turning`, turns cost nothing. The grid's
    border must not be free.
    """
    # In a flat grid a step is a shift, and with headings first it moves all the targets at once.
    shape, shifts = (4, len(targets), *free.shape), AHEAD @ (free.shape[1], 1)
    new, unseen = np.zeros(shape, bool), np.broadcast_to(free, shape).reshape(4, -1).copy()
    for heading, ahead in enumerate(AHEAD):
        rows, columns = (targets[:, :2] - ahead).T
        new[heading, np.arange(len(targets)), rows, columns] = True
    new, steps = new.reshape(4, -1), np.zeros(unseen.shape, np.int16)
    while (new := (new if turning else new.any(axis=0)) & unseen).any():
        unseen ^= new
        steps += unseen
        turned = new[1] | new[3], new[0] | new[2]
        for heading, shift in enumerate(shifts.tolist()):
            new[heading] = np.roll(new[heading], -shift) | (turning and turned[heading % 2])
    return np.where(free & ~unseen.reshape(shape), steps.reshape(shape), -1).swapaxes(0, 1)


def follow(
    steps: NDArray[np.int16], targets: NDArray[np.int64], poses: NDArray[np.int64]
) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    """The poses `(paths, turns, 3)` and actions of shortest paths, which go forward if they can.

    A path that has arrived stays where it is, and its action is stop.
    """
    trail, actions, path = [], list[NDArray[np.int64]](), np.arange(len(poses))
    while not actions or (actions[-1] != STOP).any():
        options = np.stack([poses] * 4)
        options[0, :, 1:] += AHEAD[poses[:, 0]]
        options[:STOP, :, 0] = (poses[:, 0] + np.array(TURNS)[:, None]) % 4
        left = steps[targets, *np.moveaxis(options, -1, 0)]
        action = np.where(left[STOP] > 0, np.argmax(left == left[STOP] - 1, axis=0), STOP)
        trail.append(poses)
        actions.append(action)
        poses = options[action, path]
    return np.stack(trail, axis=1).astype(np.int8), np.stack(actions, axis=1).astype(np.int8)
