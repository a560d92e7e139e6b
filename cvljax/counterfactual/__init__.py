"""Counterfactual training: find the smallest change that alters the answer, and learn from it.

Equation numbers refer to Abbasnejad et al. (2020), Counterfactual Vision and Language
Learning, CVPR.
"""

from cvljax.counterfactual._audit.audit import audit
from cvljax.counterfactual._audit.finding import Finding
from cvljax.counterfactual._audit.intervals import Estimate
from cvljax.counterfactual._bounds import likelihood_bound, risk_bound
from cvljax.counterfactual._ensembles import (
    cf_vqa,
    learned_mixin,
    product_of_experts,
    rubi,
    subtract_prior,
)
from cvljax.counterfactual._explain import Flip, flip, nearest
from cvljax.counterfactual._intervene import intervene
from cvljax.counterfactual._loss import State, init_state, make_loss
from cvljax.counterfactual._masking import CSS
from cvljax.counterfactual._objectives import ERM, Counterfactual, Mixup, Posterior
from cvljax.counterfactual._posterior import BetaPosterior
from cvljax.counterfactual._problem import Info, Objective, Prediction, Problem, Terms
from cvljax.counterfactual._risk import importance_weight, risk
from cvljax.counterfactual._rivals import Rival, rival_table
from cvljax.counterfactual._search import SearchResult, search
from cvljax.counterfactual._shortcuts import Discount, RandImg

__all__ = [
    "CSS",
    "ERM",
    "BetaPosterior",
    "Counterfactual",
    "Discount",
    "Estimate",
    "Finding",
    "Flip",
    "Info",
    "Mixup",
    "Objective",
    "Posterior",
    "Prediction",
    "Problem",
    "RandImg",
    "Rival",
    "SearchResult",
    "State",
    "Terms",
    "audit",
    "cf_vqa",
    "flip",
    "importance_weight",
    "init_state",
    "intervene",
    "learned_mixin",
    "likelihood_bound",
    "make_loss",
    "nearest",
    "product_of_experts",
    "risk",
    "risk_bound",
    "rival_table",
    "rubi",
    "search",
    "subtract_prior",
]
