"""The vqa task's loss and metrics."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax.data.vqa import ANSWER_TYPES
from cvljax.tasks._apply import apply
from cvljax.tasks._interventions import ERM, intervene
from cvljax.tasks.vqa._methods import METHODS, WithExpert
from cvljax.tasks.vqa._model import Answered, Inputs, Model
from cvljax.train import Output, Step

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

_MODALITIES = {"both": ("question", "image"), "question": ("question",), "image": ("image",)}


def build(task: "VQA", info: dict[str, Any], rngs: nnx.Rngs) -> Model:
    if not isinstance(method := METHODS.get(task.method), WithExpert):
        return Model(task, info, rngs)
    model = method.model(task, info, rngs)
    model.expert = nnx.data(method.expert(task, model, rngs))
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
        # A model may predict through its expert, whose loss takes the network's own logits.
        own = seen if method.model is Model else Model.__call__(model, inputs, keys)
        loss = method.loss(task, model.expert, own, lambda logits: _score(task, logits, batch)[1])
    return cf.Prediction(log_prob, loss, credit, _costs(task, seen), seen.logits, model.sigmoid)


def loss(task: "VQA", model: Model, batch: Any, step: Step) -> Output:
    reads = METHODS.get(task.method, ERM).settings
    modalities = _MODALITIES[task.intervene_on if "intervene_on" in reads else "image"]
    words = "question" in modalities and (task.mix == "words" or "mix" not in reads)
    # Under a softmax, a question with no answer in the vocabulary has nothing to discount.
    idle = ~jnp.any(batch["scores"] > 0, -1) & (task.method == "discount" and not model.sigmoid)
    # Every pass shares one dropout mask, so a weight measures the intervention alone.
    return intervene(
        task.objective(),
        lambda model, batch: model.encode(batch, step.keys, words=words),
        lambda model, inputs, batch: _predict(task, model, inputs, batch, step.keys),
        model,
        batch,
        step,
        modalities=modalities,
        idle=idle,
        targets=lambda batch: _targets(batch, model.widths[-1]),
    )


def _targets(batch: Any, answers: int) -> Array:
    """Every answer's score, from those of the few that were given."""
    given = batch["answers"][..., None] == jnp.arange(answers)[None, None]
    return jnp.sum(jnp.where(given, batch["scores"][..., None], 0), axis=1)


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
    # A question whose answer the model cannot give has no loss, which must not count as zero.
    known = loss, jnp.any(batch["scores"] > 0, -1)
    return Output(loss, {"loss": known, "accuracy": 100 * credit, **by_type, **_costs(task, seen)})


def accuracy(task: "VQA", model: Model, batch: Any) -> Any:
    return evaluate(task, model, batch).metrics["accuracy"]


def _weighted_metrics(task: "VQA", model: Model, batch: Any) -> dict[str, tuple[Array, Array]]:
    metrics: Any = evaluate(task, model, batch).metrics.items()
    return {n: x if isinstance(x, tuple) else (x, jnp.ones(len(x))) for n, x in metrics}


def measure(task: "VQA", model: Model, split: Any) -> dict[str, float]:
    """The means of `evaluate`, for a model that is not the one that the trainer holds."""
    rows = apply(_weighted_metrics, task, model, split, verbose=False)
    columns = {name: np.array([row[name] for row in rows], np.float64).T for name in rows[0]}
    return {name: float(np.average(x, weights=w)) for name, (x, w) in columns.items() if w.any()}
