"""Factor graphs: constraints and structures that share variables, solved by LP-SparseMAP."""

from cvljax.factors._factors import (
    AndOut,
    AtMostOne,
    Budget,
    Factor,
    Imply,
    Knapsack,
    Or,
    OrOut,
    Pair,
    Structured,
    Xor,
    XorOut,
)
from cvljax.factors._graph import FactorGraph, variables
from cvljax.factors._lp_sparsemap import Relaxation, lp_sparsemap, lp_sparsemap_loss

__all__ = [
    "AndOut",
    "AtMostOne",
    "Budget",
    "Factor",
    "FactorGraph",
    "Imply",
    "Knapsack",
    "Or",
    "OrOut",
    "Pair",
    "Relaxation",
    "Structured",
    "Xor",
    "XorOut",
    "lp_sparsemap",
    "lp_sparsemap_loss",
    "variables",
]
