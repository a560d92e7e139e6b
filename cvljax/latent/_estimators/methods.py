"""The estimators by name, and which of them apply to a latent variable."""

import types
from collections.abc import Mapping

from cvljax.latent._estimators.estimator import Estimator
from cvljax.latent._estimators.gumbel import Gumbel, STGumbel
from cvljax.latent._estimators.marginalize import Dense, KSparsemax, SparseMAP, Sparsemax
from cvljax.latent._estimators.nvil import NVIL
from cvljax.latent._estimators.perturb import PerturbAndMAP
from cvljax.latent._estimators.score_function import SFE, SFEPlus, SumAndSample
from cvljax.latent._variable import Variable

_ALL = (
    Dense,
    Sparsemax,
    KSparsemax,
    SparseMAP,
    SFE,
    SFEPlus,
    NVIL,
    Gumbel,
    STGumbel,
    SumAndSample,
    PerturbAndMAP,
)

METHODS: Mapping[str, type[Estimator]] = types.MappingProxyType({c.name: c for c in _ALL})
"""Each estimator's class by its name."""


def resolve(method: str | Estimator) -> Estimator:
    if isinstance(method, Estimator):
        return method
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]()
    raise ValueError(
        f"method must be one of {', '.join(METHODS)}, or an instance such as Gumbel(), "
        f"not {method!r}."
    )


def applicable(variable: Variable) -> list[str]:
    return [name for name, kind in METHODS.items() if not kind()._refusal(variable)]


def check_pairing(estimator: Estimator, variable: Variable) -> None:
    if reason := estimator._refusal(variable):
        kind = type(variable.structure).__name__
        subject = f"{variable.scores.shape[-1]} bits" if variable.bits else f"a {kind}"
        raise ValueError(
            f"{estimator.name} does not apply to {subject}: {reason}. "
            f"These do: {', '.join(applicable(variable))}."
        )
