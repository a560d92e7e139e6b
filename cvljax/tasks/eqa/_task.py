"""Navigation for embodied question answering, learned from shortest paths."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax._io.storage import Location
from cvljax.data.episodes import ACTIONS
from cvljax.data.text import TokenizerName
from cvljax.report import Section
from cvljax.tasks._data_settings import NaturalSettings, TableSettings
from cvljax.tasks._interventions import (
    DISCOUNT,
    ERM,
    MIXING,
    InterventionSettings,
    check_interventions,
    choose_objective,
    first_state,
    intervene,
    tuned,
)
from cvljax.tasks._methods import list_methods
from cvljax.tasks._optimizer import OptimizerSettings, check_optimizer, make_optimizer
from cvljax.tasks.eqa import _data, _walks
from cvljax.tasks.eqa._navigator import Navigator
from cvljax.tasks.eqa._walks import Query
from cvljax.train import Data, Output, Step, Trained
from cvljax.train._task import Rows, as_path, require_positive, require_range

METHODS = {"erm": ERM, **MIXING, "discount": DISCOUNT, "counterfactual-tuned": tuned()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EQA(OptimizerSettings, InterventionSettings, TableSettings, NaturalSettings):
    """Walk to what a question asks about, in a house that was never seen."""

    name: ClassVar[str] = "eqa"
    methods, method_help, method_settings = list_methods(METHODS)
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

    steps: int = 6000
    """The number of updates."""
    batch_size: int = 12
    """Episodes per update, over all devices."""
    learning_rate: float = 5e-3
    """The initial learning rate."""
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
    """discount: the weight of the discount."""

    # The data.
    simulator: str = dataclasses.field(default="", metadata={"movable": True})
    """With --data: my_module:make, where make() gives a cvljax.embodied.Environment."""
    tokenizer: TokenizerName = dataclasses.field(default="unicode", metadata={"absent": "legacy"})
    """How questions are split into words. legacy is for runs stored without this setting."""
    distances: tuple[int, ...] = (10, 30, 50)
    """In evaluation, how many steps before an episode's end the agent starts."""
    view_size: int = 32
    """The side that views are scaled to; a multiple of 16."""
    houses: int = dataclasses.field(default=640, metadata={"generates": True})
    """How many training houses to generate when there is no data folder."""
    val_houses: int = dataclasses.field(default=16, metadata={"generates": True})
    """How many to generate for val."""
    test_houses: int = dataclasses.field(default=57, metadata={"generates": True})
    """How many to generate for test."""
    held_out: float = 0.1
    """The share of the training houses for a val or test split that the files lack."""
    buckets: int = 3
    """How many lengths the training episodes are padded to. Each costs one compilation."""

    # The closed loop.
    walks: int = 256
    """The most episodes of a split that are walked from each distance."""
    max_actions: int = 100
    """An agent that has not stopped by then is scored where it stands."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "hidden", "inflection_weight")
        require_range(self, 0, math.inf, "strength")
        require_positive(self, "houses", "val_houses", "test_houses", "held_out", "buckets")
        require_range(self, 0, 1, "held_out")
        if min(self.distances, default=1) < 1:
            raise InputError(f"distances must be positive, not {min(self.distances)}.")
        if self.view_size not in range(16, 257, 16):
            raise InputError(f"view_size must be a multiple of 16 up to 256, not {self.view_size}.")
        require_positive(self, "walks", "max_actions")
        check_optimizer(self)
        check_interventions(self, METHODS)

    def check(self, path: Path | None) -> None:
        if self.simulator and path is None:
            raise InputError("--simulator needs --data, with episodes that were recorded in it.")
        if self.method == "discount" and not self.question:
            raise InputError("discount moves trust from the question to the view, so it needs one.")

    def load(self, path: Location | None, info: dict[str, Any] | None) -> Data:
        return _data.load(self, as_path(path), info)

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Navigator:
        sizes = self.question * len(info["words"]), len(ACTIONS), self.view_size, self.hidden
        return Navigator(*sizes, gated=self.gated, rngs=rngs)

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self)

    def init_state(self, info: dict[str, Any], key: Array) -> cf.State:
        return first_state(self, METHODS)

    def objective(self) -> cf.Objective:
        """The method's objective. A subclass may give its own."""
        return choose_objective(self, METHODS)

    def loss(self, model: Navigator, batch: Any, step: Step) -> Output:
        objective = self.objective()
        return intervene(
            objective,
            _encode,
            functools.partial(_predict, self),
            model,
            batch,
            step,
            mixes_padding=isinstance(objective, cf.Mixup),
        )

    def evaluate(self, model: Navigator, batch: Any, step: Step) -> Output:
        found = _predict(self, model, _encode(model, batch), batch)
        accuracy = 100 * jnp.asarray(found.correct), jnp.sum(batch["actions"] >= 0, axis=1)
        return Output(-found.log_prob, {"accuracy": accuracy})

    def measure(self, model: Navigator, split: Any) -> Mapping[str, float]:
        return _walks.measure(self, model, split)

    def tables(self, model: Navigator, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
        return _walks.tables(self, model, splits)

    def predict(self, trained: Trained, query: Query) -> Rows:
        return _walks.predict(self, trained, query)

    def explain(self, trained: Trained, query: Query) -> list[Section]:
        return _walks.explain(self, trained, query)


def _predict(task: EQA, model: Navigator, inputs: dict[str, Any], batch: Any) -> cf.Prediction:
    """A path's probability is a geometric mean of its actions', so length does not count."""
    real, actions = batch["actions"] >= 0, jnp.maximum(batch["actions"], 0)
    last = jnp.pad(actions[:, :-1], [(0, 0), (1, 0)], constant_values=len(ACTIONS))
    logits, _ = model(inputs["image"][0], inputs["question"], last)
    each = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], -1)[..., 0]
    weights = real * jnp.where(actions == last, 1, task.inflection_weight)
    right = jnp.mean(logits.argmax(-1) == actions, axis=1, where=real)
    return cf.Prediction(jnp.average(each, axis=1, weights=weights), correct=right)


def _encode(model: Navigator, batch: Any) -> dict[str, Any]:
    real = batch["actions"] >= 0
    image = jnp.where(real[..., None, None], model.see(batch["views"]), 0)
    return {"image": (image, real), "question": model.read(batch["tokens"])}
