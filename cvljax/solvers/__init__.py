"""Sparse distributions over the outcomes of a structure."""

from cvljax.solvers._k_sparsemax import k_sparsemax

__all__ = ["k_sparsemax"]
