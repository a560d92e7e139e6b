"""Small layers that the models share."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from cvljax._core.tracing import vary, varying_axes


def dropout(x: Array, rate: float, keys: Array | None, stream: int) -> Array:
    """Dropout with one key per example, so that no mask depends on the rest of the batch."""
    if keys is None or rate == 0:
        return x

    def draw(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, stream), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(draw)(keys), x / (1 - rate), 0)


def embedding_table(count: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    """Vectors of unit variance, as PyTorch starts them. Flax's are smaller by √width."""
    return nnx.Embed(count, width, embedding_init=nnx.initializers.normal(1), rngs=rngs)


class MLP(nnx.Module):
    """Linear layers of the given widths, with a ReLU between them."""

    def __init__(self, widths: Sequence[int], *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.data([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])

    def __call__(self, x: Array) -> Array:
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer(x))
        output: Array = self.layers[-1](x)
        return output


class NormedLinear(nnx.Module):
    """A linear layer whose kernel's norm is a parameter of its own (weight normalisation)."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        kernel = nnx.initializers.lecun_uniform()(rngs.params(), (inputs, outputs), jnp.float32)
        self.direction = nnx.Param(kernel)
        self.norm = nnx.Param(jnp.linalg.norm(kernel))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))
        # As in `nnx.Linear`, mixed precision replaces this.
        self.dot_general = lax.dot_general

    def __call__(self, x: Array) -> Array:
        direction = self.direction[...]
        product = self.dot_general(
            x.astype(jnp.result_type(x, direction)), direction, (((x.ndim - 1,), (0,)), ((), ()))
        )
        output: Array = product * (self.norm[...] / jnp.linalg.norm(direction))
        return output + self.bias[...]


class GRU(nnx.Module):
    """A GRU's last state, where padding leaves the state as it is.

    Unlike a loop over `nnx.GRUCell`, it projects all inputs in one product before the loop.
    """

    def __init__(self, inputs: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.from_input = nnx.Linear(inputs, 3 * hidden, rngs=rngs)
        self.from_state = nnx.Linear(hidden, 3 * hidden, rngs=rngs)

    def __call__(self, x: Array, mask: Array) -> Array:
        return self._scan(x, mask)[0]

    def states(self, x: Array, mask: Array, start: Array | None = None) -> Array:
        """The state after each position."""
        return self._scan(x, mask, start)[1].swapaxes(0, 1)

    def _scan(self, x: Array, mask: Array, start: Array | None = None) -> tuple[Array, Array]:
        def step(state: Array, word: tuple[Array, Array]) -> tuple[Array, Array]:
            reset, update, new = jnp.split(word[0], 3, axis=-1)
            old = jnp.split(self.from_state(state), 3, axis=-1)
            reset, update = jax.nn.sigmoid(reset + old[0]), jax.nn.sigmoid(update + old[1])
            moved = update * state + (1 - update) * jnp.tanh(new + reset * old[2])
            state = jnp.where(word[1][:, None], moved, state)
            return state, state

        projected = self.from_input(jnp.where(mask[..., None], x, 0).swapaxes(0, 1))
        if start is None:
            start = jnp.zeros((len(x), self.from_state.in_features), projected.dtype)
        return lax.scan(step, vary(start, varying_axes(projected)), (projected, mask.T))


def sigmoid(x: Array) -> Array:
    """On a CPU this is quicker than `jax.nn.sigmoid`. Its error is absolute, which suits a gate."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def lstm_cell(gates: Array, kept: Array) -> tuple[Array, Array]:
    """The state and the memory, from the input gate, the output gate and the update in a row."""
    # One tanh serves all three, which XLA vectorises better.
    scale = np.repeat([0.5, 0.5, 1], kept.shape[-1]).astype(gates.dtype)
    into, out, new = jnp.split(scale * jnp.tanh(scale * gates) + (1 - scale), 3, axis=-1)
    memory = into * new + kept
    return out * jnp.tanh(memory), memory


class PatchEncoder(nnx.Module):
    """Two strided convolutions from a flat 16 by 16 RGB patch to one vector."""

    PATCH = 16

    def __init__(self, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.fine = nnx.Linear(4 * 4 * 3, 32, rngs=rngs)
        self.coarse = nnx.Linear(4 * 4 * 32, outputs, rngs=rngs)

    def __call__(self, patches: Array) -> Array:
        # With the stride equal to the kernel, a convolution is a product, which is faster.
        lead = patches.shape[:-1]
        blocks = patches.reshape(*lead, 4, 4, 4, 12).swapaxes(-3, -2).reshape(*lead, 16, 48)
        return self.coarse(jax.nn.relu(self.fine(blocks)).reshape(*lead, -1))
