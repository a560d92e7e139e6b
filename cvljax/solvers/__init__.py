"""Sparse distributions over the outcomes of a structure."""

from cvljax.solvers._active_set import ActiveSet
from cvljax.solvers._frank_wolfe import FrankWolfe
from cvljax.solvers._k_sparsemax import k_sparsemax
from cvljax.solvers._loss import sparsemap_loss
from cvljax.solvers._sparsemap import sparsemap

__all__ = ["ActiveSet", "FrankWolfe", "k_sparsemax", "sparsemap", "sparsemap_loss"]
