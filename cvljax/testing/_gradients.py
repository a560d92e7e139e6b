"""Gradients against finite differences."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cvljax._core.arrays import is_float
from cvljax._core.tracing import float64
from cvljax.testing._checks import require, require_close

_DIRECTIONS = 4


def assert_correct_gradients(
    fn: Callable[..., Any], *args: Any, step: float = 1e-6, rtol: float = 1e-4, seed: int = 0
) -> None:
    """The reverse-mode derivative of `fn(*args)` matches central differences.

    It runs in float64, along a few random directions of each argument's floating-point arrays.
    Use random inputs: at a tie, a sparse mapping has a kink, and differences straddle it.

    Args:
        fn: A function that `jit` can trace. It returns an array, a `Mixture` or any pytree.
            A solver's slots are in no fixed order, so return `marginals` or an expectation.
        *args: Arrays or pytrees, such as a Flax NNX module.
        step: The distance to each side. If `fn` casts to float32 itself, try 1e-3.
        rtol: The error allowed, as a share of the derivative's typical size.
        seed: Fixes the directions.

    Examples:
        >>> import cvljax
        >>> assert_correct_gradients(cvljax.sparsemax, jnp.array([0.4, 0.2, -1.0]))
    """
    rng, (leaves, tree) = np.random.default_rng(seed), jax.tree.flatten(args)
    owners = [index for index, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
    moved = [index for index, leaf in enumerate(leaves) if _is_real(leaf)]
    require(bool(moved), "There is no floating-point argument.")

    def call(values: list[Any]) -> jax.Array:
        given = dict(zip(moved, values, strict=True))
        result = fn(*jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)]))
        outputs = [jnp.ravel(x) for x in jax.tree.leaves(result) if _is_real(x)]
        require(bool(outputs), "There is no floating-point result.")
        return jnp.concatenate(outputs)

    # If `fn` casts to float32, an accelerator's rounded products would swallow the step.
    with float64(), jax.default_matmul_precision("highest"):
        point, compiled = [np.asarray(leaves[i], np.float64) for i in moved], jax.jit(call)
        value, pull_back = jax.vjp(compiled, point)
        require(~np.isnan(value), "The result holds NaN.")
        finite = np.isfinite(value)
        weights = (rng.normal(size=value.shape) * finite).astype(value.dtype)
        grads = [np.asarray(each) for each in pull_back(weights)[0]]

        def at(distance: float, direction: list[Any]) -> Any:
            shifted = [x + distance * d for x, d in zip(point, direction, strict=True)]
            return np.where(finite, np.asarray(compiled(shifted), np.float64), 0) @ weights

        for argument in sorted({owners[i] for i in moved}):
            found, expected = np.zeros((2, _DIRECTIONS))
            for turn in range(_DIRECTIONS):
                direction = [
                    rng.normal(size=x.shape) * (owners[i] == argument)
                    for i, x in zip(moved, point, strict=True)
                ]
                found[turn] = sum(np.vdot(g, d) for g, d in zip(grads, direction, strict=True))
                expected[turn] = (at(step, direction) - at(-step, direction)) / (2 * step)
            noise = 10 * np.finfo(value.dtype).eps * (1 + np.linalg.norm(value[finite])) / step
            claim = f"The gradient of argument {argument} differs from finite differences."
            require_close(found, expected, rtol * np.abs(expected).max() + min(noise, rtol), claim)


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and is_float(leaf))
