"""The signalling game of Correia et al. (2020)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax import latent
from cvljax.tasks.latent._latent import LatentTask
from cvljax.tasks.latent._signal_data import SignalData
from cvljax.tasks.latent._signal_model import SignalPlayers
from cvljax.train import Output, Step
from cvljax.train._task import require_positive, require_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class SignalGame(SignalData, LatentTask):
    """A sender names an image with one symbol, and a receiver must pick it out from others."""

    name: ClassVar[str] = "signal-game"
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    _remedy: ClassVar[str] = "a higher --entropy-weight or a lower --learning-rate"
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
    """Adam's rate."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "symbols", "embedding", "hidden")
        require_range(self, 0, math.inf, "entropy_weight")

    @property
    def _width(self) -> int:
        return self.symbols

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> SignalPlayers:
        hidden = self.hidden if self.sender == "published" else None
        sizes = info["features"], self.symbols
        return SignalPlayers(*sizes, embedding=self.embedding, hidden=hidden, rngs=rngs)

    def init_state(self, info: dict[str, Any], key: Array) -> Any:
        return latent.init_state(self.estimator, key, info["features"])

    def loss(self, model: SignalPlayers, batch: Any, step: Step) -> Output:
        return self._play(model, batch, step, training=True)

    def evaluate(self, model: SignalPlayers, batch: Any, step: Step) -> Output:
        """`accuracy` is for symbols drawn by the sender, and `greedy_accuracy` for its best one."""
        return self._play(model, batch, step, training=False)

    def _play(self, model: SignalPlayers, batch: Any, step: Step, training: bool) -> Output:
        def receive(game: tuple[Array, Array], symbol: Array) -> tuple[Array, Array]:
            embedded, target = game
            guess = model.guess(embedded, symbol)
            right = jnp.sum(jnp.where(jnp.arange(len(guess)) == target, guess, 0))
            loss = -right if self.objective == "likelihood" else -jnp.exp(right)
            return loss, 100.0 * (jnp.argmax(guess) == target)

        images, target = batch["images"], batch["target"]
        seen = images[jnp.arange(len(images)), target]
        # The candidates are embedded once per game, however many symbols are tried.
        scores, games = model.sender(seen), (model.embed(images), target)
        found, state = self._estimate(receive, scores, games, seen, step, training)
        metrics = {"accuracy": found.aux, "entropy": found.entropy, **self._costs(found)}
        if not training:
            metrics["greedy_accuracy"] = jax.vmap(receive)(games, self._structure.argmax(scores))[1]
        return Output(found.loss - self.entropy_weight * found.entropy, metrics, state)
