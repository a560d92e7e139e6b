"""Navigation for embodied question answering, learned from shortest paths."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.counterfactual._objectives import Objective
from cvljax.data.episodes._episodes import ACTIONS
from cvljax.tasks._intervening import MIXING, Intervening
from cvljax.tasks._optimized import Optimized
from cvljax.tasks.eqa._navigator import Navigator
from cvljax.tasks.eqa._walks import EQAWalks, Query
from cvljax.train import Output, Step
from cvljax.train._task import require_positive, require_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class EQA(EQAWalks, Optimized, Intervening):
    """Walk to what a question asks about, in a house that was never seen."""

    name: ClassVar[str] = "eqa"
    methods: ClassVar[tuple[str, ...]] = ("erm", *MIXING, "discount")
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {
            "steps": 20,
            "eval_every": 10,
            "batch_size": 8,
            "hidden": 16,
            "view_size": 16,
            "houses": 4,
            "val_houses": 1,
            "test_houses": 2,
            "buckets": 1,
            "walks": 8,
            "search_steps": 2,
        },
        # 30 epochs of 6,912 questions.
        "paper": {
            "steps": 10_368,
            "eval_every": 346,
            "batch_size": 20,
            "algorithm": "adamax",
            "learning_rate": 1e-3,
            "final_rate_share": 1.0,
            "hidden": 1024,
            "gated": False,
            "inflection_weight": 1.0,
        },
    }
    queries: ClassVar[Mapping[str, type]] = {"predict": Query, "explain": Query}
    _mixes_padding: ClassVar[bool] = True

    steps: int = 6000
    """The number of updates."""
    batch_size: int = 12
    """Episodes per update, over all devices."""
    learning_rate: float = 5e-3
    """The first step's rate."""
    max_gradient_norm: float = 1.0
    """Longer gradients are scaled down to this; inf for no limit."""
    eval_every: int = 1000
    """Steps between validations. The best loss chooses the weights that are reported."""
    hidden: int = 64
    """The width of each GRU layer."""
    gated: bool = True
    """Whether the question scales the view's features, so that what it names stands out."""
    question: bool = True
    """Whether the agent is told the question."""
    inflection_weight: float = 3.0
    """How much more an action counts if it differs from the last (Wijmans et al., 2019)."""
    prior: float = 0.75
    """u has the prior Beta(prior, prior), from which mixup draws too."""
    strength: float = cf.Discount.strength
    """discount: how hard it presses."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "hidden", "inflection_weight")
        require_range(self, 0, math.inf, "strength")

    def check(self, path: Path | None) -> None:
        super().check(path)
        if self.method == "discount" and not self.question:
            raise InputError("discount moves trust from the question to the view, so it needs one.")

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Navigator:
        sizes = self.question * len(info["words"]), len(ACTIONS), self.view_size, self.hidden
        return Navigator(*sizes, gated=self.gated, rngs=rngs)

    def _objective(self) -> Objective:
        if self.method == "discount":
            return cf.Discount(self.strength, **self._ascent())
        return super()._objective()

    def _predict(self, model: Navigator, inputs: dict[str, Any], batch: Any) -> cf.Prediction:
        """A path's probability is a geometric mean of its actions', so length does not count."""
        real, actions = batch["actions"] >= 0, jnp.maximum(batch["actions"], 0)
        last = jnp.pad(actions[:, :-1], [(0, 0), (1, 0)], constant_values=len(ACTIONS))
        logits, _ = model(inputs["image"][0], inputs["question"], last)
        each = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], -1)[..., 0]
        weights = real * jnp.where(actions == last, 1, self.inflection_weight)
        right = jnp.mean(logits.argmax(-1) == actions, axis=1, where=real)
        return cf.Prediction(jnp.average(each, axis=1, weights=weights), correct=right)

    def loss(self, model: Navigator, batch: Any, step: Step) -> Output:
        modalities = ["image"] if self.method == "discount" else None
        return self._intervene(_encode, self._predict, model, batch, step, modalities=modalities)

    def evaluate(self, model: Navigator, batch: Any, step: Step) -> Output:
        found = self._predict(model, _encode(model, batch), batch)
        accuracy = 100 * jnp.asarray(found.correct), jnp.sum(batch["actions"] >= 0, axis=1)
        return Output(-found.log_prob, {"accuracy": accuracy})


def _encode(model: Navigator, batch: Any) -> dict[str, Any]:
    real = batch["actions"] >= 0
    image = jnp.where(real[..., None, None], model.see(batch["views"]), 0)
    return {"image": (image, real), "question": model.read(batch["tokens"])}
