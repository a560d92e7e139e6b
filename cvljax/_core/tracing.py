"""Closures, custom rules and `shard_map`'s varying axes: what depends on the version of JAX."""

import importlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from cvljax._core.arrays import is_key

Axes = frozenset[Hashable]


def float64() -> Any:
    """A context in which JAX keeps 64 bits."""
    owner: Any = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return owner.enable_x64(True)


def keep_rule(fn: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """`fn`, which has a custom derivative, with that rule kept inside `lax.scan` at any order.

    Differentiating a scan inlines the `custom_jvp` calls that are left in its body, so the next
    derivative would go through their implementation. A checkpoint is never inlined, and this one
    recomputes nothing. The rule, too, must get its primal value from the wrapped function.
    """
    policy = jax.checkpoint_policies.everything_saveable
    checkpoint: Any = jax.checkpoint
    kept: Any = checkpoint(fn, prevent_cse=False, policy=policy, static_argnums=static_argnums)
    if not isinstance(fn, jax.custom_jvp):
        return kept  # type: ignore[no-any-return]
    # The first derivative stays outside, because a checkpoint copies the values that it saves.
    rule: Any = fn.jvp
    outer = jax.custom_jvp(lambda *args: kept(*args), nondiff_argnums=static_argnums)
    outer.defjvp(rule)
    return outer


def varying_axes(tree: Any) -> Axes:
    """The mesh axes along which some leaf differs between devices; none outside `shard_map`."""
    axes: set[Hashable] = set()
    for leaf in jax.tree.leaves(tree):
        aval: Any = jax.typeof(leaf)
        axes |= aval.mat.varying if hasattr(aval, "mat") else aval.vma
    return frozenset(axes)


def ordered(axes: Axes) -> tuple[Hashable, ...]:
    # Every host must name a collective's axes in the same order.
    return tuple(sorted(axes, key=str))


def vary(tree: Any, axes: Axes) -> Any:
    """Mark every leaf as varying along `axes`. Its gradient is then summed over them."""

    def cast(x: Array) -> Any:
        missing = ordered(axes - varying_axes(x))
        if not missing:
            return x
        if hasattr(lax, "pcast"):
            return lax.pcast(x, missing, to="varying")
        return getattr(lax, "pvary")(x, missing)  # noqa: B009 (gone from newer JAX)

    return jax.tree.map(cast, tree)


class Hoisted(NamedTuple):
    """A function whose closure has become an argument: `call(consts, args)`."""

    call: Callable[[list[Any], Any], Any]
    consts: list[Any]
    out_shape: Any
    axes: Axes
    """The axes along which `args` must vary, and the result does."""
    jaxpr: Any


def hoist(fn: Callable[[Any], Any], args: Any, axes: Axes = frozenset()) -> Hoisted:
    """Trace `fn(args)` and expose everything that it closes over.

    `jax.closure_convert` will not do: it leaves integer and key tracers in the closure, and
    its cache returns the stale weights of a module that was updated in place.
    """
    axes |= varying_axes(args)
    traced, out_shape = jax.make_jaxpr(lambda a: fn(a), return_shape=True)(vary(args, axes))
    consts = list(traced.consts)
    if not varying_axes(consts) <= axes:
        return hoist(fn, args, axes | varying_axes(consts))
    # From JAX 0.11 a jaxpr holds its constants' values, unless its `constvars` are replaced.
    jaxpr = traced.jaxpr.replace(constvars=traced.jaxpr.constvars)
    out_tree = jax.tree.structure(out_shape)

    def call(consts: list[Any], args: Any) -> Any:
        flat = jaxpr_as_fun(ClosedJaxpr(jaxpr, consts))(*jax.tree.leaves(vary(args, axes)))
        return vary(jax.tree.unflatten(out_tree, flat), axes)

    return Hoisted(call, consts, out_shape, axes, jaxpr)


def borrow_if_absent(tree: Any, present: Array, axis_name: Hashable) -> Any:
    """`tree` on devices where `present` holds, and such a device's copy on the others."""
    donor = jnp.argmax(lax.all_gather(present, axis_name))

    def borrow(x: Array) -> Any:
        if is_key(x):  # JAX 0.10 cannot gather a single typed key.
            data = borrow(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return jnp.where(present, x, lax.all_gather(x, axis_name)[donor])

    return jax.tree.map(borrow, tree)
