"""What the counterfactual tasks share: their methods, and one training step's output."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.counterfactual import Objective
from cvljax.tasks._methods import Method
from cvljax.train import Output, Step, Task
from cvljax.train._task import require_positive, require_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class InterventionSettings(Task):
    prior: float = 0.1
    """u has the prior Beta(prior, prior), from which mixup draws too."""
    keep_larger: bool = dataclasses.field(default=True, metadata={"absent": False})
    """In mixup, each example keeps the larger share of its mix."""
    window: float = 10.0
    """The most that the posterior's counts may total."""
    clip: float = 10.0
    """M, the largest importance weight (Eq. 4)."""
    eps: float = 0.0
    """Interventions smaller than this are dropped (Eq. 2)."""
    ordinary_steps: int = 1
    """Ordinary steps before each reweighted one."""
    normalize_weights: bool = False
    """Divide the importance weights by their mean over the batch."""
    lam: float = 1.0
    """The weight of changing the answer against keeping the input (Eq. 3)."""
    search_rate: float | None = None
    """The step size of the ascent on u: 0.01 for counterfactual, and 0.1 for discount."""
    search_steps: int | None = None
    """The steps of the ascent on u: 10 for counterfactual, and 1 for discount."""


def ascent(task: InterventionSettings) -> dict[str, Any]:
    """The search's arguments that are set. Each objective has its own defaults for the rest."""
    given = {"lam": task.lam, "lr": task.search_rate, "steps": task.search_steps}
    return {name: value for name, value in given.items() if value is not None}


def _reweighting(task: InterventionSettings) -> dict[str, Any]:
    shared = {"clip": task.clip, "eps": task.eps, "ordinary_steps": task.ordinary_steps}
    return {**shared, "normalize": task.normalize_weights}


_ASCENT = ("lam", "search_rate", "search_steps")
_REWEIGHTING = ("prior", "window", "clip", "eps", "ordinary_steps", "normalize_weights")

ERM = Method[Objective]("Ordinary training.", lambda task: cf.ERM())
MIXING: dict[str, Method[Objective]] = {
    "counterfactual": Method(
        "The paper's +C: weigh examples by the smallest mix that hurts them.",
        lambda task: cf.Counterfactual(**ascent(task), **_reweighting(task)),
        (*_REWEIGHTING, *_ASCENT),
        partners=True,
    ),
    "posterior": Method(
        "The paper's +P: the same, with mixes drawn from the Beta posterior.",
        lambda task: cf.Posterior(**_reweighting(task)),
        _REWEIGHTING,
        partners=True,
    ),
    "mixup": Method(
        "Train on mixed inputs with mixed answers.",
        lambda task: cf.Mixup(task.prior, keep_larger=task.keep_larger),
        ("prior", "keep_larger"),
        partners=True,
    ),
}
DISCOUNT = Method[Objective](
    "Ours: give no credit for an answer that would survive another image.",
    lambda task: cf.Discount(task.strength, **ascent(task)),
    ("strength", *_ASCENT),
    partners=True,
)


@dataclasses.dataclass(frozen=True)
class Tuned(Method[Objective]):
    """A method whose settings are fixed, so that no flag's default can pass for one of them."""

    _: dataclasses.KW_ONLY
    window: float


def tuned(*, normalize: bool = False) -> Tuned:
    """counterfactual-tuned. Its numbers did best over the cells of experiments.readings."""
    clip, lam, window = 2.0, 10.0, 10.0
    # One step of the ascent goes as far as the paper's ten.
    fixed = cf.Counterfactual(clip=clip, lam=lam, normalize=normalize, steps=1, lr=0.1, unroll=True)
    flags = f"--clip {clip:g} --lam {lam:g} --window {window:g} --search-steps 1 --search-rate 0.1"
    return Tuned(
        f"counterfactual with {flags}{' --normalize-weights' * normalize}.",
        lambda task: dataclasses.replace(fixed, eps=task.eps, ordinary_steps=task.ordinary_steps),
        ("prior", "eps", "ordinary_steps"),
        partners=True,
        window=window,
    )


def choose_objective(
    task: InterventionSettings, methods: Mapping[str, Method[Objective]]
) -> Objective:
    # A user's subclass may add a method, which starts from ordinary training.
    return methods.get(task.method, ERM).make(task)


def check_interventions(
    task: InterventionSettings, methods: Mapping[str, Method[Objective]]
) -> None:
    require_positive(task, "prior")
    require_range(task, 0, 1, "eps")
    if not min(task.window, task.clip) > 0:
        raise InputError("window and clip must be positive, or inf for no limit.")
    given = (n for n in ("search_rate", "search_steps") if getattr(task, n) is not None)
    require_range(task, 0, math.inf, "lam", "ordinary_steps", *given)
    if task.batch_size < 2 * task.accumulate and methods.get(task.method, ERM).partners:
        raise InputError(
            f"{task.method} takes partners from the batch, so batch_size / accumulate must be "
            "at least 2."
        )


def first_state(task: InterventionSettings, methods: Mapping[str, Method[Objective]]) -> cf.State:
    method = methods.get(task.method)
    window = method.window if isinstance(method, Tuned) else task.window
    return cf.init_state(cf.BetaPosterior(task.prior, task.prior, window))


def intervene(
    objective: Objective,
    encode: Callable[[Any, Any], dict[str, Any]],
    predict: Callable[..., cf.Prediction],
    model: Any,
    batch: Any,
    step: Step,
    *,
    modalities: Sequence[str] | None = None,
    idle: Array | bool = False,
    mixes_padding: bool = False,
    targets: Callable[[Any], Array] | None = None,
    pass_factual: bool = False,
) -> Output:
    """`Task.loss`, from the two halves of a model as `make_loss` takes them.

    A modality that is a tuple ends with the mask of its real positions. `Prediction.aux` holds
    any further metrics, and `idle` rows have no loss. With `mixes_padding`, a mix takes padding as
    zeros, so that mixup treats a long and a short example alike.
    """
    loss = cf.make_loss(
        encode,
        predict,
        objective,
        modalities=modalities,
        mask=None if mixes_padding else _masks,
        axis_name=step.axis_name,
        targets=targets,
        pass_factual=pass_factual,
    )
    _, (state, info) = loss(model, step.state, step.key, batch, where=step.where)
    losses = jnp.where(idle, 0, info.losses)
    mean = cf.risk(losses, where=step.where, axis_name=step.axis_name)
    count = lax.psum(jnp.sum(step.where), step.axis_name)
    variance = (losses - mean) ** 2 * count / jnp.maximum(count - 1, 1)
    metrics = {"accuracy": 100.0 * info.correct, "loss_variance": variance, **(info.aux or {})}
    metrics |= objective.metrics(info, step.number)
    if isinstance(metrics.get("weight"), tuple):
        # Only some steps are reweighted, and the paper's Figure 4 is about their variance.
        reweighted = jnp.asarray(metrics["weight"][1])
        metrics["loss_variance_reweighted"] = variance, reweighted
        metrics["loss_variance_ordinary"] = variance, jnp.logical_not(reweighted)
    return Output(losses, metrics, state)


def _masks(inputs: dict[str, Any]) -> dict[str, Array]:
    return {name: entry[-1] for name, entry in inputs.items() if isinstance(entry, tuple)}


def classified(logits: Array, labels: Array) -> cf.Prediction:
    log_prob = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]
    return cf.Prediction(log_prob, correct=logits.argmax(-1) == labels)


def held_out_output(prediction: cf.Prediction) -> Output:
    return Output(-prediction.log_prob, {"accuracy": 100.0 * jnp.asarray(prediction.correct)})
