"""The recurrent navigator of Das et al. (2018), Embodied Question Answering, arXiv:1711.11543."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax.nn._layers import GRU, embedding_table
from cvljax.nn._text import LSTM

_QUESTION, _ACTION, _IMAGE = 64, 32, 128
_PATCH, _FEATURES, _KEPT = 4, 32, 8


class Navigator(nnx.Module):
    """Two GRU layers over the view, the question and the last action.

    With `gated`, the question scales the features of each patch of the view, as in Chaplot et al.
    (2018), arXiv:1706.07230. With no `words`, there is no question.
    """

    def __init__(
        self, words: int, actions: int, view_size: int, hidden: int, *, gated: bool, rngs: nnx.Rngs
    ) -> None:
        self.words = embedding_table(words, _QUESTION, rngs) if words else None
        readers = [LSTM(_QUESTION, _QUESTION, rngs=rngs) for _ in range(2 if words else 0)]
        self.readers = nnx.data(readers)
        self.patches = nnx.Linear(3 * _PATCH**2, _FEATURES, rngs=rngs)
        self.gate = nnx.Linear(_QUESTION, _FEATURES, rngs=rngs) if gated else None
        self.squeeze = nnx.Linear(_FEATURES, _KEPT, rngs=rngs)
        self.view = nnx.Linear((view_size // _PATCH) ** 2 * _KEPT, _IMAGE, rngs=rngs)
        # The last row stands for no action yet.
        self.actions = embedding_table(actions + 1, _ACTION, rngs)
        inputs = _IMAGE + _QUESTION + _ACTION
        self.layers = nnx.data([GRU(inputs, hidden, rngs=rngs), GRU(hidden, hidden, rngs=rngs)])
        self.head = nnx.Linear(hidden, actions, rngs=rngs)

    def read(self, tokens: Array) -> Array:
        """The embedding of each question. Token 0 is padding."""
        if self.words is None:
            return jnp.zeros((len(tokens), _QUESTION), jnp.float32)
        x, real = self.words(tokens), tokens > 0
        bag = x.sum(1, where=real[..., None]) / jnp.sqrt(jnp.maximum(real.sum(1, keepdims=True), 1))
        for reader in self.readers:
            x = reader(x, real)
        # Alone, the LSTM can forget the words before the rest has learned what they are for.
        return x[:, -1] + bag

    def see(self, views: Array) -> Array:
        """The features of each view's patches, from RGB bytes `(batch, steps, size, size, 3)`."""
        count = views.shape[2] // _PATCH
        patches = views.reshape(-1, count, _PATCH, count, 3 * _PATCH).swapaxes(2, 3)
        return jax.nn.relu(self.patches(patches.reshape(*views.shape[:2], count**2, -1) / 64 - 2))

    def __call__(
        self, image: Array, question: Array, last: Array, memory: Array | None = None
    ) -> tuple[Array, Array]:
        """The scores of the actions at each step, and the memory `(batch, 2, hidden)` after all."""
        if self.gate is not None:
            image *= 1 + self.gate(question)[:, None, None]
        view = self.view(jax.nn.relu(self.squeeze(image)).reshape(*last.shape, -1))
        asked = jnp.repeat(question[:, None], last.shape[1], axis=1)
        parts = [jax.nn.relu(jax.nn.standardize(view, epsilon=1e-3)), asked, self.actions(last)]
        x, real, ends = jnp.concatenate(parts, axis=-1), jnp.ones(last.shape, bool), []
        for index, layer in enumerate(self.layers):
            x = layer.states(x, real, None if memory is None else memory[:, index])
            ends.append(x[:, -1])
        return self.head(x), jnp.stack(ends, axis=1)
