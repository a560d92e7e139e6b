"""The training objectives. Each is a small frozen value that turns a `Problem` into `Terms`."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import check_count, check_range
from cvljax._core.sharding import shard_like
from cvljax._core.tracing import vary, varying_axes
from cvljax.counterfactual._intervene import intervene
from cvljax.counterfactual._masking import CSS
from cvljax.counterfactual._posterior import BetaPosterior
from cvljax.counterfactual._problem import Info, Objective, Problem, Scored, Terms
from cvljax.counterfactual._risk import check_clip, importance_weight, risk
from cvljax.counterfactual._rivals import Rival
from cvljax.counterfactual._search import search
from cvljax.counterfactual._shortcuts import Discount, RandImg


@dataclasses.dataclass(frozen=True)
class ERM(Objective):
    """Ordinary training: the mean loss on the factual inputs."""

    def terms(self, problem: Problem, key: Array) -> Terms:
        return Terms(problem.prediction.loss)


@dataclasses.dataclass(frozen=True)
class Mixup(Objective):
    """Mix all modalities, and the losses of both answers, with one partner and one u.

    Attributes:
        alpha: u is drawn from Beta(alpha, alpha).
        keep_larger: Whether an example keeps the larger of u and 1 - u. Otherwise half of the batch
            gives way to partners, which repeat, and many examples go unseen. For inputs of one
            length, the expected loss is the same by symmetry.

    References:
        Zhang et al. (2018), mixup: Beyond Empirical Risk Minimization, arXiv:1710.09412.
    """

    alpha: float = 0.1
    _: dataclasses.KW_ONLY
    keep_larger: bool = True

    def __post_init__(self) -> None:
        if not self.alpha > 0:
            raise ValueError(f"alpha must be positive, not {self.alpha}.")

    def terms(self, problem: Problem, key: Array) -> Terms:
        partner_key, u_key = jax.random.split(key)
        index = problem.draw_partners(partner_key)
        partner, masks = problem.partners(index)
        share = jax.vmap(BetaPosterior(self.alpha, self.alpha).sample)(problem.keys(u_key))
        share = jnp.maximum(share, 1 - share) if self.keep_larger else share
        u = dict.fromkeys(problem.factual, shard_like(share, problem._rows.real))
        mixed = intervene(problem.factual, partner, u, partner_mask=masks)
        theirs = problem.take(problem.batch, index)
        both = jax.tree.map(lambda *pair: jnp.stack(pair), problem.batch, theirs)
        # Mapped over the answers alone, the rest of the model runs once in each direction.
        own, other = jax.vmap(lambda batch: problem.score(mixed, batch).loss)(both)
        losses = (share * own + (1 - share) * other).astype(own.dtype)
        return Terms(losses, u=u)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Posterior(Objective):
    """The paper's +P: the risk of Eq. 4, with u drawn from the Beta posterior.

    Attributes:
        clip: M, the largest importance weight.
        eps: Eq. 2's threshold.
        ordinary_steps: The number of ordinary steps before each reweighted one.
        normalize: Whether the weights are divided by their mean over the global batch, so that
            they do not raise the size of the step.
    """

    clip: float = 10.0
    eps: float = 0.0
    ordinary_steps: int = 1
    normalize: bool = False

    def __post_init__(self) -> None:
        check_clip(self.clip)
        check_range(self.eps, "eps", 0, 1)
        check_count(self.ordinary_steps, "ordinary_steps", minimum=0)

    def _refine(
        self, problem: Problem, partner: dict[str, Any], masks: dict[str, Any], u: dict[str, Array]
    ) -> dict[str, Array]:
        return u

    def _draw(self, problem: Problem, key: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """For each modality, the partners' indices and the first u."""

        def draw(keys: Array) -> tuple[Array, Array]:
            shares = jax.vmap(problem.posterior.sample)(problem.keys(keys[1]))
            return problem.draw_partners(keys[0]), shares

        # Sorted, so that the draws do not depend on the order that the user lists them in.
        names = sorted(problem.factual)
        drawn = jax.vmap(draw)(jax.random.split(key, (len(names), 2)))
        index, u = (dict(zip(names, each, strict=True)) for each in drawn)
        return index, u

    def _score(
        self, problem: Problem, partner: dict[str, Any], masks: dict[str, Any], u: dict[str, Array]
    ) -> Scored:
        return problem.score(intervene(problem.factual, partner, u, self.eps, partner_mask=masks))

    def _normalized(self, problem: Problem, weights: Array) -> Array:
        if not self.normalize:
            return weights
        mean = risk(weights, where=problem._rows.real, axis_name=problem._rows.axis_name)
        return weights / jnp.where(mean > 0, mean, 1)

    def terms(self, problem: Problem, key: Array) -> Terms:
        losses, ones = problem.prediction.loss, jnp.ones_like(problem.prediction.log_prob)
        axes = varying_axes((losses, ones, problem._rows.real))

        def intervened() -> tuple[Array, dict[str, Array]]:
            index, u = self._draw(problem, key)
            partner, masks = problem.partners(index)
            u = self._refine(problem, partner, masks, u)
            log_p = self._score(problem, partner, masks, u).log_prob
            weights = importance_weight(problem.prediction.log_prob, log_p, self.clip)
            result = jax.tree.map(lambda x: x.astype(ones.dtype), (weights, u))
            result = shard_like(lax.stop_gradient(result), ones)
            return vary(result, axes)  # type: ignore[no-any-return]

        weights, u = lax.cond(
            self._reweights(problem.step),
            intervened,
            lambda: vary((ones, dict.fromkeys(problem.factual, ones)), axes),
        )
        return Terms(losses, self._normalized(problem, weights), u)

    def _reweights(self, step: Array) -> Array:
        return step % (self.ordinary_steps + 1) == self.ordinary_steps

    def metrics(self, info: Info, step: Array) -> dict[str, Any]:
        logged = {"weight": info.weights, **{f"u_{name}": u for name, u in info.u.items()}}
        return {name: (values, self._reweights(step)) for name, values in logged.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counterfactual(Posterior):
    """The paper's +C as printed: `Posterior`, with each draw of u improved by `search`.

    It takes `Posterior`'s settings, and `search`'s `lam`, `lr`, `steps` and `unroll`.
    """

    lam: float = 1.0
    lr: float = 0.01
    steps: int = 10
    unroll: int | bool | Literal["cpu"] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self.lam, "lam", 0)
        check_range(self.lr, "lr", 0)
        check_count(self.steps, "steps", minimum=0)

    def _refine(
        self, problem: Problem, partner: dict[str, Any], masks: dict[str, Any], u: dict[str, Array]
    ) -> dict[str, Array]:
        return search(
            lambda inputs: problem.score(inputs).log_prob,
            problem.factual,
            partner,
            u,
            lam=self.lam,
            lr=self.lr,
            steps=self.steps,
            partner_mask=masks,
            unroll=self.unroll,
        ).u


OBJECTIVES: dict[str, Objective] = {
    "erm": ERM(),
    "mixup": Mixup(),
    "posterior": Posterior(),
    "counterfactual": Counterfactual(),
    "randimg": RandImg(),
    "discount": Discount(),
    "css": CSS(),
    "rival": Rival(),
}
