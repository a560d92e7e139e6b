"""The readings of the paper's method that never helped, and so are not in the library."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax import counterfactual as cf


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Uncounted(cf.BetaPosterior):
    def update(self, *args: Any, **options: Any) -> cf.BetaPosterior:
        return self


def uncounted_state(prior: float) -> cf.State:
    """The state for a `Reading`, which does its own counting."""
    return cf.init_state(_Uncounted(prior, prior, math.inf))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(cf.Counterfactual):
    """`Counterfactual` with further settings, for one device and no padding.

    Attributes:
        window: As in `BetaPosterior`, but it may be traced.
        loss_on: The input whose loss is weighted.
        floor: The least u. The paper has none.
        counts: The predictions that the posterior counts.
        weight_gradient: Whether a gradient flows through the weight's numerator.
        variance_penalty: The weight of the weighted losses' standard deviation (Theorem 4).
    """

    # One step that goes as far as the paper's ten of 0.01.
    steps: int = 1
    lr: float = 0.1
    unroll: int | bool | Literal["cpu"] = True
    window: float = 10.0
    loss_on: Literal["factual", "mixed"] = "factual"
    floor: float = 0.0
    counts: Literal["factual", "mixed"] = "factual"
    weight_gradient: bool = False
    variance_penalty: float | None = None

    def _count(self, posterior: cf.BetaPosterior, correct: Array, where: Any) -> cf.BetaPosterior:
        added = cf.BetaPosterior.update(posterior, correct, where=where)
        scale = self.window / jnp.maximum(added.correct + added.wrong, self.window)
        return dataclasses.replace(added, correct=scale * added.correct, wrong=scale * added.wrong)

    def terms(self, problem: cf.Problem, key: Array) -> cf.Terms:
        own, on, posterior = problem.prediction, self._reweights(problem.step), problem.posterior
        ones, on_mixed = jnp.ones_like(own.log_prob), self.loss_on == "mixed"
        if self.counts == "factual":
            posterior = self._count(posterior, own.correct, True)
        problem = dataclasses.replace(problem, posterior=posterior)

        def intervened() -> Any:
            index, u = self._draw(problem, key)
            partners = problem.partners(index)
            u = self._refine(problem, *partners, u)
            u = {name: jnp.maximum(x, self.floor) for name, x in u.items()}
            other = own if on_mixed else self._score(problem, *partners, u)
            return lax.stop_gradient((index, u, other.log_prob, ones * other.correct))

        def ordinary() -> Any:
            index = dict.fromkeys(problem.factual, jnp.zeros(len(ones), jnp.int32))
            return index, dict.fromkeys(problem.factual, ones), ones, ones

        (index, u, log_p, correct), losses = lax.cond(on, intervened, ordinary), own.loss
        if on_mixed:
            # Inside the branch, a CPU takes a hundred times as long for a filter's gradient.
            other = self._score(problem, *problem.partners(index), u)
            losses, log_p, correct = other.loss, lax.stop_gradient(other.log_prob), other.correct
        if self.counts == "mixed":
            posterior = self._count(posterior, correct, on)
        numerator = own.log_prob if self.weight_gradient else lax.stop_gradient(own.log_prob)
        weights = jnp.where(on, cf.importance_weight(numerator, log_p, self.clip), 1)
        weights = self._normalized(problem, weights)
        if self.variance_penalty is None:
            return cf.Terms(losses, weights, u, posterior)
        spread = jnp.sqrt(jnp.var(losses * weights, ddof=1) + 1e-12)
        return cf.Terms(losses * weights + on * self.variance_penalty * spread, None, u, posterior)
