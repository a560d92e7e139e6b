"""The vqa task's methods."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.counterfactual._objectives import Objective
from cvljax.data.vqa._question import ANSWER_TYPES
from cvljax.tasks._intervening import MIXING, Intervening
from cvljax.tasks.vqa._expert import Expert
from cvljax.tasks.vqa._model import Answered, Inputs, Model, VQANetwork
from cvljax.train import Output, Step
from cvljax.train._task import require_positive, require_range

_MODALITIES = {"both": ("question", "image"), "question": ("question",), "image": ("image",)}
_STRENGTHS = {
    "discount": cf.Discount.strength,
    "randimg": cf.RandImg.strength,
    "product": 0.5,
    "lmh": 0.03,
    "q-adv": 0.1,
}
# Clark et al. give each form of the entropy its own weight.
_LMH_WITH_SIGMOID = 0.36
_WITH_EXPERT = ("product", "lmh", "q-adv")


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQALoss(VQANetwork, Intervening):
    """The settings of the methods, the model and the loss."""

    methods: ClassVar[tuple[str, ...]] = ("discount", "erm", *MIXING, "randimg", *_WITH_EXPERT)
    method_help: ClassVar[Mapping[str, str]] = {
        **Intervening.method_help,
        "randimg": "Penalise the answer's probability under another image.",
        "product": "Train in a product of experts with a question-only head.",
        "lmh": "The same, with a learned power and a penalty on that head's entropy.",
        "q-adv": "Train against an adversarial question-only head, with a difference of entropies.",
    }

    strength: float | None = None
    """How hard discount (0.75), randimg (1), product (0.5), lmh (0.03) or q-adv (0.1) presses."""
    partners: int = cf.Discount.partners
    """discount: counterfactual images per question."""
    entropy_weight: float = 0.1
    """q-adv: the weight of the difference of entropies."""
    intervene_on: Literal["both", "question", "image"] = "both"
    """counterfactual, posterior and mixup: what is mixed with a partner."""
    mix: Literal["words", "encoding"] = "words"
    """Where a question is mixed. After the GRU, the ascent need not run it again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "partners")
        given = () if self.strength is None else ("strength",)
        require_range(self, 0, math.inf, "entropy_weight", *given)

    def check(self, path: Path | None) -> None:
        if not self._reads_images and self.method in _STRENGTHS:
            raise InputError(
                f"{self.method} moves a model's trust from the question to the image, but this "
                "one sees no image. Pass --method erm."
            )

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Model:
        model = Model(self, info, rngs)
        if self.method in _WITH_EXPERT:
            model.expert = nnx.data(Expert(*model.widths, model.sigmoid, rngs))
        return model

    @property
    def _strength(self) -> float:
        if self.strength is not None:
            return self.strength
        if (self.method, self.answer_loss) == ("lmh", "sigmoid"):
            return _LMH_WITH_SIGMOID
        return _STRENGTHS.get(self.method, 0.0)

    def _objective(self) -> Objective:
        if self.method == "discount":
            return cf.Discount(self._strength, partners=self.partners, **self._ascent())
        return cf.RandImg(self._strength) if self.method == "randimg" else super()._objective()

    def _score(self, logits: Array, batch: Any) -> tuple[Array, Array, Array]:
        """The log-probability, loss and credit. Soft answers count in proportion to their score."""
        answers, scores = batch["answers"], batch["scores"]
        given = jnp.take_along_axis(logits, answers, axis=-1)
        shares = scores / jnp.maximum(scores.sum(-1, keepdims=True), 1e-6)
        if self.answer_loss == "softmax":
            log_prob = jnp.sum(shares * (given - jax.nn.logsumexp(logits, -1, keepdims=True)), -1)
            loss = -log_prob
        else:
            log_prob = jnp.sum(shares * jax.nn.log_sigmoid(given), -1)
            loss = jax.nn.softplus(logits).sum(-1) - jnp.sum(scores * given, -1)
        credit = jnp.sum(scores * (answers == jnp.argmax(logits, -1, keepdims=True)), -1)
        return log_prob, loss, credit

    def _predict(self, model: Model, inputs: Inputs, batch: Any, keys: Array) -> cf.Prediction:
        seen = model(inputs, keys)
        log_prob, loss, credit = self._score(seen.logits, batch)
        if model.expert is not None:
            loss = self._expert_loss(model.expert, seen, batch)
        return cf.Prediction(log_prob, loss, credit, self._costs(seen), seen.logits, model.sigmoid)

    def _expert_loss(self, expert: Expert, seen: Answered, batch: Any) -> Array:
        def loss(logits: Array) -> Array:
            return self._score(logits, batch)[1]

        if self.method == "q-adv":
            return expert.adversary(seen, loss, self._strength, self.entropy_weight)
        method = expert.product if self.method == "product" else expert.learned_mixin
        return method(seen, loss, self._strength)

    def loss(self, model: Model, batch: Any, step: Step) -> Output:
        modalities = _MODALITIES[self.intervene_on if self.method in MIXING else "image"]
        words = self.mix == "words" and "question" in modalities
        # Under a softmax, a question with no answer in the vocabulary has nothing to discount.
        idle = ~jnp.any(batch["scores"] > 0, -1) & (self.method == "discount" and not model.sigmoid)
        # Every pass shares one dropout mask, so a weight measures the intervention alone.
        return self._intervene(
            lambda model, batch: model.encode(batch, step.keys, words=words),
            lambda model, inputs, batch: self._predict(model, inputs, batch, step.keys),
            model,
            batch,
            step,
            modalities=modalities,
            idle=idle,
        )

    def _costs(self, seen: Answered) -> dict[str, Any]:
        latent = self.attention.startswith("latent")
        return {"decoder_calls": seen.calls, "certified": 100.0 * seen.exact} if latent else {}

    def evaluate(self, model: Model, batch: Any, step: Step) -> Output:
        seen = model(model.encode(batch))
        _, loss, credit = self._score(seen.logits, batch)
        by_type = {
            f"accuracy_{name.replace('/', '_')}": (100 * credit, batch["answer_type"] == index)
            for index, name in enumerate(ANSWER_TYPES)
        }
        return Output(loss, {"accuracy": 100 * credit, **by_type, **self._costs(seen)})
