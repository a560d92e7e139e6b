"""The result of every sparse solver."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cvljax._core.arrays import expand_like, is_float, widen
from cvljax._core.keys import example_keys, noise
from cvljax._core.serializing import serializable
from cvljax._core.sharding import shard_like


class Status(enum.IntEnum):
    """Why a `Mixture` is or is not exact. Compare with `mixture.status`, also under `jit`."""

    EXACT = 0
    """Proven equal to the solution over all outcomes."""
    UNCERTIFIED = 1
    """All k candidates have probability, so a better mixture may exist. Raise `k`."""
    INFEASIBLE = 2
    """Every outcome is forbidden. The probabilities are all zero."""
    BAD_SCORES = 3
    """The scores hold NaN or +inf. The probabilities are NaN."""
    OUT_OF_STEPS = 4
    """The solver stopped before it converged. Raise its `max_steps`."""
    OUT_OF_CAPACITY = 5
    """The solver needed more slots than it had. Raise its `capacity`."""


@serializable("cvljax.Mixture")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """A distribution with small support. It is a pytree, and `expectation` sums over it.

    Attributes:
        probs: Shape `(*batch, slots)`; zero in unused slots.
        outcomes: Shape `(*batch, slots, ...)`; integers, -1 in padding and unused slots.
        marginals: The expected indicators, shaped like the structure's. Where `exact_marginals`
            holds and `exact` does not, they are the solution's, which the mixture only approaches.
        exact: Shape `(*batch)`; whether this is proven to be the solution over all outcomes.
        status: Shape `(*batch)`; a `Status` code that says why not. Solvers always set it.
        gap: Shape `(*batch)`; from `sparsemap`, the duality gap. The objective is within this of
            its optimum, and the penalised marginals within `sqrt(2 * gap)` of theirs.
        steps: Shape `(*batch)`; from `sparsemap`, the solver's steps, each of which calls the
            MAP oracle once.
        exact_gradient: Shape `(*batch)`; whether the gradients through both `marginals` and
            `probs` are those of the solution over all outcomes. Solvers always set it.
        exact_marginals: Shape `(*batch)`; whether `marginals` are the solution's. For trees and
            matchings they can be, even if the mixture has too few slots. Solvers always set it.
    """

    probs: Float[Array, "*batch slots"]
    outcomes: Int[Array, "..."]
    marginals: Any
    exact: Bool[Array, "*batch"]
    status: Int[Array, "*batch"] | None = None
    gap: Float[Array, "*batch"] | None = None
    steps: Int[Array, "*batch"] | None = None
    exact_gradient: Bool[Array, "*batch"] | None = None
    exact_marginals: Bool[Array, "*batch"] | None = None

    @property
    def support_size(self) -> Int[Array, "*batch"]:
        """The number of outcomes with non-zero probability: the calls an expectation makes."""
        return jnp.sum(self.probs != 0, axis=-1)

    def sample(self, key: Array) -> Int[Array, "..."]:
        """One outcome per example, from one key or one per example; -1 if there is none."""
        keys, log_p = example_keys(key, self.probs.shape[:-1]), jnp.log(widen(self.probs))
        keys, log_p = shard_like(keys, log_p, keys.ndim), jax.lax.stop_gradient(log_p)
        slot = jnp.argmax(log_p + noise(jax.random.gumbel, keys, log_p), axis=-1)
        drawn = jax.nn.one_hot(slot, log_p.shape[-1], dtype=bool) & (self.probs > 0)
        chosen = jnp.where(expand_like(drawn, self.outcomes), self.outcomes + 1, 0)
        return jnp.sum(chosen, axis=keys.ndim, dtype=self.outcomes.dtype) - 1


def unless_failed(tree: Any, status: Array) -> Any:
    """`tree`, with zeros for an infeasible example and NaN for one with bad scores."""
    bad = status == Status.BAD_SCORES.value
    failed = bad | (status == Status.INFEASIBLE.value)

    def finish(x: Array) -> Array:
        if x.shape[: bad.ndim] != bad.shape:
            raise ValueError(
                f"Every array in scores needs the batch axes {bad.shape}, not {x.shape}."
            )
        filler = jnp.where(expand_like(bad, x), jnp.nan, 0)
        return jnp.where(expand_like(failed, x), filler, x).astype(x.dtype)

    return jax.tree.map(finish, tree)


def assemble(probs: Array, outcomes: Array, marginals: Any, status: Array, **more: Any) -> Mixture:
    """A solver's result. Its gradients and marginals are as exact as it is, unless `more` says."""
    probs, exact = unless_failed(probs, status), status == Status.EXACT.value
    return Mixture(
        probs=probs,
        outcomes=jnp.where(expand_like(probs > 0, outcomes), outcomes, -1),
        marginals=marginals,
        exact=exact,
        status=status.astype(jnp.int32),
        **{"exact_gradient": exact, "exact_marginals": exact, **more},
    )


def narrowed(mixture: Mixture, dtype: Any) -> Mixture:
    """The mixture in the user's dtype, in which the least probabilities may round to zero."""
    if mixture.probs.dtype == dtype:
        return mixture
    result: Mixture = jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, mixture)
    lost = (result.probs == 0) & (mixture.probs > 0)
    return dataclasses.replace(
        result,
        outcomes=jnp.where(expand_like(lost, result.outcomes), -1, result.outcomes),
        exact_gradient=jnp.where(lost.any(-1), False, jnp.asarray(result.exact_gradient)),
    )
