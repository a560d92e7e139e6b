"""A choice of algorithm by platform, for algorithms that keep different arrays for a gradient."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


def tuned_for_platform(fn: Callable[[bool, Any], T], args: Any) -> T:
    """`fn(is_cpu, args)`, where only speed may depend on `is_cpu`. `fn` closes over no tracer.

    The platform is the one that is compiled for, but under differentiation the default backend.
    There each branch would fill in the other's residuals, and so need the memory of both.
    """
    leaves, tree = jax.tree.flatten(args)

    def flat(is_cpu: bool, leaves: list[Array]) -> T:
        return fn(is_cpu, jax.tree.unflatten(tree, leaves))

    @jax.custom_jvp
    def chosen(leaves: list[Array]) -> Any:
        cpu, default = (functools.partial(flat, is_cpu) for is_cpu in (True, False))
        return lax.platform_dependent(leaves, cpu=cpu, default=default)

    def rule(primals: tuple[list[Array]], tangents: tuple[list[Any]]) -> Any:
        moving = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}

        def at(moved: dict[int, Array]) -> T:
            merged = [moved.get(i, x) for i, x in enumerate(primals[0])]
            return flat(jax.default_backend() == "cpu", merged)

        return jax.jvp(at, ({i: primals[0][i] for i in moving},), (moving,))

    chosen.defjvp(rule, symbolic_zeros=True)
    result: T = chosen(leaves)
    return result
