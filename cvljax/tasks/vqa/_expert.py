"""The baselines that train a second head, which sees the question alone."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cvljax import counterfactual as cf
from cvljax.nn._layers import MLP
from cvljax.tasks.vqa._model import Answered, Inputs, Model

Loss = Callable[[Array], Array]
"""From logits to each example's loss."""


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

    def product(self, seen: Answered, loss: Loss, strength: float) -> Array:
        """A product of experts (Clark et al., 2019), with the head to the power `strength`."""
        alone = self.head(lax.stop_gradient(seen.question))
        joint = cf.product_of_experts(seen.logits, alone, strength, sigmoid=self.sigmoid)
        return loss(joint) + loss(alone)

    def learned_mixin(
        self, seen: Answered, loss: Loss, entropy_weight: float, max_power: float = math.inf
    ) -> Array:
        """LMH: the power is learned per example, and a penalty keeps the model from muting it."""
        alone = self.head(lax.stop_gradient(seen.question))
        gate = self.gate(jnp.concatenate([seen.question, seen.image], axis=-1))[:, 0]
        # Below a small bound a clipped softplus would start with no gradient.
        power = jax.nn.softplus(gate) if max_power == math.inf else max_power * jax.nn.sigmoid(gate)
        joint, entropy = cf.learned_mixin(seen.logits, alone, power, sigmoid=self.sigmoid)
        return loss(joint) + loss(alone) + entropy_weight * entropy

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


class Branch(nnx.Module):
    """A head on one modality, which teaches its encoder nothing."""

    def __init__(self, width: int, hidden: int, answers: int, rngs: nnx.Rngs) -> None:
        self.head = MLP([width, hidden, answers], rngs=rngs)
        self.classify = nnx.Linear(answers, answers, rngs=rngs)

    def __call__(self, encoded: Array) -> Array:
        """The logits that are fused. The branch's own loss is on `classify` of them."""
        return self.head(lax.stop_gradient(encoded))


class RUBi(nnx.Module):
    """Cadene et al. (2019). Prediction uses none of this."""

    def __init__(self, question: int, answers: int, rngs: nnx.Rngs) -> None:
        self.question = Branch(question, question, answers, rngs)

    def loss(self, seen: Answered, loss: Loss, weight: float) -> Array:
        alone = self.question(seen.question)
        return loss(cf.rubi(seen.logits, alone)) + weight * loss(self.question.classify(alone))


class CFVQA(nnx.Module):
    """Niu et al. (2021), with the SUM fusion."""

    def __init__(
        self, question: int, image: int, answers: int, strength: float, rngs: nnx.Rngs
    ) -> None:
        self.strength = strength
        self.question = Branch(question, question, answers, rngs)
        self.image = Branch(image, question, answers, rngs)
        self.constant = nnx.Param(jnp.zeros((), jnp.float32))

    def debiased(self, seen: Answered) -> Array:
        heads = self.question(seen.question), self.image(seen.image)
        return cf.cf_vqa(seen.logits, *heads, self.constant[...], self.strength)[1]

    def loss(self, seen: Answered, loss: Loss) -> Array:
        question, image = self.question(seen.question), self.image(seen.image)
        total, _, calibration = cf.cf_vqa(seen.logits, question, image, self.constant[...])
        own = loss(self.question.classify(question)) + loss(self.image.classify(image))
        return loss(total) + own + calibration


class WithoutDirectEffect(Model):
    """A model that predicts through its `CFVQA` expert."""

    def __call__(self, inputs: Inputs, keys: Array | None = None) -> Answered:
        seen = super().__call__(inputs, keys)
        return seen._replace(logits=self.expert.debiased(seen))
