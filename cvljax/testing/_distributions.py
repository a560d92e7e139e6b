"""Assertions on probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from cvljax._core.mixture import Mixture, Status
from cvljax.structures import Structure
from cvljax.testing._checks import require, require_close, rounding


def assert_on_simplex(
    probs: ArrayLike, axis: int = -1, *, where: ArrayLike | None = None, atol: float | None = None
) -> None:
    """Each row is a distribution: no NaN, nothing negative, and a sum of one.

    Args:
        probs: The probabilities.
        axis: The axis of the classes.
        where: The classes that may have probability. A row with none must be all zeros.
        atol: The error allowed in a sum; by default it follows the type.

    Examples:
        >>> assert_on_simplex(jnp.array([[0.75, 0.25, 0.0]]))
        >>> assert_on_simplex(jnp.array([1.25, -0.25]))
        Traceback (most recent call last):
        AssertionError: Probabilities must be numbers, and not negative. It first fails at [1].
    """
    atol = rounding(jnp.result_type(probs, 0.0)) if atol is None else atol
    values = np.asarray(probs, np.float64)
    allowed = np.broadcast_to(np.asarray(True if where is None else where, bool), values.shape)
    require(values >= 0, "Probabilities must be numbers, and not negative.")
    require(allowed | (values == 0), "A masked class must have no probability.")
    require_close(values.sum(axis), allowed.any(axis), atol, "Each row must sum to one.")


def assert_valid_mixture(
    mixture: Mixture,
    structure: Structure | None = None,
    *,
    exact: bool = True,
    atol: float | None = None,
) -> None:
    """Each example has a distribution over distinct outcomes, or none if all are forbidden.

    Args:
        mixture: The result of `sparsemap` or `k_sparsemax`.
        structure: If given, the outcomes must also average to `mixture.marginals`.
        exact: Whether each example that has an outcome must have been solved exactly.
        atol: The error allowed in a sum; by default it follows the type.

    Examples:
        >>> import cvljax
        >>> bits = cvljax.structures.BitVector()
        >>> assert_valid_mixture(cvljax.sparsemap(jnp.array([0.25, 0.5]), bits), bits)
    """
    atol = rounding(mixture.probs.dtype) if atol is None else atol
    probs, outcomes = np.asarray(mixture.probs, np.float64), np.asarray(mixture.outcomes)
    status = np.broadcast_to(0 if mixture.status is None else mixture.status, probs.shape[:-1])
    feasible, used = status != Status.INFEASIBLE, probs > 0
    assert_on_simplex(probs, where=feasible[..., None], atol=atol)
    require(outcomes.shape[: probs.ndim] == probs.shape, "There must be one outcome per slot.")
    codes = outcomes.reshape(*probs.shape, -1)
    require(used | (codes == -1).all(-1), "An unused slot must hold -1.")
    for example in np.ndindex(probs.shape[:-1]):
        own = codes[example][used[example]]
        require(len(np.unique(own, axis=0)) == len(own), f"Example {example} repeats an outcome.")
    if exact:
        causes = ", ".join(Status(code).name for code in np.unique(status[feasible]) if code)
        require(np.asarray(mixture.exact) | ~feasible, f"The mixture is not exact: {causes}.")
    if structure is not None:
        parts = structure.to_indicators(mixture.outcomes, _per_slot(mixture))

        def mean(part: Any) -> Any:
            weights = probs.reshape(probs.shape + (1,) * (part.ndim - probs.ndim))
            return (weights * np.asarray(part, np.float64)).sum(probs.ndim - 1)

        # Such marginals are the solution's, for which the mixture had too few slots.
        ahead = np.asarray(mixture.exact_marginals, bool) & ~np.asarray(mixture.exact)

        def checked(x: Any) -> Any:
            return np.asarray(x, np.float64)[~ahead]

        means, marginals = jax.tree.map(checked, (jax.tree.map(mean, parts), mixture.marginals))
        require_close(means, marginals, atol, "The outcomes must average to the marginals.")


def _per_slot(mixture: Mixture) -> Any:
    """Arrays shaped like the indicators of all the slots."""
    shape = mixture.probs.shape
    return jax.tree.map(
        lambda x: jnp.zeros(shape + x.shape[len(shape) - 1 :], x.dtype), mixture.marginals
    )
