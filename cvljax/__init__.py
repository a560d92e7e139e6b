"""Sparse marginalization and counterfactual learning in JAX.

Importing this package loads the core only: pure functions over arrays. The layers, the
trainer and the tasks are in `cvljax.nn`, `cvljax.train` and `cvljax.tasks`.
"""

from cvljax import counterfactual, factors, latent, solvers, structures
from cvljax._core.mixture import Mixture, Status
from cvljax.factors import lp_sparsemap, lp_sparsemap_loss
from cvljax.latent import entropy, expectation, log_expectation, map_support
from cvljax.simplex import (
    entmax,
    entmax_loss,
    normmax,
    normmax_loss,
    sparse_top_k,
    sparsemax,
    sparsemax_loss,
)
from cvljax.solvers import k_sparsemax, sparsemap, sparsemap_loss

__version__ = "0.1.0"

__all__ = [
    "Mixture",
    "Status",
    "counterfactual",
    "entmax",
    "entmax_loss",
    "entropy",
    "expectation",
    "factors",
    "k_sparsemax",
    "latent",
    "log_expectation",
    "lp_sparsemap",
    "lp_sparsemap_loss",
    "map_support",
    "normmax",
    "normmax_loss",
    "solvers",
    "sparse_top_k",
    "sparsemap",
    "sparsemap_loss",
    "sparsemax",
    "sparsemax_loss",
    "structures",
]
