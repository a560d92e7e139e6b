"""The recurrent navigator of Das et al. (2018), Embodied Question Answering, arXiv:1711.11543."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax.nn._layers import GRU, PatchEncoder
from cvljax.nn._text import LSTM

_QUESTION, _ACTION, _IMAGE, _PATCH = 64, 32, 128, 48


class Navigator(nnx.Module):
    """Two GRU layers over the view, the question and the last action.

    With `gated`, they also get the product of the first two. With no `words`, there is no question.
    """

    def __init__(
        self, words: int, actions: int, view_size: int, hidden: int, *, gated: bool, rngs: nnx.Rngs
    ) -> None:
        self.words = nnx.Embed(words, _QUESTION, rngs=rngs) if words else None
        readers = [LSTM(_QUESTION, _QUESTION, rngs=rngs) for _ in range(2 if words else 0)]
        self.readers = nnx.data(readers)
        self.patches = PatchEncoder(_PATCH, rngs=rngs)
        self.view = nnx.Linear((view_size // PatchEncoder.PATCH) ** 2 * _PATCH, _IMAGE, rngs=rngs)
        self.gate = nnx.Linear(_QUESTION, _IMAGE, rngs=rngs) if gated else None
        # The last row stands for no action yet.
        self.actions = nnx.Embed(actions + 1, _ACTION, rngs=rngs)
        inputs = (1 + gated) * _IMAGE + _QUESTION + _ACTION
        self.layers = nnx.data([GRU(inputs, hidden, rngs=rngs), GRU(hidden, hidden, rngs=rngs)])
        self.head = nnx.Linear(hidden, actions, rngs=rngs)

    def read(self, tokens: Array) -> Array:
        """The embedding of each question. Token 0 is padding."""
        if self.words is None:
            return jnp.zeros((len(tokens), _QUESTION), jnp.float32)
        x = self.words(tokens) * _QUESTION**0.5
        for reader in self.readers:
            x = reader(x, tokens > 0)
        return _standardized(x[:, -1])

    def see(self, views: Array) -> Array:
        """The embedding of each view, from RGB bytes `(batch, steps, size, size, 3)`."""
        lead, side = views.shape[:2], PatchEncoder.PATCH
        count = views.shape[2] // side
        patches = views.reshape(-1, count, side, count, 3 * side).swapaxes(2, 3)
        features = self.patches(patches.reshape(-1, 3 * side**2) / 64 - 2)
        return _standardized(self.view(jax.nn.relu(features).reshape(*lead, -1)))

    def __call__(
        self, image: Array, question: Array, last: Array, memory: Array | None = None
    ) -> tuple[Array, Array]:
        """The scores of the actions at each step, and the memory `(batch, 2, hidden)` after all."""
        parts = [image, jnp.repeat(question[:, None], image.shape[1], axis=1), self.actions(last)]
        if self.gate is not None:
            parts.append(image * self.gate(question)[:, None])
        x, real, ends = jnp.concatenate(parts, axis=-1), jnp.ones(last.shape, bool), []
        for index, layer in enumerate(self.layers):
            x = layer.states(x, real, None if memory is None else memory[:, index])
            ends.append(x[:, -1])
        return self.head(x), jnp.stack(ends, axis=1)


def _standardized(x: Array) -> Array:
    return jax.nn.standardize(x, axis=-1, epsilon=1e-3)
