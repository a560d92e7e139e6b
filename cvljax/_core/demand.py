"""Letting a loop know whether the compiled program uses its result.

`jit` drops a computation whose result is unused, but not the later iterations of a loop whose
earlier ones are needed. Only speed depends on this: if JAX never asks, everything is wanted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir, partial_eval


class Demand(NamedTuple):
    wanted: Array
    """False if the program uses nothing that went through `claim`."""
    receipt: Array

    def claim(self, tree: Any) -> Any:
        """`tree`, unchanged. Using it makes `wanted` true."""
        return jax.tree.map(lambda x: jnp.where(self.receipt, x, jnp.zeros_like(x)), tree)


def demand() -> Demand:
    return Demand(*_demand.bind(wanted=True))


def _values(*, wanted: bool) -> list[Array]:
    return [jnp.asarray(wanted), jnp.asarray(True)]


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    # JAX 0.12 passes another argument before the equation.
    equation = rest[-1]
    wanted = equation.params["wanted"] and used[1]
    return [], equation.replace(params={"wanted": wanted}) if any(used) else None


_demand = Primitive("cvljax_demand")
_demand.multiple_results = True
_demand.def_impl(_values)
_demand.def_abstract_eval(lambda wanted: [jax.core.ShapedArray((), np.dtype(bool))] * 2)
mlir.register_lowering(_demand, mlir.lower_fun(_values))
partial_eval.dce_rules[_demand] = _drop_unused
