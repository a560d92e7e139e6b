"""The semi-supervised VAE of Correia et al. (2020)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from numpy.typing import NDArray

from cvljax import latent
from cvljax._io.storage import Location
from cvljax.structures import Categorical
from cvljax.tasks._methods import list_methods
from cvljax.tasks.latent._grey_images import DIGITS, load_partly_labelled, reconstructions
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
from cvljax.tasks.latent._semisup_model import SemiSupervisedVAE
from cvljax.train import Data, Output, Split, Step
from cvljax.train._task import as_path, require_positive, require_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class SemisupVAE(EstimatorSettings):
    """A VAE on MNIST that learns the digit from few labels, summing over it where it has none."""

    name: ClassVar[str] = "semisup-vae"
    methods, method_help, method_settings = list_methods(recommending("sparsemax"))
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {"steps": 60, "warm_steps": 20, "eval_every": 20, "hidden": 32, "examples": 600},
        # 100 epochs of the 5,000 labelled images, then 200 of the 45,000 others.
        "paper": {
            "steps": 7900 + 140_800,
            "warm_steps": 7900,
            "eval_every": 704,
            "final_rate_share": 1.0,
            "classification_weight": 1.0,
            "unlabelled_weight": 9.0,
        },
        **{
            f"paper/{m}": {"learning_rate": 5e-4} for m in ("sparsemax", "k-sparsemax", "sparsemap")
        },
        **{f"paper/{m}": {"learning_rate": 1e-4} for m in ("sfe", "sfe-plus")},
    }

    steps: int = 15_000
    """The number of updates, the warm start included."""
    batch_size: int = 64
    """Labelled images per update, and as many unlabelled ones."""
    learning_rate: float = 1e-3
    """Adam's learning rate when the warm start ends."""
    final_rate_share: float = 0.02
    """The learning rate then falls along a cosine to this share of itself; 1 keeps it constant."""
    eval_every: int = 1000
    """Steps between validations. The lowest loss chooses the weights that are reported."""
    warm_steps: int = 3000
    """The first updates, which use the labelled images alone."""
    warm_learning_rate: float = 1e-3
    """Adam's learning rate in the warm start."""
    classification_weight: float = 50.0
    """The weight of the labels' loss. At 1, a young decoder's mistakes outvote the labels."""
    unlabelled_weight: float = 1.0
    """The weight of an unlabelled image's bound against a labelled one's."""
    weight_decay: float = 1e-5
    """The L2 penalty."""
    labelled: float = 0.1
    """The share of the training images that keep their label."""
    hidden: int = 128
    """The width of the encoder and the decoder; the classifier's is twice that."""
    style: int = 8
    """The width of the Gaussian latent variable."""
    k: int = 3
    """k-sparsemax: the most digits that are summed."""
    temperature_decay: float = 1e-4
    """gumbel and st-gumbel: the temperature is max(0.5, exp(-this * step))."""
    examples: int = dataclasses.field(default=12_000, metadata={"generates": True})
    """How many digits to generate when there is no data folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_estimators(self)
        require_positive(self, "warm_learning_rate", "labelled", "hidden", "style", "examples")
        weights = ("weight_decay", "classification_weight", "unlabelled_weight")
        require_range(self, 0, math.inf, "warm_steps", "final_rate_share", *weights)
        require_range(self, 0, 1, "labelled")

    @property
    def estimator(self) -> latent.Estimator:
        """The method, with those of the settings that it has."""
        return make_estimator(self)

    def check(self, path: Path | None) -> None:
        check_variable(self, Categorical(), DIGITS)

    def load(self, path: Location | None, info: dict[str, Any] | None) -> Data:
        return load_partly_labelled(self, as_path(path), info)

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> SemiSupervisedVAE:
        return SemiSupervisedVAE(info["pixels"], style=self.style, hidden=self.hidden, rngs=rngs)

    def optimizer(self) -> optax.GradientTransformation:
        after = max(self.steps - self.warm_steps, 1)
        rates = [
            optax.constant_schedule(self.warm_learning_rate),
            optax.cosine_decay_schedule(self.learning_rate, after, self.final_rate_share),
        ]
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay),
            # Moments from the warm start are far too small for the unlabelled term's gradients.
            _restart_at(self.warm_steps, optax.scale_by_adam()),
            optax.scale_by_learning_rate(optax.join_schedules(rates, [self.warm_steps])),
        )

    def init_state(self, info: dict[str, Any], key: Array) -> Any:
        return latent.init_state(self.estimator, key, info["pixels"])

    def loss(self, model: SemiSupervisedVAE, batch: Any, step: Step) -> Output:
        x, noise = _draw(self, batch["image"], step.keys, 0)
        supervised, accuracy = _labelled(self, model, x, noise, batch["label"])

        def unlabelled() -> tuple[latent.Estimate, Any]:
            return _unlabelled(self, model, *_draw(self, batch["unlabelled"], step.keys, 1), step)

        warm, blank = step.number < self.warm_steps, jax.eval_shape(unlabelled)[0]
        blank = jax.tree.map(jnp.zeros_like, blank)
        found, state = lax.cond(warm, lambda: (blank, step.state), unlabelled)
        metrics = {"accuracy": accuracy, **costs(self, DIGITS, found, ~warm)}
        return Output(supervised + self.unlabelled_weight * found.loss, metrics, state)

    def evaluate(self, model: SemiSupervisedVAE, batch: Any, step: Step) -> Output:
        """The training objective, with each image as both the labelled and the unlabelled one."""
        x, noise = _draw(self, batch["image"], step.keys, 0)
        supervised, accuracy = _labelled(self, model, x, noise, batch["label"])
        found, _ = _unlabelled(self, model, x, noise, step, training=False)
        metrics = {"accuracy": accuracy, "negative_elbo": found.loss, **costs(self, DIGITS, found)}
        return Output(supervised + self.unlabelled_weight * found.loss, metrics)

    def pictures(self, model: Any, splits: Mapping[str, Split]) -> Mapping[str, NDArray[np.uint8]]:
        return reconstructions(model, splits["val"])

    def review(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[str]:
        """A single digit is the aim here, and the labels keep the classifier learning."""
        return () if self.classification_weight else review(self, rows)


def _draw(task: SemisupVAE, images: Array, keys: Array, stream: int) -> tuple[Array, Array]:
    """Freshly binarised pixels, and the noise of the style."""

    def draw(image: Array, key: Array) -> tuple[Array, Array]:
        pixels, style = jax.random.split(jax.random.fold_in(key, stream))
        binary = jax.random.bernoulli(pixels, image / 255).astype(jnp.float32)
        return binary, jax.random.normal(style, (task.style,), jnp.float32)

    return jax.vmap(draw)(images, keys)


def _labelled(
    task: SemisupVAE, model: SemiSupervisedVAE, x: Array, noise: Array, labels: Array
) -> tuple[Array, Array]:
    scores = model.classifier(x)
    mistake = latent.label_loss(scores, labels, task.estimator)
    accuracy = 100.0 * (jnp.argmax(scores, -1) == labels)
    loss = model.negative_elbo(x, labels, noise) + task.classification_weight * mistake
    return loss, accuracy


def _unlabelled(
    task: SemisupVAE,
    model: SemiSupervisedVAE,
    x: Array,
    noise: Array,
    step: Step,
    training: bool = True,
) -> tuple[latent.Estimate, Any]:
    """An estimate whose loss is the negative ELBO, under a uniform prior over the digit."""

    def decode(row: tuple[Array, Array], z: Array) -> tuple[Array, None]:
        return model.negative_elbo(row[0], z, row[1]), None

    found, state = estimate(
        task, Categorical(), decode, model.classifier(x), (x, noise), x, step, training
    )
    bound = found.loss - found.entropy + math.log(model.classes)
    return dataclasses.replace(found, loss=bound), state


def _restart_at(step: int, inner: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count, old = state
        kept = optax.tree.where(count == step, inner.init(grads), old)
        updates, new = inner.update(grads, kept, params)
        return updates, (count + 1, new)

    return optax.GradientTransformation(lambda p: (jnp.zeros((), jnp.int32), inner.init(p)), update)
