"""Two programs for one job, of which the platform that is compiled for chooses one.

`lax.platform_dependent` traces both, which would triple a solver's tracing. So the one that this
machine is unlikely to need is traced only if a lowering asks for it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from cvljax._core.loops import flat_batch
from cvljax._core.tracing import Hoisted, hoist, vary, varying_axes

Mapped = Callable[[Any], Any]
"""A function of a pytree whose leaves have one batch axis. It treats the examples separately."""


def by_platform(cpu: Mapped, elsewhere: Mapped, args: Any) -> Any:
    """The result of either function, which must have the same type. It has no derivative."""
    at_home = jax.default_backend() == "cpu"
    likely, other = (cpu, elsewhere) if at_home else (elsewhere, cpu)
    traced = hoist(lambda args: vary(likely(args), varying_axes(args)), args)
    # A closure's tracers and effects must be in the program before it is lowered.
    pure = not traced.jaxpr.effects and not any(
        isinstance(x, jax.core.Tracer) for x in traced.consts
    )

    def unlikely(args: Any) -> Any:
        return _defer(other, traced, args) if pure else vary(other(args), traced.axes)

    def choose(args: Any) -> Any:
        known = functools.partial(traced.call, traced.consts)
        first, second = (known, unlikely) if at_home else (unlikely, known)
        return lax.platform_dependent(args, cpu=first, default=second)

    def join_axis(size: int, batched: list[Any], args: Any) -> tuple[Any, Any]:
        args = jax.tree.map(
            lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape)), args, batched[0]
        )
        joined = functools.partial(by_platform, cpu, elsewhere)
        result = flat_batch(joined, args, jax.tree.leaves(args)[0].shape[:2])
        return result, jax.tree.map(lambda _: True, result)

    if not pure:
        return choose(args)
    # Under `vmap` a CPU's loops would turn into scatters, and an accelerator's memory would
    # multiply, so the new axis joins the batch instead.
    joining = jax.custom_batching.custom_vmap(choose)
    joining.def_vmap(join_axis)
    return joining(args)


def _defer(fn: Mapped, like: Hoisted, args: Any) -> Any:
    (leaves, tree), axes = jax.tree.flatten(args), like.axes

    def flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(vary(fn(vary(jax.tree.unflatten(tree, leaves), axes)), axes))

    types = tuple(x.aval for x in like.jaxpr.outvars)
    results = _deferred.bind(*leaves, fn=flat, types=types)
    return jax.tree.unflatten(jax.tree.structure(like.out_shape), results)


def _call(*leaves: Any, fn: Callable[..., Any], types: Any) -> Any:
    return fn(*leaves)


_deferred = Primitive("cvljax_deferred")
_deferred.multiple_results = True
_deferred.def_impl(_call)
_deferred.def_abstract_eval(lambda *leaves, fn, types: types)
mlir.register_lowering(_deferred, mlir.lower_fun(_call))
