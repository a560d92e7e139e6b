"""Assertions for your own tests. They take concrete arrays, so call them outside `jit`."""

from cvljax.testing._distributions import assert_on_simplex, assert_valid_mixture
from cvljax.testing._gradients import assert_correct_gradients
from cvljax.testing._structures import assert_valid_structure

__all__ = [
    "assert_correct_gradients",
    "assert_on_simplex",
    "assert_valid_mixture",
    "assert_valid_structure",
]
