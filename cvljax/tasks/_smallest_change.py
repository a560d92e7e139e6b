"""The smallest change to a sentence or an image that alters its label, word by word or by pixel."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.train import Task, Trained
from cvljax.train._batches import load

Logits = Callable[[Any, Array, Any], Array]
"""From a model, values `(batch, positions, features)` and what else the example has, to scores."""

_POINTS, _COUNTS = 16, 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Partners:
    partners: int = 64
    """How many real examples to move towards."""

    def draw(self, task: Task, trained: Trained) -> Any:
        """A batch of the run's examples; from `val` if it has that."""
        if self.partners < 1:
            raise InputError(f"partners must be positive, not {self.partners}.")
        if trained.data is not None and not trained.data.exists():
            raise InputError(f"{trained.data} does not exist. Say where it is now, with --data.")
        splits = load(task, trained.data, trained.info).splits
        split = splits.get("val") or next(iter(splits.values()))
        return split[np.random.default_rng(0).permutation(len(split))[: self.partners]]


class Change(NamedTuple):
    partner: int
    flipped: int
    """How many of the partners alter the answer at all."""
    u: float
    answer: int
    mixed: NDArray[np.float32]
    effects: NDArray[np.float32]
    """Each position's part in the new answer's gain on the old one, by integrated gradients."""
    replaced: NDArray[np.bool_]
    """The fewest positions, by their effect, whose outright replacement alters the answer."""
    replaced_answer: int

    def describe(self, partner: str, tried: int, labels: list[str]) -> str:
        return (
            f"Moving {1 - self.u:.1%} of the way to {partner} (u = {self.u:.3f}) changes the label "
            f"to {labels[self.answer]}. That is the smallest move towards {tried} real examples, "
            f"of which {self.flipped} change it at all."
        )


def smallest_change(
    logits: Logits, model: Any, own: Array, rest: Any, partners: Array, real: Array
) -> Change | None:
    """`own` is `(positions, features)`; `real` marks each partner's positions that exist."""
    found = Change(*jax.device_get(_search(logits, model, own, rest, partners, real)))
    return found if found.flipped else None


@nnx.jit(static_argnums=0)
def _search(logits: Logits, model: Any, own: Array, rest: Any, partners: Array, real: Array) -> Any:
    def scores(x: Array) -> Array:
        return logits(
            model, x, jax.tree.map(lambda y: jnp.broadcast_to(y, (len(x), *y.shape)), rest)
        )

    factual = {"x": jnp.broadcast_to(own, partners.shape)}
    flips = cf.flip(lambda x: scores(x["x"]), factual, {"x": partners}, partner_mask={"x": real})
    best = jnp.argmax(jnp.where(flips.found, flips.u, -1))
    old, new = scores(own[None])[0].argmax(), flips.answer[best]
    other = jnp.where(real[best, :, None], partners[best], own)
    move = (1 - flips.u[best]) * (other - own)

    def gain(x: Array) -> Array:
        values = scores(x)
        return jnp.mean(values[:, new] - values[:, old])

    path = own + (jnp.arange(_POINTS)[:, None, None] + 0.5) / _POINTS * move
    effects = jnp.sum(jax.grad(gain)(path) * move, axis=(0, 2))

    rank = jnp.argsort(jnp.argsort(jnp.where(jnp.any(other != own, -1), -effects, jnp.inf)))
    counts = np.arange(1, len(own) + 1)
    if len(own) > _COUNTS:
        counts = np.unique(np.geomspace(1, len(own), _COUNTS).round())
    masks = (rank < counts[:, None]) & jnp.any(other != own, -1)
    answers = scores(jnp.where(masks[..., None], other, own)).argmax(-1)
    first = jnp.argmax(answers != old)
    outright = masks[first] & (answers[first] != old), answers[first]
    return best, flips.found.sum(), flips.u[best], new, own + move, effects, *outright
