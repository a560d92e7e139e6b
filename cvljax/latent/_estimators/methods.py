"""The estimators by name, and which of them apply to a latent variable."""

import types
from collections.abc import Mapping

from cvljax.latent._estimators.estimator import Estimator
from cvljax.latent._estimators.gumbel import Gumbel, STGumbel
from cvljax.latent._estimators.marginalize import Dense, KSparsemax, SparseMAP, Sparsemax
from cvljax.latent._estimators.nvil import NVIL
from cvljax.latent._estimators.score_function import SFE, SFEPlus, SumAndSample
from cvljax.latent._problem import Vector
from cvljax.structures import BitVector

_ALL = (Dense, Sparsemax, KSparsemax, SparseMAP, SFE, SFEPlus, NVIL, Gumbel, STGumbel, SumAndSample)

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


def _describe(structure: Vector, width: int) -> tuple[int, bool, int | None]:
    bits = isinstance(structure, BitVector)
    budget = getattr(structure, "budget", None)
    return width, bits, budget if budget is not None and budget < width else None


def applicable(structure: Vector, width: int) -> list[str]:
    return [n for n, kind in METHODS.items() if not kind()._refusal(*_describe(structure, width))]


def check_pairing(estimator: Estimator, structure: Vector, width: int) -> None:
    _, bits, budget = described = _describe(structure, width)
    if reason := estimator._refusal(*described):
        limit = "" if budget is None else f" with a budget of {budget}"
        raise ValueError(
            f"{estimator.name} does not apply to {width} {'bits' if bits else 'classes'}{limit}: "
            f"{reason}. These do: {', '.join(applicable(structure, width))}."
        )
