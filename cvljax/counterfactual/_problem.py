"""What an objective sees of the user's model and batch."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from cvljax.counterfactual._partners import GlobalBatch
from cvljax.counterfactual._posterior import BetaPosterior


class Prediction(NamedTuple):
    """What `make_loss`'s `log_prob` may return in place of a bare array."""

    log_prob: Float[Array, "batch"]
    """The log-probability of each observed answer."""
    loss: Float[Array, "batch"] | None = None
    """The training loss; `-log_prob` by default."""
    correct: Array | None = None
    """Whether the likeliest answer is right, or its credit in [0, 1], for the posterior.
    By default an answer counts as right when its probability exceeds one half."""
    aux: Any = None
    """Anything else. That of the factual inputs comes back as `info.aux`."""


class Scored(NamedTuple):
    """A `Prediction` with its defaults filled in."""

    log_prob: Array
    loss: Array
    correct: Array
    aux: Any


def complete(output: Prediction | Array, batch: int) -> Scored:
    log_prob, loss, correct, aux = output if isinstance(output, Prediction) else Prediction(output)
    for name, value in {"log_prob": log_prob, "loss": loss, "correct": correct}.items():
        shape = getattr(value, "shape", type(value).__name__)
        if shape != (batch,) and (value is not None or name == "log_prob"):
            raise ValueError(f"{name} must be one value per example, ({batch},), not {shape}.")
    return Scored(
        log_prob,
        -log_prob if loss is None else loss,
        jnp.exp(log_prob) > 0.5 if correct is None else correct,
        aux,
    )


class Terms(NamedTuple):
    """An objective's answer: the loss is the mean of `losses * weights`."""

    losses: Array
    weights: Array
    u: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Problem:
    """One step's model and data, with the encoder already run."""

    model: Callable[[dict[str, Any], Any], Scored]
    """Scores any inputs against any batch's answers."""
    batch: Any
    inputs: dict[str, Any]
    factual: dict[str, Any]
    """The entries of `inputs` to intervene on."""
    masks: dict[str, Any]
    scored: Scored
    """The model's output on the factual inputs."""
    rows: GlobalBatch
    posterior: BetaPosterior
    step: Array

    def score(self, changed: Mapping[str, Any], batch: Any = None) -> Scored:
        return self.model({**self.inputs, **changed}, self.batch if batch is None else batch)

    def partners(self, index: Mapping[str, Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each modality's partners at its own global indices, and their masks."""
        return (
            {name: self.rows.take(entry, index[name]) for name, entry in self.factual.items()},
            {name: self.rows.take(mask, index[name]) for name, mask in self.masks.items()},
        )

    def unchanged(self) -> Terms:
        ones = jnp.ones_like(self.scored.log_prob)
        return Terms(self.scored.loss, ones, dict.fromkeys(self.factual, ones))
