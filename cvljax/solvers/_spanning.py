"""Finding the outcomes that the derivative needs and the solution does not.

The active set method reaches the optimum to rounding well before its outcomes span the face of
the polytope that the optimum lies in: at 40 words, a quarter of the directions are missing. The
derivative is the projection onto that face, so it would be far off. All of the face's outcomes tie
for the oracle. Tilting the scores in a direction that the mixture cannot move in makes the oracle
give one that the mixture lacks, if there is any.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._loops import indices
from cvljax.solvers._polytope import Polytope
from cvljax.solvers._slots import Slots

FIRST_TILT = 1 / 32


def _scramble(like: Array, seed: Array) -> Array:
    """Numbers in [-1, 1) with no pattern. `jax.random` is not worth its compilation here."""
    bits = indices(like.size).astype(jnp.uint32) + seed.astype(jnp.uint32) * like.size
    for multiplier in (0x7FEB352D, 0x846CA68B, 0x7FEB352D):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return (
        lax.bitcast_convert_type(bits, jnp.int32).astype(like.dtype).reshape(like.shape) / 2.0**31
    )


def tilted(
    polytope: Polytope,
    slots: Slots,
    inverse: Array,
    vertices: Array,
    live: Array,
    point: Array,
    tilt: Array,
) -> Array:
    """What to take off the scores, in place of the marginals `point`, to find such an outcome."""
    draw = _scramble(point, jnp.sum(live, dtype=jnp.int32))
    direction = polytope.lower((jnp.zeros_like(point),), draw)
    score = jax.vmap(lambda vertex: jnp.sum(polytope.parts(direction, vertex)))
    slopes = slots.map(score, vertices, inverse[0])
    slopes -= jnp.sum(jnp.where(live, slopes, 0)) / jnp.sum(live, dtype=slopes.dtype)
    weights = jnp.where(live, slots.times(inverse, jnp.where(live, slopes, 0)), 0)
    (within,) = polytope.combine(slots.loops, direction, vertices, weights, slots.used)
    across = jnp.clip(tilt * polytope.lower(direction, within)[0], -0.25, 0.25)
    # An outcome of the face uses no part that the marginals lack.
    return point + (point == 0) + polytope.headroom - across
