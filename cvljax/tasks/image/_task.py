"""Image classification with interventions on the pixels."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, cast

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from cvljax import counterfactual as cf
from cvljax._io.storage import Location
from cvljax.counterfactual import Objective
from cvljax.report import Section
from cvljax.tasks._data_settings import NaturalSettings, check_fraction
from cvljax.tasks._interventions import (
    ERM,
    MIXING,
    InterventionSettings,
    check_interventions,
    choose_objective,
    classified,
    first_state,
    held_out_output,
    intervene,
    tuned,
)
from cvljax.tasks._methods import list_methods
from cvljax.tasks._optimizer import OptimizerSettings, check_optimizer, make_optimizer
from cvljax.tasks.image import _explain
from cvljax.tasks.image._batch_norm import BatchMoments
from cvljax.tasks.image._classifiers import Classifier
from cvljax.tasks.image._data import load_images
from cvljax.train import Data, Output, Step, Trained
from cvljax.train._task import Rows, as_path, require_positive, require_range

# CIFAR's 50,000 training images, less the tenth that is held out, in batches of 128.
_EPOCH = 45_000 / 128


def _unrolled(task: "ImageClassification") -> Objective:
    plain = cast(cf.Counterfactual, MIXING["counterfactual"].make(task))
    # A CPU's convolutions are several times faster outside a loop.
    return dataclasses.replace(plain, unroll="cpu")


METHODS = {
    "erm": ERM,
    **MIXING,
    "counterfactual": dataclasses.replace(MIXING["counterfactual"], make=_unrolled),
    # From experiments.cifar_tuning.
    "counterfactual-tuned": tuned(normalize=True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageClassification(OptimizerSettings, InterventionSettings, NaturalSettings):
    """Label an image, on CIFAR or on your own folders."""

    name: ClassVar[str] = "image"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {"steps": 30, "eval_every": 15, "batch_size": 16, "warm_steps": 0},
        "paper": {
            "network": "resnet-18",
            "batch_size": 128,
            "steps": round(250 * _EPOCH),
            "eval_every": round(_EPOCH),
            "learning_rate": 0.1,
            "rate_drops": (round(100 * _EPOCH),) * 2,
            "final_rate_share": 1.0,
            "warm_steps": 0,
            "weight_decay": 5e-4,
            "max_gradient_norm": math.inf,
            "shift": 4,
            "search_steps": 10,
            "search_rate": 0.01,
        },
    }
    queries: ClassVar[Mapping[str, type]] = {
        "predict": _explain.Images,
        "explain": _explain.Query,
    }

    steps: int = 2500
    """The number of updates."""
    eval_every: int = 250
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    network: Literal["narrow", "vgg-19", "resnet-18", "resnet-101", "densenet-121"] = "narrow"
    """narrow has five convolutions and 136,000 parameters. The others need an accelerator."""
    image_size: int = 32
    """The side that images are scaled to."""
    held_out: float = 0.1
    """The share of each class's training images for a val or test split that the files lack."""
    fraction: float = 1.0
    """The share of each class's training images to learn from."""
    shift: int = 2
    """Training moves each image by up to this many pixels each way."""
    mirror: bool = True
    """Whether training mirrors half of the images."""
    algorithm: Literal["adam", "adamax", "adagrad", "momentum", "sgd"] = "momentum"
    """The optimiser. momentum is SGD with a momentum of 0.9."""
    learning_rate: float = 0.05
    """The peak learning rate."""
    warm_steps: int = 100
    """The steps over which the learning rate rises from a fifth of itself."""
    weight_decay: float = 2e-3
    """On the matrices. It is decoupled for adam and adamax, and an L2 penalty for the others."""
    search_steps: int | None = 2
    """counterfactual: the steps of the ascent on u. The paper takes 10."""
    search_rate: float | None = 0.05
    """counterfactual: the step size of that ascent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "held_out")
        require_range(self, 0, 1, "held_out")
        require_range(self, 32 if self.network == "vgg-19" else 16, 1025, "image_size")
        require_range(self, 0, self.image_size, "shift")
        check_fraction(self.fraction)
        check_optimizer(self)
        check_interventions(self, METHODS)

    def load(self, path: Location | None, info: dict[str, Any] | None) -> Data:
        return load_images(self, as_path(path), info)

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Classifier:
        return Classifier(self.network, len(info["labels"]), rngs=rngs)

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self)

    def init_state(self, info: dict[str, Any], key: Array) -> cf.State:
        return first_state(self, METHODS)

    def objective(self) -> cf.Objective:
        """The method's objective. A subclass may give its own."""
        return choose_objective(self, METHODS)

    def loss(self, model: Classifier, batch: Any, step: Step) -> Output:
        objective, moments = self.objective(), BatchMoments(step.where, step.axis_name)

        def encode(_: Classifier, batch: Any) -> dict[str, Array]:
            return {
                "image": jax.vmap(functools.partial(_augment, self))(batch["pixels"], step.keys)
                / 255
            }

        def predict(
            given: Classifier, inputs: dict[str, Array], batch: Any, *, factual: bool
        ) -> cf.Prediction:
            if factual:
                logits = model(inputs["image"], moments)
            elif isinstance(objective, cf.Mixup):
                logits = given(inputs["image"], BatchMoments(step.where, step.axis_name))
            else:
                # With the factual statistics, each ascent is its own and u = 1 has weight 1.
                logits = model(inputs["image"], moments.frozen)
            return classified(logits, batch["label"])

        return intervene(objective, encode, predict, model, batch, step, pass_factual=True)

    def evaluate(self, model: Classifier, batch: Any, step: Step) -> Output:
        return held_out_output(classified(model(batch["pixels"] / 255), batch["label"]))

    def predict(self, trained: Trained, query: _explain.Images) -> Rows:
        return _explain.predict(self, trained, query, self.image_size)

    def explain(self, trained: Trained, query: _explain.Query) -> list[Section]:
        return _explain.explain(self, trained, query, self.image_size)


def _augment(task: ImageClassification, image: Array, key: Array) -> Array:
    moving, turning = jax.random.split(key)
    padded = jnp.pad(image, [(task.shift, task.shift)] * 2 + [(0, 0)], mode="reflect")
    corner = jax.random.randint(moving, (2,), 0, 2 * task.shift + 1)
    moved = lax.dynamic_slice(padded, (*corner, 0 * corner[0]), image.shape)
    return jnp.where(task.mirror & jax.random.bernoulli(turning), moved[:, ::-1], moved)
