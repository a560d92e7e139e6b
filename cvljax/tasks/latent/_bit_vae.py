"""The bit-vector VAE of Correia et al. (2020)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from cvljax import latent
from cvljax._io.storage import Location
from cvljax.structures import BitVector
from cvljax.tasks._methods import list_methods
from cvljax.tasks.latent._bit_model import BitVAE
from cvljax.tasks.latent._grey_images import load_unlabelled, reconstructions
from cvljax.tasks.latent._latent import (
    EstimatorSettings,
    check_estimators,
    check_variable,
    costs,
    estimate,
    make_estimator,
    recommending,
    review,
)
from cvljax.train import Data, Output, Split, Step
from cvljax.train._task import Metrics, as_path, require_positive, require_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class BitVectorVAE(EstimatorSettings):
    """A VAE on Fashion-MNIST that describes each image by a vector of bits."""

    name: ClassVar[str] = "bit-vae"
    methods, method_help, method_settings = list_methods(recommending("k-sparsemax"))
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {
            "steps": 20,
            "eval_every": 10,
            "batch_size": 8,
            "bits": 4,
            "hidden": 16,
            "examples": 96,
            "samples": 8,
        },
        # 100 epochs of 55,000 images.
        "paper": {
            "steps": 86_000,
            "eval_every": 860,
            "learning_rate": 1e-3,
            "evaluated": None,
            "scored": None,
        },
        **{f"paper/{method}": {"learning_rate": 2e-3} for method in ("k-sparsemax", "sparsemap")},
    }

    steps: int = 3000
    """The number of updates."""
    learning_rate: float = 2e-3
    """Adam's learning rate."""
    eval_every: int = 500
    """Steps between validations. The best ELBO chooses the weights that are reported."""
    bits: int = 32
    """The number of latent bits. dense and sparsemax take at most 16."""
    budget: int | None = None
    """The most bits that the encoder may switch on."""
    score_penalty: float = 0.0
    """A slower start, such as 0.1: the first weight of the squared scores in the loss. It falls to
    zero by four fifths of the steps, and until then keeps a sparse support from collapsing."""
    hidden: int = 128
    """The width of the encoder and the decoder."""
    evaluated: int | None = 1024
    """How many of the first validation and test images are used; None for all."""
    scored: int | None = 128
    """How many of the first test images give bits_per_dim; None for all that are evaluated."""
    samples: int = 1024
    """Importance samples for each of those."""
    examples: int = dataclasses.field(default=12_000, metadata={"generates": True})
    """How many digits to generate when there is no data folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_estimators(self)
        limits = (
            name for name in ("budget", "evaluated", "scored") if getattr(self, name) is not None
        )
        require_positive(self, "bits", "hidden", "samples", "examples", *limits)
        require_range(self, 0, math.inf, "score_penalty")

    @property
    def estimator(self) -> latent.Estimator:
        """The method, with those of the settings that it has."""
        return make_estimator(self)

    def check(self, path: Path | None) -> None:
        check_variable(self, BitVector(self.budget), self.bits)

    def load(self, path: Location | None, info: dict[str, Any] | None) -> Data:
        return load_unlabelled(self, as_path(path), info)

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> BitVAE:
        return BitVAE(info["pixels"], self.bits, hidden=self.hidden, rngs=rngs)

    def init_state(self, info: dict[str, Any], key: Array) -> Any:
        return latent.init_state(self.estimator, key, info["pixels"])

    def loss(self, model: BitVAE, batch: Any, step: Step) -> Output:
        return _bound(self, model, batch["image"], step, training=True)

    def evaluate(self, model: BitVAE, batch: Any, step: Step) -> Output:
        return _bound(self, model, batch["image"], step, training=False)

    def assess(self, model: BitVAE, batch: Any, step: Step) -> Metrics:
        images, prior = batch["image"], -self.bits * math.log(2)
        likelihood = latent.log_likelihood(
            lambda image, z: prior - model.distortion(image, z),
            model.encoder(images.astype(jnp.float32) / 255),
            images,
            self.estimator,
            structure=BitVector(self.budget),
            key=step.keys,
            samples=self.samples,
        )
        return {"bits_per_dim": _per_dim(-likelihood, images)}

    def pictures(self, model: Any, splits: Mapping[str, Split]) -> Mapping[str, NDArray[np.uint8]]:
        return reconstructions(model, splits["val"], budget=self.budget)

    def review(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[str]:
        return review(
            self, rows, "a larger --score-penalty, such as 0.1, or a lower --learning-rate"
        )


def _bound(task: BitVectorVAE, model: BitVAE, images: Array, step: Step, training: bool) -> Output:
    """The negative ELBO under a uniform prior, in nats."""
    x = images.astype(jnp.float32) / 255
    scores = model.encoder(x)
    found, state = estimate(
        task,
        BitVector(task.budget),
        lambda image, z: (model.distortion(image, z), None),
        scores,
        images,
        x,
        step,
        training,
    )
    rate = task.bits * math.log(2) - found.entropy
    bound = found.loss + rate
    metrics = {"distortion": found.loss, "rate": rate, "elbo_bits_per_dim": _per_dim(bound, x)}
    if training and task.score_penalty:
        left = jnp.maximum(1 - step.number / (0.8 * task.steps), 0)
        bound += task.score_penalty * left * jnp.sum(scores**2, axis=-1)
    return Output(bound, {**metrics, **costs(task, task.bits, found)}, state)


def _per_dim(nats: Array, images: Array) -> Array:
    return nats / (images.shape[-1] * math.log(2))
