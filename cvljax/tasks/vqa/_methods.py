"""The vqa task's methods."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from jax import Array

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.counterfactual._objectives import Objective
from cvljax.tasks._interventions import DISCOUNT, ERM, MIXING, ascent
from cvljax.tasks._methods import Method
from cvljax.tasks.vqa._data import reads_images
from cvljax.tasks.vqa._expert import Expert, Loss
from cvljax.tasks.vqa._model import Answered

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA


def _strength(task: "VQA", default: float) -> float:
    return default if task.strength is None else task.strength


def _discount(task: "VQA") -> Objective:
    strength = _strength(task, cf.Discount.strength)
    return cf.Discount(strength, partners=task.partners, **ascent(task))


def _product(task: "VQA", expert: Expert, seen: Answered, loss: Loss) -> Array:
    return expert.product(seen, loss, _strength(task, 0.5))


def _learned_mixin(task: "VQA", expert: Expert, seen: Answered, loss: Loss) -> Array:
    # Clark et al. give each form of the entropy its own weight.
    return expert.learned_mixin(seen, loss, _strength(task, 0.36 if expert.sigmoid else 0.03))


def _adversary(task: "VQA", expert: Expert, seen: Answered, loss: Loss) -> Array:
    return expert.adversary(seen, loss, _strength(task, 0.1), task.entropy_weight)


@dataclasses.dataclass(frozen=True)
class WithExpert(Method[Objective]):
    """A method whose loss takes in a question-only head."""

    loss: Callable[["VQA", Expert, Answered, Loss], Array] = dataclasses.field(kw_only=True)


METHODS: dict[str, Method[Objective]] = {
    "discount": Method(DISCOUNT.help, _discount, (*DISCOUNT.settings, "partners")),
    "erm": ERM,
    **{
        name: dataclasses.replace(method, settings=(*method.settings, "intervene_on", "mix"))
        for name, method in MIXING.items()
    },
    "randimg": Method(
        "Penalise the answer's probability under another image.",
        lambda task: cf.RandImg(_strength(task, cf.RandImg.strength)),
        ("strength",),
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
        ("strength",),
        loss=_learned_mixin,
    ),
    "q-adv": WithExpert(
        "Train against an adversarial question-only head, with a difference of entropies.",
        ERM.make,
        ("strength", "entropy_weight"),
        loss=_adversary,
    ),
}


def check_method(task: "VQA") -> None:
    if not reads_images(task) and "strength" in METHODS.get(task.method, ERM).settings:
        raise InputError(
            f"{task.method} moves a model's trust from the question to the image, but this "
            "one sees no image. Pass --method erm."
        )
