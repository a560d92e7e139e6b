"""Expectations over a discrete latent variable: exact sparse sums, and sampling estimators."""

from cvljax.latent._diagnose import Diagnosis, diagnose
from cvljax.latent._entropy import entropy
from cvljax.latent._estimate import estimate, init_state, label_loss
from cvljax.latent._estimators.estimator import Estimate, Estimator
from cvljax.latent._estimators.gumbel import Gumbel, STGumbel
from cvljax.latent._estimators.marginalize import Dense, KSparsemax, SparseMAP, Sparsemax
from cvljax.latent._estimators.methods import METHODS
from cvljax.latent._estimators.nvil import NVIL
from cvljax.latent._estimators.perturb import PerturbAndMAP
from cvljax.latent._estimators.score_function import SFE, SFEPlus, SumAndSample
from cvljax.latent._expectation import expectation, log_expectation, map_support
from cvljax.latent._likelihood import log_likelihood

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
    "PerturbAndMAP",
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
