"""Exact sums over the support of a sparse distribution."""

from cvljax.latent._entropy import entropy
from cvljax.latent._expectation import expectation, log_expectation, map_support

__all__ = ["entropy", "expectation", "log_expectation", "map_support"]
