"""What the assertions are made of."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np


def require(holds: Any, claim: str) -> None:
    """Unlike `assert`, this names the first entry that fails, and stays under `python -O`."""
    if not np.all(holds):
        place = np.argwhere(~np.asarray(holds))[0].tolist()
        raise AssertionError(claim + (f" It first fails at {place}." if place else ""))


def require_close(actual: Any, expected: Any, atol: float, claim: str) -> None:
    actual, expected = jax.tree.map(lambda x: np.asarray(x, np.float64), (actual, expected))
    # chex would let NaN equal NaN.
    for leaf in jax.tree.leaves(actual):
        require(~np.isnan(leaf), f"{claim} There is a NaN.")
    chex.assert_trees_all_equal_shapes(actual, expected, custom_message=claim)
    chex.assert_trees_all_close(actual, expected, rtol=0, atol=atol, custom_message=claim)


def rounding(dtype: Any) -> float:
    """For a sum of numbers up to one. Half precision is computed in float32, and rounded once."""
    epsilon = float(jnp.finfo(dtype).eps)  # type: ignore[no-untyped-call]
    return epsilon * (2 if jnp.dtype(dtype).itemsize < 4 else 100)
