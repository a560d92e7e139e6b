"""From word ids to vectors in context."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cvljax._core.tracing import vary, varying_axes
from cvljax.nn._layers import lstm_cell, sigmoid


class Constant(nnx.Variable[Array]):
    """An array that is stored with the weights, but not trained."""


class WordVectors(nnx.Module):
    """Fixed vectors, with a learned change to the first `tuned` of them.

    Weight decay then pulls a word back to its pretrained vector, and the optimiser spends nothing
    on words that training never meets.
    """

    def __init__(self, words: int, tuned: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.fixed = Constant(0.1 * jax.random.normal(rngs.params(), (words, width), jnp.float32))
        self.change = nnx.Param(jnp.zeros((tuned, width), jnp.float32)) if tuned else None

    def __call__(self, ids: Array) -> Array:
        vectors: Array = self.fixed[...][ids]
        if self.change is not None:
            vectors += self.change[...].at[ids].get(mode="fill", fill_value=0)
        return vectors


class LSTM(nnx.Module):
    """An LSTM's state after each word, where padding leaves the state as it is."""

    def __init__(self, inputs: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.from_input = nnx.Linear(inputs, 4 * hidden, rngs=rngs)
        self.from_state = nnx.Linear(hidden, 4 * hidden, use_bias=False, rngs=rngs)

    def __call__(self, x: Array, mask: Array, *, reverse: bool = False) -> Array:
        hidden = self.from_state.in_features

        def step(old: tuple[Array, Array], word: tuple[Array, Array]) -> tuple[object, Array]:
            gates = word[0] + self.from_state(old[0])
            kept = sigmoid(gates[:, 3 * hidden :] + 1) * old[1]
            new = lstm_cell(gates[:, : 3 * hidden], kept)
            state, memory = (jnp.where(word[1], *pair) for pair in zip(new, old, strict=True))
            return (state, memory), state

        words = self.from_input(x.swapaxes(0, 1)), mask.T[..., None]
        start = vary(jnp.zeros((len(x), hidden), words[0].dtype), varying_axes(words))
        states: Array = lax.scan(step, (start, start), words, reverse=reverse)[1]  # type: ignore[arg-type]
        return states.swapaxes(0, 1)


class BiLSTM(nnx.Module):
    """Both directions' states side by side, `2 * hidden` wide."""

    def __init__(self, inputs: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.forward = LSTM(inputs, hidden, rngs=rngs)
        self.backward = LSTM(inputs, hidden, rngs=rngs)

    def __call__(self, x: Array, mask: Array) -> Array:
        return jnp.concatenate([self.forward(x, mask), self.backward(x, mask, reverse=True)], -1)
