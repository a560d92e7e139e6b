"""First-person views of a floor plan, with one ray per column of pixels.

The field of view is 90 degrees. Lengths are in cells, and the eye is one cell from both the floor
and the ceiling.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from cvljax.embodied._paths import AHEAD
from cvljax.embodied._plans import COLOURS, ROOMS, WALL

_REACH, _RADIUS = 40, 0.65
_CEILING, _FLOOR = (165, 170, 175), (85, 70, 60)


def _slopes(size: int) -> NDArray[Any]:
    return (2 * np.arange(size) + 1) / size - 1


def _rays(size: int) -> tuple[NDArray[Any], ...]:
    """Each ray's cells in turn: how far ahead and aside, and at what depth and side it enters.

    An agent stands in the middle of a cell and faces along the grid, so these never change.
    """
    slopes, lines = _slopes(size)[:, None], np.arange(_REACH) + 0.5
    depths = np.concatenate([lines + 0 * slopes, lines / np.abs(slopes)], axis=1)
    order = np.argsort(depths, axis=1)[:, :_REACH]
    sideways = order >= _REACH
    aside = np.cumsum(sideways, axis=1) * np.sign(slopes).astype(int)
    return np.cumsum(~sideways, axis=1), aside, np.take_along_axis(depths, order, 1), sideways


def _walls(cells: Array, pose: Array, size: int) -> tuple[Array, Array]:
    """The depth and colour of each column's wall: a door frame's, or the room's before it."""
    ahead, aside, depths, sideways = _rays(size)
    front, right = (jnp.asarray(AHEAD)[(pose[0] + turn) % 4] for turn in (0, 1))
    rows, columns = (pose[1 + i] + ahead * front[i] + aside * right[i] for i in (0, 1))
    met = cells.at[rows, columns].get(mode="clip", wrap_negative_indices=False)
    hit, ray = jnp.where(met <= WALL, np.arange(_REACH), _REACH - 1).min(axis=1), np.arange(size)
    room = jnp.where(hit > 0, met[ray, hit - 1], cells[pose[1], pose[2]])
    room = jnp.where(met[ray, hit] < WALL, WALL - met[ray, hit], room)
    depth = jnp.asarray(depths, jnp.float32)[ray, hit]
    light = jnp.where(jnp.asarray(sideways)[ray, hit], 0.85, 1) * (0.6 + 0.4 / (1 + depth / 4))
    return depth, jnp.array(list(ROOMS.values()), jnp.float32)[room] * light[:, None]


def _things(things: Array, pose: Array, wall: Array) -> tuple[Array, Array, Array]:
    """The top, the bottom and the colour of each column's nearest thing, if it has one."""
    offsets, ray = things[:, :2] - pose[1:], np.arange(len(wall))
    depth, aside = (jnp.sum(offsets * jnp.asarray(AHEAD)[(pose[0] + t) % 4], 1) for t in (0, 1))
    across = jnp.abs(_slopes(len(wall))[:, None].astype(np.float32) * depth - aside) / _RADIUS
    seen = (across < 1) & (depth > 0) & (depth < wall[:, None])
    nearest = jnp.argmin(jnp.where(seen, depth, _REACH + 1), axis=1)
    shape, x = things[nearest, 2], across[ray, nearest]
    below = jnp.where(shape == 0, jnp.sqrt(jnp.maximum(1 - x**2, 0)), 1)
    above = jnp.where(shape == 2, 1 - 2 * x, below)
    scale = seen[ray, nearest] / jnp.maximum(depth[nearest], 1)
    top, bottom = ((1 - _RADIUS + _RADIUS * edge) * scale for edge in (-above, below))
    return top, bottom, jnp.array(list(COLOURS.values()), jnp.float32)[things[nearest, 3]]


def _view(cells: Array, things: Array, pose: Array, size: int) -> Array:
    down = _slopes(size)[:, None].astype(np.float32)

    def paint(picture: Any, top: Array, bottom: Array, colour: Array) -> Array:
        # A pixel that is partly covered gets that part of the colour.
        cover = jnp.minimum(bottom, down + 1 / size) - jnp.maximum(top, down - 1 / size)
        painted: Array = picture + jnp.maximum(cover, 0)[..., None] * size / 2 * (colour - picture)
        return painted

    depth, colour = _walls(cells, pose, size)
    empty = np.where(down[..., None] < 0, _CEILING, _FLOOR).astype(np.float32)
    picture = paint(paint(empty, -1 / depth, 1 / depth, colour), *_things(things, pose, depth))
    return (picture + 0.5).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnames="size")
def render(cells: Array, things: Array, poses: Array, size: int) -> Array:
    """One view for each plan and pose."""
    view = functools.partial(_view, size=size)
    return jax.vmap(view)(cells, things.astype(jnp.int32), poses.astype(jnp.int32))
