"""The signalling game of Correia et al. (2020)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax import latent
from cvljax._io.storage import Location
from cvljax.structures import Categorical
from cvljax.tasks._data_settings import NaturalSettings, TableSettings
from cvljax.tasks._methods import list_methods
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
from cvljax.tasks.latent._signal_data import load_games
from cvljax.tasks.latent._signal_model import SignalPlayers
from cvljax.train import Data, Output, Step
from cvljax.train._task import as_path, require_positive, require_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class SignalGame(EstimatorSettings, TableSettings, NaturalSettings):
    """A sender names an image with one symbol, and a receiver must pick it out from others."""

    name: ClassVar[str] = "signal-game"
    methods, method_help, method_settings = list_methods(recommending("sparsemax"))
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {
            "steps": 60,
            "eval_every": 20,
            "learning_rate": 0.02,
            "symbols": 16,
            "game_size": 4,
            "embedding": 8,
            "games": 4096,
            "val_games": 128,
            "test_games": 128,
        },
        # 500 epochs of 100 batches.
        "paper": {
            "steps": 50_000,
            "eval_every": 100,
            "learning_rate": 1e-3,
            "sender": "published",
            "embedding": 256,
            "centre": False,
            "image_size": 224,
            "games": 3_200_000,
        },
        **{
            f"paper/{m}": {"learning_rate": 5e-3} for m in ("sparsemax", "k-sparsemax", "sparsemap")
        },
        **{f"paper/{m}": {"entropy_weight": 0.01} for m in ("gumbel", "st-gumbel")},
        "paper/sfe": {"entropy_weight": 0.05},
        "paper/sfe-plus": {"entropy_weight": 0.05, "objective": "success"},
    }

    steps: int = 2000
    """The number of updates."""
    learning_rate: float = 5e-3
    """Adam's learning rate."""
    eval_every: int = 250
    """Steps between validations. The best success chooses the weights that are reported."""
    symbols: int = 256
    """The size of the vocabulary."""
    entropy_weight: float = 0.1
    """The weight of the bonus for the sender's entropy."""
    objective: Literal["likelihood", "success"] = "likelihood"
    """What the players raise: the log-probability of the target, or that probability itself."""
    sender: Literal["linear", "published"] = "linear"
    """The published sender learns far more slowly."""
    embedding: int = 64
    """The width in which the receiver compares symbols and images."""
    hidden: int = 512
    """The hidden width of the published sender."""

    # The data.
    game_size: int = 16
    """The images in a game, each of another concept."""
    games: int = 200_000
    """How many training games are drawn. A longer run repeats them."""
    val_games: int = 2048
    """How many validation games are drawn."""
    test_games: int = 10_000
    """How many test games are drawn."""
    held_out: float = 0.1
    """The share of each concept's training images for a val or test split that the files lack."""
    centre: bool = True
    """Subtract the training images' mean before scaling features to unit length."""
    weights: Path | None = None
    """A local model.safetensors for the ResNet-18, in place of the download."""
    image_size: int = 96
    """The side that plain images are scaled to for the ResNet-18. On a CPU, less is no faster."""
    examples: int = dataclasses.field(default=6000, metadata={"generates": True})
    """How many images' features to generate when there is no data folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_estimators(self)
        require_positive(self, "symbols", "embedding", "hidden")
        require_range(self, 0, math.inf, "entropy_weight")
        require_positive(self, "games", "val_games", "test_games", "held_out", "examples")
        require_range(self, 0, 1, "held_out")
        require_range(self, 2, 2**16, "game_size")
        require_range(self, 32, 2**12, "image_size")

    @property
    def estimator(self) -> latent.Estimator:
        """The method, with those of the settings that it has."""
        return make_estimator(self)

    def check(self, path: Path | None) -> None:
        check_variable(self, Categorical(), self.symbols)

    def load(self, path: Location | None, info: dict[str, Any] | None) -> Data:
        return load_games(self, as_path(path), info)

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> SignalPlayers:
        hidden = self.hidden if self.sender == "published" else None
        sizes = info["features"], self.symbols
        return SignalPlayers(*sizes, embedding=self.embedding, hidden=hidden, rngs=rngs)

    def init_state(self, info: dict[str, Any], key: Array) -> Any:
        return latent.init_state(self.estimator, key, info["features"])

    def loss(self, model: SignalPlayers, batch: Any, step: Step) -> Output:
        return _play(self, model, batch, step, training=True)

    def evaluate(self, model: SignalPlayers, batch: Any, step: Step) -> Output:
        """`accuracy` is for symbols drawn by the sender, and `greedy_accuracy` for its best one."""
        return _play(self, model, batch, step, training=False)

    def review(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[str]:
        return review(self, rows, "a higher --entropy-weight or a lower --learning-rate")


def _play(task: SignalGame, model: SignalPlayers, batch: Any, step: Step, training: bool) -> Output:
    def receive(game: tuple[Array, Array], symbol: Array) -> tuple[Array, Array]:
        embedded, target = game
        guess = model.guess(embedded, symbol)
        right = jnp.sum(jnp.where(jnp.arange(len(guess)) == target, guess, 0))
        loss = -right if task.objective == "likelihood" else -jnp.exp(right)
        return loss, 100.0 * (jnp.argmax(guess) == target)

    images, target = batch["images"], batch["target"]
    seen = images[jnp.arange(len(images)), target]
    # The candidates are embedded once per game, however many symbols are tried.
    scores, games = model.sender(seen), (model.embed(images), target)
    found, state = estimate(task, Categorical(), receive, scores, games, seen, step, training)
    metrics = {"accuracy": found.aux, "entropy": found.entropy, **costs(task, task.symbols, found)}
    if not training:
        metrics["greedy_accuracy"] = jax.vmap(receive)(games, Categorical().argmax(scores))[1]
    return Output(found.loss - task.entropy_weight * found.entropy, metrics, state)
