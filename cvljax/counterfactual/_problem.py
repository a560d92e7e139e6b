"""What an objective sees of the user's model and batch."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from cvljax._core.arrays import is_float
from cvljax._core.serializing import serializable
from cvljax.counterfactual._distance import as_rows
from cvljax.counterfactual._intervene import fill_padding, without_padding
from cvljax.counterfactual._partners import GlobalBatch
from cvljax.counterfactual._posterior import BetaPosterior


@serializable("cvljax.counterfactual.Prediction")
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
    logits: Float[Array, "batch answers"] | None = None
    """The scores of all answers, for `Discount`."""
    sigmoid: bool = False
    """Whether `loss` is a sum of binary cross-entropies on those scores, not a softmax's."""


class Scored(NamedTuple):
    """A `Prediction` with its defaults filled in."""

    log_prob: Array
    loss: Array
    correct: Array
    aux: Any
    logits: Array | None
    sigmoid: bool


def complete(output: Prediction | Array, batch: int) -> Scored:
    given = output if isinstance(output, Prediction) else Prediction(output)
    log_prob, loss, correct, aux, logits, sigmoid = given
    if logits is not None and (jnp.ndim(logits) != 2 or len(logits) != batch):
        raise ValueError(f"logits must have shape ({batch}, answers), not {jnp.shape(logits)}.")
    for name, value in {"log_prob": log_prob, "loss": loss, "correct": correct}.items():
        shape = getattr(value, "shape", type(value).__name__)
        if shape != (batch,) and (value is not None or name == "log_prob"):
            raise ValueError(f"{name} must be one value per example, ({batch},), not {shape}.")
    return Scored(
        log_prob,
        -log_prob if loss is None else loss,
        jnp.exp(log_prob) > 0.5 if correct is None else correct,
        aux,
        logits,
        sigmoid and logits is not None,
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
    """The real positions of any entries of `inputs`."""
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
            {n: self.rows.take(self.masks[n], index[n]) for n in self.factual if n in self.masks},
        )

    def replacements(self, index: Array) -> dict[str, Any]:
        """Partners that can stand in for an entry of any length, as they have no padding."""
        partner, masks = self.partners(dict.fromkeys(self.factual, index))
        return {name: fill_padding(name, x, masks.get(name)) for name, x in partner.items()}

    def draw_partners(self, key: Array, count: int, *, similar: int) -> Array:
        """Indices `(count, batch)`. The first `similar` are alike in the entries that are kept."""
        kept = [
            without_padding(name, entry, self.masks.get(name))
            for name, entry in self.inputs.items()
            if name not in self.factual
        ]
        similar *= any(map(is_float, jax.tree.leaves(kept)))
        keys = jax.random.split(key, count)
        index = jax.vmap(self.rows.draw_partners)(keys[similar:])
        if not similar:
            return index
        rows = as_rows(lax.stop_gradient(kept), "inputs")
        return jnp.concatenate([self.rows.draw_similar(keys[0], rows, similar), index])

    def unchanged(self) -> Terms:
        ones = jnp.ones_like(self.scored.log_prob)
        return Terms(self.scored.loss, ones, dict.fromkeys(self.factual, ones))
