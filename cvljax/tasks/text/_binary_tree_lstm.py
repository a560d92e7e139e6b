"""The binary constituency TreeLSTM of Tai, Socher and Manning (2015), arXiv:1503.00075."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cvljax._core.tracing import vary, varying_axes
from cvljax.nn._layers import lstm_cell, sigmoid


class BinaryTreeLSTM(nnx.Module):
    """Words enter at the leaves, and each child has its own weights and its own forget gate."""

    def __init__(self, inputs: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.leaf = nnx.Linear(inputs, 2 * hidden, rngs=rngs)
        self.join = nnx.Linear(2 * hidden, 5 * hidden, rngs=rngs)

    def __call__(self, x: Array, merges: Array) -> tuple[Array, Array, Array]:
        """The states of the root, of each word, and of each merge.

        `merges` is `(batch, n, 2)`: in turn, the first words of two neighbouring phrases that
        become one, and -1 once there are no more.
        """
        memory, gate = jnp.split(self.leaf(x), 2, axis=-1)
        words = sigmoid(gate) * jnp.tanh(memory)
        hidden, row = words.shape[-1], jnp.arange(len(x))

        def merge(slots: Array, pair: Array) -> tuple[Array, Array]:
            # Padding must not feed on its own memory, which would grow without bound.
            children = jnp.where(pair[..., None] >= 0, slots[row[:, None], pair], 0)
            gates = self.join(children[..., :hidden].reshape(len(x), -1))
            forget = sigmoid(gates[:, 3 * hidden :] + 1).reshape(len(x), 2, hidden)
            new = lstm_cell(gates[:, : 3 * hidden], jnp.sum(forget * children[..., hidden:], 1))
            return slots.at[row, pair[:, 0]].set(jnp.concatenate(new, axis=-1)), new[0]

        # A phrase lives in the slot of its first word. Slot -1 is spare, for the padding.
        slots = jnp.pad(jnp.concatenate([words, memory], axis=-1), [(0, 0), (0, 1), (0, 0)])
        slots = vary(slots, varying_axes((slots, merges)))
        slots, phrases = lax.scan(merge, slots, merges.swapaxes(0, 1))
        return slots[:, 0, :hidden], words, phrases.swapaxes(0, 1)
