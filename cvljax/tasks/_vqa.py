"""Visual question answering with UpDn, trained as in Abbasnejad et al. (2020)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax._errors import InputError
from cvljax.data._question import ANSWER_TYPES
from cvljax.data._vocabulary import PADDING
from cvljax.nn import UpDn
from cvljax.nn._layers import PatchEncoder, dropout
from cvljax.tasks._vqa_data import VQAData
from cvljax.train import Output, Step
from cvljax.train._task import require_positive, require_range

_MODALITIES = {"both": ("question", "image"), "question": ("question",), "image": ("image",)}


class Model(nnx.Module):
    """UpDn behind the standardisation and projection of the regions."""

    def __init__(self, task: "VQA", info: dict[str, Any], rngs: nnx.Rngs) -> None:
        self.mean = nnx.Variable(jnp.array(info["mean"], jnp.float32))
        self.scale = nnx.Variable(jnp.array(info["scale"], jnp.float32))
        self.blind = info["source"] == "blank"
        width = task.region_width or len(info["mean"])
        layers: list[Any] = []
        if info["source"] == "scratch":
            layers = [PatchEncoder(width, rngs=rngs)]
        elif task.region_width:
            layers = [nnx.Linear(len(info["mean"]), width, rngs=rngs)]
        self.project = nnx.data(layers)
        usual = 0.6 if info["source"] == "resnet18" else 0.0
        self.region_dropout = usual if task.region_dropout is None else task.region_dropout
        self.updn = UpDn(
            len(info["words"]),
            len(info["answers"]),
            width,
            embedding=task.embedding,
            hidden=task.hidden,
            attention_dropout=task.attention_dropout,
            dropout=task.dropout,
            rngs=rngs,
        )

    def encode(self, batch: Any, keys: Array | None = None) -> dict[str, tuple[Array, Array]]:
        """Each modality's embeddings and its mask of real positions."""
        regions = (batch["regions"] - self.mean[...]) / self.scale[...]
        if self.blind:
            # Zeros would switch the product with the question off for good.
            regions = jnp.ones_like(regions)
        elif self.region_dropout:
            # One mask per image: whole channels drop out of all its regions.
            regions *= dropout(jnp.ones_like(regions[:, :1]), self.region_dropout, keys, 2)
        for layer in self.project:
            regions = layer(regions)
        return {
            "question": (self.updn.embed(batch["tokens"]), batch["tokens"] != PADDING),
            "image": (regions, batch["region_mask"]),
        }

    def __call__(self, inputs: Mapping[str, Any], keys: Array | None = None) -> Array:
        (words, word_mask), (regions, region_mask) = inputs["question"], inputs["image"]
        return self.updn(words, word_mask, regions, region_mask, keys=keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQA(VQAData):
    """Answer questions about images with UpDn, with or without counterfactual training."""

    name: ClassVar[str] = "vqa"
    methods: ClassVar[tuple[str, ...]] = ("counterfactual", "erm", "mixup", "posterior")
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {
            "steps": 40,
            "eval_every": 20,
            "batch_size": 32,
            "hidden": 32,
            "embedding": 16,
            "region_width": 16,
            "image_size": 64,
            "examples": 512,
            "search_steps": 2,
        },
        # 30 epochs of VQA-CP v2's 438,000 questions, less the twentieth that is held out.
        "paper": {
            "steps": 24_390,
            "eval_every": 813,
            "batch_size": 512,
            "algorithm": "adamax",
            "learning_rate": 2e-3,
            "final_rate_share": 1.0,
            "weight_decay": 0.0,
            "hidden": 1024,
            "embedding": 300,
            "region_width": 0,
            "attention_dropout": 0.2,
            "region_dropout": 0.0,
            "dropout": 0.5,
            "answer_loss": "sigmoid",
            "image_size": 224,
            "held_out": 0.05,
            "max_words": 14,
            "min_word_count": 1,
            "min_answer_count": 9,
        },
    }

    steps: int = 1600
    """The number of updates."""
    batch_size: int = 64
    """Questions per update, over all devices."""
    algorithm: Literal["adam", "adamax"] = "adam"
    """The optimiser."""
    learning_rate: float = 3e-3
    """The first step's rate."""
    final_rate_share: float = 0.02
    """The rate falls along a cosine to this share of itself; 1 keeps it constant."""
    weight_decay: float = 0.1
    """Decoupled weight decay, on the matrices."""
    eval_every: int = 100
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    max_gradient_norm: float = 0.25
    """Longer gradients are scaled down to this."""
    hidden: int = 128
    """The width of the GRU and of the joint layers."""
    embedding: int = 64
    """The width of a word embedding."""
    region_width: int = 64
    """Regions are first projected to this width, which saves time; 0 keeps theirs."""
    region_dropout: float | None = None
    """The dropout rate of the regions' features; by default 0.6 for the ResNet's, else 0."""
    attention_dropout: float = 0.0
    """The dropout rate before the attention scores."""
    dropout: float = 0.5
    """The dropout rate before the answer scores."""
    answer_loss: Literal["softmax", "sigmoid"] = "softmax"
    """Cross-entropy over the answers, or the paper's sum of binary ones, which starts slower."""
    intervene_on: Literal["both", "question", "image"] = "both"
    """What is mixed with a partner."""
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
    search_rate: float = 0.01
    """The rate of the ascent on u."""
    search_steps: int = 10
    """The steps of the ascent on u."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_gradient_norm", "hidden", "embedding", "prior")
        require_range(self, 0, 1, "attention_dropout", "dropout", "eps")
        if self.region_dropout is not None:
            require_range(self, 0, 1, "region_dropout")
        if not min(self.window, self.clip) > 0:
            raise InputError("window and clip must be positive, or inf for no limit.")
        counts = ("region_width", "ordinary_steps", "search_steps")
        require_range(self, 0, math.inf, "lam", "search_rate", *counts)
        require_range(self, 0, math.inf, "final_rate_share", "weight_decay")

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Model:
        return Model(self, info, rngs)

    def init_state(self, info: dict[str, Any], key: Array) -> cf.State:
        return cf.init_state(cf.BetaPosterior(self.prior, self.prior, self.window))

    def optimizer(self) -> optax.GradientTransformation:
        update = {"adam": optax.adamw, "adamax": optax.adamaxw}[self.algorithm](
            optax.cosine_decay_schedule(self.learning_rate, self.steps, self.final_rate_share),
            weight_decay=self.weight_decay,
            mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        )
        return optax.chain(optax.clip_by_global_norm(self.max_gradient_norm), update)

    def _objective(self) -> cf.ERM | cf.Mixup | cf.Posterior:
        if self.method in ("erm", "mixup"):
            return cf.ERM() if self.method == "erm" else cf.Mixup(self.prior)
        shared: Any = {"clip": self.clip, "eps": self.eps, "ordinary_steps": self.ordinary_steps}
        if self.method == "posterior":
            return cf.Posterior(**shared)
        return cf.Counterfactual(
            lam=self.lam, lr=self.search_rate, steps=self.search_steps, **shared
        )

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

    def loss(self, model: Model, batch: Any, step: Step) -> Output:
        # Every pass shares one dropout mask, so a weight measures the intervention alone.
        loss = cf.make_loss(
            lambda model, batch: model.encode(batch, step.keys),
            lambda model, inputs, batch: cf.Prediction(
                *self._score(model(inputs, step.keys), batch)
            ),
            self._objective(),
            modalities=_MODALITIES[self.intervene_on],
            mask=lambda inputs: {name: mask for name, (_, mask) in inputs.items()},
            axis_name=step.axis_name,
        )
        _, (state, info) = loss(model, step.state, step.key, batch, where=step.where)
        metrics: dict[str, Any] = {"accuracy": 100 * info.correct}
        if self.method in ("posterior", "counterfactual"):
            reweighted = step.number % (self.ordinary_steps + 1) == self.ordinary_steps
            metrics["weight"] = info.weights, reweighted
            metrics |= {f"u_{name}": (u, reweighted) for name, u in info.u.items()}
        return Output(info.losses, metrics, state)

    def evaluate(self, model: Model, batch: Any, step: Step) -> Output:
        _, loss, credit = self._score(model(model.encode(batch)), batch)
        by_type = {
            f"accuracy_{name.replace('/', '_')}": (100 * credit, batch["answer_type"] == index)
            for index, name in enumerate(ANSWER_TYPES)
        }
        return Output(loss, {"accuracy": 100 * credit, **by_type})
