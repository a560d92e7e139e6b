"""The baselines that train a second head, which sees the question alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cvljax.nn._layers import MLP
from cvljax.tasks.vqa._model import Answered

Loss = Callable[[Array], Array]
"""From logits to each example's loss."""

# As in Clark et al.'s code, the expert is smoothed. Otherwise it alone would rule out the answers
# that never suit a question, and the model would give them once the expert is gone.
_FLOOR = 0.05


def _entropy(logits: Array) -> Array:
    return -jnp.sum(jax.nn.softmax(logits) * jax.nn.log_softmax(logits), axis=-1)


class Expert(nnx.Module):
    """The head, and each method's loss with it. Prediction uses none of this."""

    def __init__(
        self, question: int, image: int, answers: int, sigmoid: bool, rngs: nnx.Rngs
    ) -> None:
        self.sigmoid = sigmoid
        self.head = MLP([question, question, answers], rngs=rngs)
        self.gate = MLP([question + image, question, 1], rngs=rngs)

    def _alone(self, seen: Answered) -> tuple[Array, Array]:
        """The head's logits, and the frozen term that a product with it adds to other logits."""
        logits = self.head(lax.stop_gradient(seen.question))
        if self.sigmoid:
            bias = jnp.log(jax.nn.sigmoid(logits) + _FLOOR) - jnp.log(
                jax.nn.sigmoid(-logits) + _FLOOR
            )
        else:
            bias = jnp.log(jax.nn.softmax(logits) + _FLOOR)
        return logits, lax.stop_gradient(bias)

    def product(self, seen: Answered, loss: Loss, strength: float) -> Array:
        """A product of experts (Clark et al., 2019), with the head to the power `strength`."""
        logits, bias = self._alone(seen)
        return loss(seen.logits + strength * bias) + loss(logits)

    def learned_mixin(self, seen: Answered, loss: Loss, entropy_weight: float) -> Array:
        """LMH: the power is learned per example, and a penalty keeps the model from muting it."""
        logits, bias = self._alone(seen)
        bias *= jax.nn.softplus(self.gate(jnp.concatenate([seen.question, seen.image], axis=-1)))
        if self.sigmoid:
            # As in Clark et al.'s code: the mean over the answers, each of which is its own choice.
            entropy = _entropy(jnp.stack([bias, jnp.zeros_like(bias)], axis=-1)).mean(axis=-1)
        else:
            entropy = _entropy(bias)
        return loss(seen.logits + bias) + loss(logits) + entropy_weight * entropy

    def adversary(
        self, seen: Answered, loss: Loss, reversal: float, entropy_weight: float
    ) -> Array:
        """Q-Adv+DoE (Ramakrishnan et al., 2018)."""
        frozen = lax.stop_gradient(seen.question)
        logits = self.head(frozen - reversal * (seen.question - frozen))
        # The difference of entropies trains the model and its encoder, but not the head.
        head = jax.tree.map(lax.stop_gradient, self.head)
        gained = _entropy(head(seen.question)) - _entropy(seen.logits)
        return loss(seen.logits) + loss(logits) - entropy_weight * gained
