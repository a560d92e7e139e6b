"""What the counterfactual tasks share: the objectives' settings, and one training step's output."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.counterfactual._objectives import Objective
from cvljax.counterfactual._problem import Problem
from cvljax.train import Output, Step, Task
from cvljax.train._task import require_positive, require_range

MIXING = ("counterfactual", "posterior", "mixup")


class _UnrolledOnCpu(cf.Counterfactual):
    """A CPU's convolutions are several times faster outside a loop."""

    def _refine(
        self, problem: Problem, partner: dict[str, Any], masks: dict[str, Any], u: dict[str, Array]
    ) -> dict[str, Array]:
        def ascend(unroll: bool) -> dict[str, Array]:
            plain = cf.Counterfactual(lam=self.lam, lr=self.lr, steps=self.steps, unroll=unroll)
            return plain._refine(problem, partner, masks, u)

        found: dict[str, Array] = lax.platform_dependent(
            cpu=functools.partial(ascend, True), default=functools.partial(ascend, False)
        )
        return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class Intervening(Task):
    """List it last among a task's bases, or its defaults of `Task`'s settings would win."""

    method_help: ClassVar[Mapping[str, str]] = {
        "erm": "Ordinary training.",
        "counterfactual": "The paper's +C: weigh examples by the smallest mix that hurts them.",
        "posterior": "The paper's +P: the same, with mixes drawn from the Beta posterior.",
        "mixup": "Train on mixed inputs with mixed answers.",
        "discount": "Ours: give no credit for an answer that would survive another image.",
    }
    _unroll: ClassVar[bool] = False
    """Whether on a CPU the ascent is written out, not looped."""
    _mixes_padding: ClassVar[bool] = False
    """Whether mixup takes padding as zeros, which treats a long and a short example alike."""

    prior: float = 0.1
    """u has the prior Beta(prior, prior), from which mixup draws too."""
    window: float = 10.0
    """The most that the posterior's counts may total."""
    clip: float = 10.0
    """M, the largest importance weight (Eq. 4)."""
    eps: float = 0.0
    """Interventions smaller than this are dropped (Eq. 2)."""
    ordinary_steps: int = 1
    """Ordinary steps before each reweighted one."""
    lam: float = 1.0
    """The weight of changing the answer against keeping the input (Eq. 3)."""
    search_rate: float | None = None
    """The rate of the ascent on u: 0.01 for counterfactual, and 0.1 for discount."""
    search_steps: int | None = None
    """The steps of the ascent on u: 10 for counterfactual, and 1 for discount."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "prior")
        require_range(self, 0, 1, "eps")
        if (
            self.method in (*MIXING, "discount", "randimg")
            and self.batch_size < 2 * self.accumulate
        ):
            raise InputError(
                f"{self.method} takes partners from the batch, so batch_size / accumulate must be "
                "at least 2."
            )
        if not min(self.window, self.clip) > 0:
            raise InputError("window and clip must be positive, or inf for no limit.")
        given = (n for n in ("search_rate", "search_steps") if getattr(self, n) is not None)
        require_range(self, 0, math.inf, "lam", "ordinary_steps", *given)

    def init_state(self, info: dict[str, Any], key: Array) -> cf.State:
        return cf.init_state(cf.BetaPosterior(self.prior, self.prior, self.window))

    def _ascent(self) -> dict[str, Any]:
        given = {"lam": self.lam, "lr": self.search_rate, "steps": self.search_steps}
        return {name: value for name, value in given.items() if value is not None}

    def _objective(self) -> Objective:
        risk: Any = {"clip": self.clip, "eps": self.eps, "ordinary_steps": self.ordinary_steps}
        ascending = _UnrolledOnCpu if self._unroll else cf.Counterfactual
        objectives: dict[str, Objective] = {
            "counterfactual": ascending(**self._ascent(), **risk),
            "posterior": cf.Posterior(**risk),
            "mixup": cf.Mixup(self.prior),
        }
        return objectives.get(self.method, cf.ERM())

    def _intervene(
        self,
        encode: Callable[[Any, Any], dict[str, Any]],
        predict: Callable[[Any, dict[str, Any], Any], cf.Prediction],
        model: Any,
        batch: Any,
        step: Step,
        *,
        modalities: Sequence[str] | None = None,
        idle: Array | bool = False,
    ) -> Output:
        """`Task.loss`, from the two halves of a model as `make_loss` takes them.

        A modality that is a tuple ends with the mask of its real positions. `Prediction.aux` holds
        any further metrics, and `idle` rows have no loss.
        """
        masked = not (self._mixes_padding and self.method == "mixup")
        loss = cf.make_loss(
            encode,
            predict,
            self._objective(),
            modalities=modalities,
            mask=_masks if masked else None,
            axis_name=step.axis_name,
        )
        _, (state, info) = loss(model, step.state, step.key, batch, where=step.where)
        losses = jnp.where(idle, 0, info.losses)
        mean = cf.risk(losses, where=step.where, axis_name=step.axis_name)
        count = lax.psum(jnp.sum(step.where), step.axis_name)
        variance = (losses - mean) ** 2 * count / jnp.maximum(count - 1, 1)
        metrics = {"accuracy": 100.0 * info.correct, "loss_variance": variance, **(info.aux or {})}
        if self.method in ("posterior", "counterfactual"):
            reweighted = step.number % (self.ordinary_steps + 1) == self.ordinary_steps
            metrics["weight"] = info.weights, reweighted
            metrics["loss_variance_reweighted"] = variance, reweighted
            metrics["loss_variance_ordinary"] = variance, ~reweighted
            metrics |= {f"u_{name}": (u, reweighted) for name, u in info.u.items()}
        elif self.method == "discount":
            metrics |= {f"u_{name}": u for name, u in info.u.items()}
        return Output(losses, metrics, state)


def _masks(inputs: dict[str, Any]) -> dict[str, Array]:
    return {name: entry[-1] for name, entry in inputs.items() if isinstance(entry, tuple)}


def classified(logits: Array, labels: Array) -> cf.Prediction:
    log_prob = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]
    return cf.Prediction(log_prob, correct=logits.argmax(-1) == labels)


def held_out_output(prediction: cf.Prediction) -> Output:
    return Output(-prediction.log_prob, {"accuracy": 100.0 * jnp.asarray(prediction.correct)})
