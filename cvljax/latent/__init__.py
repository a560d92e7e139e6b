"""Expectations over a discrete latent variable: exact sparse sums, and sampling estimators."""

from cvljax.latent._diagnose import Diagnosis, diagnose
from cvljax.latent._entropy import entropy
from cvljax.latent._estimate import estimate, init_state, label_loss
from cvljax.latent._estimator import Estimate, Estimator
from cvljax.latent._expectation import expectation, log_expectation, map_support
from cvljax.latent._gumbel import Gumbel, STGumbel
from cvljax.latent._likelihood import log_likelihood
from cvljax.latent._marginalize import Dense, KSparsemax, SparseMAP, Sparsemax
from cvljax.latent._methods import METHODS
from cvljax.latent._nvil import NVIL
from cvljax.latent._score_function import SFE, SFEPlus, SumAndSample

__all__ = [
    "METHODS",
    "NVIL",
    "SFE",
    "Dense",
    "Diagnosis",
    "Estimate",
    "Estimator",
    "Gumbel",
    "KSparsemax",
    "SFEPlus",
    "STGumbel",
    "SparseMAP",
    "Sparsemax",
    "SumAndSample",
    "diagnose",
    "entropy",
    "estimate",
    "expectation",
    "init_state",
    "label_loss",
    "log_expectation",
    "log_likelihood",
    "map_support",
]
