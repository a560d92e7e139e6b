"""The vqa task's methods."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.counterfactual import Objective
from cvljax.tasks._interventions import DISCOUNT, ERM, MIXING, ascent, tuned
from cvljax.tasks._methods import Method
from cvljax.tasks.vqa._data import reads_images
from cvljax.tasks.vqa._expert import CFVQA, Expert, Loss, RUBi, WithoutDirectEffect
from cvljax.tasks.vqa._model import Answered, Model

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA


def _strength(task: "VQA", default: float) -> float:
    return default if task.strength is None else task.strength


def _discount(task: "VQA") -> Objective:
    strength = _strength(task, cf.Discount.strength)
    return cf.Discount(strength, partners=task.partners, **ascent(task))


def _rivals(batch: Any) -> Any:
    return batch["rivals"]


def _product(task: "VQA", expert: Expert, seen: Answered, loss: Loss) -> Array:
    return expert.product(seen, loss, _strength(task, 0.5))


def _learned_mixin(task: "VQA", expert: Expert, seen: Answered, loss: Loss) -> Array:
    # Clark et al. give each form of the entropy its own weight.
    weight = _strength(task, 0.36 if expert.sigmoid else 0.03)
    return expert.learned_mixin(seen, loss, weight, task.max_power)


def _adversary(task: "VQA", expert: Expert, seen: Answered, loss: Loss) -> Array:
    return expert.adversary(seen, loss, _strength(task, 0.1), task.entropy_weight)


def _expert(task: "VQA", model: Model, rngs: nnx.Rngs) -> Expert:
    return Expert(*model.widths, model.sigmoid, rngs)


@dataclasses.dataclass(frozen=True)
class WithExpert(Method[Objective]):
    """A method whose loss takes in a question-only head."""

    _: dataclasses.KW_ONLY
    loss: Callable[["VQA", Any, Answered, Loss], Array]
    expert: Callable[["VQA", Model, nnx.Rngs], nnx.Module] = _expert
    model: type[Model] = Model


METHODS: dict[str, Method[Objective]] = {
    "discount": Method(DISCOUNT.help, _discount, (*DISCOUNT.settings, "partners"), partners=True),
    "erm": ERM,
    **{
        name: dataclasses.replace(method, settings=(*method.settings, "intervene_on", "mix"))
        for name, method in {**MIXING, "counterfactual-tuned": tuned()}.items()
    },
    "randimg": Method(
        "Penalise the answer's probability under another image.",
        lambda task: cf.RandImg(_strength(task, cf.RandImg.strength)),
        ("strength",),
        partners=True,
    ),
    "product": WithExpert(
        "Train in a product of experts with a question-only head.",
        ERM.make,
        ("strength",),
        loss=_product,
    ),
    "lmh": WithExpert(
        "The same, with a learned power and a penalty on that head's entropy.",
        ERM.make,
        ("strength", "max_power"),
        loss=_learned_mixin,
    ),
    "q-adv": WithExpert(
        "Train against an adversarial question-only head, with a difference of entropies.",
        ERM.make,
        ("strength", "entropy_weight"),
        loss=_adversary,
    ),
    "rubi": WithExpert(
        "RUBi: train on logits that a question-only head has masked.",
        ERM.make,
        ("strength",),
        loss=lambda task, expert, seen, loss: expert.loss(seen, loss, _strength(task, 1.0)),
        expert=lambda task, model, rngs: RUBi(model.widths[0], model.widths[2], rngs),
    ),
    "cf-vqa": WithExpert(
        "CF-VQA: train with a head for each modality, and predict without the question's.",
        ERM.make,
        ("strength",),
        loss=lambda task, expert, seen, loss: expert.loss(seen, loss),
        expert=lambda task, model, rngs: CFVQA(*model.widths, _strength(task, 1.0), rngs),
        model=WithoutDirectEffect,
    ),
    "css": Method(
        "CSS: hide the decisive regions or words, and train on giving up the answer.",
        lambda task: cf.CSS(_strength(task, cf.CSS.strength), positions=task.decisive),
        ("strength", "decisive", "intervene_on"),
    ),
    "rival": Method(
        "Ours: under another image, prefer another answer that suits the question.",
        lambda task: cf.Rival(_rivals, _strength(task, cf.Rival.strength)),
        ("strength", "rivals_by"),
        partners=True,
    ),
}


def check_method(task: "VQA") -> None:
    if not reads_images(task) and "strength" in METHODS.get(task.method, ERM).settings:
        raise InputError(
            f"{task.method} moves a model's trust from the question to the image, but this "
            "one sees no image. Pass --method erm."
        )
    if task.method == "cf-vqa" and task.answer_loss != "softmax":
        raise InputError("cf-vqa fuses its branches under a softmax. Pass --answer-loss softmax.")
    if task.subtract_prior:
        raise InputError("--subtract-prior changes no training. Give it to evaluate or predict.")
