"""Finding the outcomes that the derivative needs and the solution does not.

The active set method reaches the optimum to rounding well before its outcomes span the face of
the polytope that the optimum lies in: at 40 words, a quarter of the directions are missing. The
derivative is the projection onto that face, so it would be far off. All of the face's outcomes tie
for the oracle. Tilting the scores in a direction that the mixture cannot move in makes the oracle
give one that the mixture lacks, if there is any.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvljax._core.loops import at, first_true, indices
from cvljax.solvers._hull import Hull
from cvljax.structures._polytopes.polytope import HEADROOM, Polytope

FIRST_TILT = 1 / 128
_NUDGE = 2e-3


def preference(polytope: Polytope, dtype: Any) -> Array:
    """A cost for each part, far above rounding. It is not linear, so that sums rarely tie."""
    costs = [
        np.resize(np.sqrt(np.linspace(0.1, 1, shape[-1] if shape else 1)), math.prod(shape))
        for shape in polytope.shapes
    ]
    return polytope.weights(dtype) * jnp.asarray(_NUDGE * np.concatenate(costs), dtype)


def _scramble(like: Array, seed: Array) -> Array:
    """Numbers in [-1, 1) with no pattern. `jax.random` is not worth its compilation here."""
    bits = indices(like.size).astype(jnp.uint32) + seed.astype(jnp.uint32) * like.size
    for multiplier in (0x7FEB352D, 0x846CA68B, 0x7FEB352D):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return (
        lax.bitcast_convert_type(bits, jnp.int32).astype(like.dtype).reshape(like.shape) / 2.0**31
    )


def tilt(hull: Hull, inverse: Array, live: Array, mean: Array, steepness: Array) -> Array:
    """What to add to the objective's slope, to find such an outcome."""
    draw = _scramble(mean, jnp.sum(live, dtype=jnp.int32))
    slopes = jnp.where(live, hull.dots(at(hull.vertices, first_true(live)), draw), 0)
    within = hull.combine(jnp.where(live, hull.slots.times(inverse, slopes)[0], 0))
    across = steepness * (draw - hull.weighted(within))
    # An outcome of the face uses no part that the marginals lack.
    return jnp.where(mean == 0, -1, jnp.minimum(across, HEADROOM))
