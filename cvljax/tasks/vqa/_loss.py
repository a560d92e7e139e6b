"""The vqa task's loss and metrics."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax.data.vqa import ANSWER_TYPES
from cvljax.tasks._interventions import MIXING, choose_objective, intervene
from cvljax.tasks.vqa._expert import Expert
from cvljax.tasks.vqa._methods import METHODS, WithExpert
from cvljax.tasks.vqa._model import Answered, Inputs, Model
from cvljax.train import Output, Step

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

_MODALITIES = {"both": ("question", "image"), "question": ("question",), "image": ("image",)}


def build(task: "VQA", info: dict[str, Any], rngs: nnx.Rngs) -> Model:
    model = Model(task, info, rngs)
    if isinstance(METHODS.get(task.method), WithExpert):
        model.expert = nnx.data(Expert(*model.widths, model.sigmoid, rngs))
    return model


def _score(task: "VQA", logits: Array, batch: Any) -> tuple[Array, Array, Array]:
    """The log-probability, loss and credit. Soft answers count in proportion to their score."""
    answers, scores = batch["answers"], batch["scores"]
    given = jnp.take_along_axis(logits, answers, axis=-1)
    shares = scores / jnp.maximum(scores.sum(-1, keepdims=True), 1e-6)
    if task.answer_loss == "softmax":
        log_prob = jnp.sum(shares * (given - jax.nn.logsumexp(logits, -1, keepdims=True)), -1)
        loss = -log_prob
    else:
        log_prob = jnp.sum(shares * jax.nn.log_sigmoid(given), -1)
        loss = jax.nn.softplus(logits).sum(-1) - jnp.sum(scores * given, -1)
    credit = jnp.sum(scores * (answers == jnp.argmax(logits, -1, keepdims=True)), -1)
    return log_prob, loss, credit


def _predict(task: "VQA", model: Model, inputs: Inputs, batch: Any, keys: Array) -> cf.Prediction:
    seen = model(inputs, keys)
    log_prob, loss, credit = _score(task, seen.logits, batch)
    if isinstance(method := METHODS.get(task.method), WithExpert):
        loss = method.loss(task, model.expert, seen, lambda logits: _score(task, logits, batch)[1])
    return cf.Prediction(log_prob, loss, credit, _costs(task, seen), seen.logits, model.sigmoid)


def loss(task: "VQA", model: Model, batch: Any, step: Step) -> Output:
    modalities = _MODALITIES[task.intervene_on if task.method in MIXING else "image"]
    words = task.mix == "words" and "question" in modalities
    # Under a softmax, a question with no answer in the vocabulary has nothing to discount.
    idle = ~jnp.any(batch["scores"] > 0, -1) & (task.method == "discount" and not model.sigmoid)
    # Every pass shares one dropout mask, so a weight measures the intervention alone.
    return intervene(
        choose_objective(task, METHODS),
        lambda model, batch: model.encode(batch, step.keys, words=words),
        lambda model, inputs, batch: _predict(task, model, inputs, batch, step.keys),
        model,
        batch,
        step,
        modalities=modalities,
        idle=idle,
    )


def _costs(task: "VQA", seen: Answered) -> dict[str, Any]:
    latent = task.attention.startswith("latent")
    return {"decoder_calls": seen.calls, "certified": 100.0 * seen.exact} if latent else {}


def evaluate(task: "VQA", model: Model, batch: Any) -> Output:
    seen = model(model.encode(batch))
    _, loss, credit = _score(task, seen.logits, batch)
    by_type = {
        f"accuracy_{name.replace('/', '_')}": (100 * credit, batch["answer_type"] == index)
        for index, name in enumerate(ANSWER_TYPES)
    }
    return Output(loss, {"accuracy": 100 * credit, **by_type, **_costs(task, seen)})


def accuracy(task: "VQA", model: Model, batch: Any) -> Any:
    return evaluate(task, model, batch).metrics["accuracy"]
