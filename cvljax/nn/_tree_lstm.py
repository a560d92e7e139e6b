"""The child-sum TreeLSTM, on trees that are arrays and so never cause a compilation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Int

from cvljax._core.arrays import as_lengths, is_float
from cvljax._core.loops import flat_batch
from cvljax._core.serializing import serializable
from cvljax._core.tracing import vary, varying_axes
from cvljax.nn._layers import lstm_cell, sigmoid

_ONES = nnx.initializers.ones


@serializable("cvljax.nn.TreeStates")
class TreeStates(NamedTuple):
    """What a `TreeLSTM` returns.

    Attributes:
        root: Shape `(*batch, hidden)`; the encoding of the whole sentence.
        words: Shape `(*batch, n, hidden)`; that of each word's subtree, and zero in padding.
    """

    root: Array
    words: Array


class TreeLSTM(nnx.Module):
    """A child-sum TreeLSTM over any batch of dependency trees.

    It visits each word once, children first, and takes one word of every tree per turn. So every
    tree costs what an LSTM over its words does, whatever its depth. Above the words stands a root
    with zero input, which may have several children.

    Examples:
        >>> layer = TreeLSTM(3, 5, rngs=nnx.Rngs(0))
        >>> heads = jnp.array([[1, 1, 1], [1, 1, -1]])
        >>> states = layer(jnp.ones((2, 3, 3)), heads)
        >>> states.root.shape, states.words.shape
        ((2, 5), (2, 3, 5))

    References:
        Tai, Socher and Manning (2015), Improved Semantic Representations From Tree-Structured
        Long Short-Term Memory Networks, arXiv:1503.00075.
    """

    def __init__(self, in_features: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        # The columns of the cell's gates are the input gate, the output gate and the update.
        self.cell_input = nnx.Linear(in_features, 3 * hidden, rngs=rngs)
        self.cell_state = nnx.Linear(hidden, 3 * hidden, use_bias=False, rngs=rngs)
        self.forget_input = nnx.Linear(in_features, hidden, bias_init=_ONES, rngs=rngs)
        self.forget_state = nnx.Linear(hidden, hidden, use_bias=False, rngs=rngs)

    def __call__(
        self,
        x: Float[ArrayLike, "*batch n features"],
        heads: Int[ArrayLike, "*batch n"],
        lengths: Int[ArrayLike, "*batch"] | None = None,
    ) -> TreeStates:
        """Encode each sentence along its tree.

        Args:
            x: The words' vectors.
            heads: Each word's head, as in an outcome of `DependencyTree`: a word whose head is
                itself hangs from the root. Heads with a cycle, or that lead out of the sentence,
                give NaN in that example.
            lengths: The real number of words. Without it, a negative head marks padding.
        """
        x, heads = jnp.asarray(x), jnp.asarray(heads)
        real = _real(x, heads, lengths)
        return self.compose(self.project(jnp.where(real[..., None], x, 0)), heads, lengths)

    def project(self, x: Float[Array, "*batch n features"]) -> tuple[Array, Array]:
        """The half of the work that all trees over one sentence share."""
        return self.cell_input(x), self.forget_input(x)

    def compose(
        self,
        projected: tuple[Array, Array],
        heads: Int[Array, "*batch n"],
        lengths: Int[ArrayLike, "*batch"] | None = None,
    ) -> TreeStates:
        """The other half, from the result of `project`."""
        arguments = *projected, heads, _real(projected[0], heads, lengths)
        states: TreeStates = flat_batch(jax.vmap(self._one_tree), arguments, heads.shape[:-1])
        return states

    def _cell(self, own: Array, children: Array) -> tuple[Array, Array]:
        states, kept = jnp.split(children, 2)
        return lstm_cell(own + self.cell_state(states), kept)

    def _one_tree(self, arguments: tuple[Array, ...]) -> TreeStates:
        cell, forget, heads, real = arguments
        parents, order, valid = _bottom_up(heads, real)
        size, hidden = forget.shape
        root_cell, root_forget = self.project(jnp.zeros(self.cell_input.in_features, cell.dtype))

        def visit(sums: Array, turn: Any) -> tuple[Array, Array]:
            word, parent = turn
            state, memory = self._cell(jnp.where(parent <= size, cell[word], 0), sums[word])
            above = jnp.where(parent < size, forget[jnp.minimum(parent, size - 1)], root_forget)
            kept = sigmoid(above + self.forget_state(state)) * memory
            return sums.at[parent].add(jnp.concatenate([state, kept])), state

        # Each node's row sums its children's states and what it keeps of their memories.
        start = vary(jnp.zeros((size + 2, 2 * hidden), cell.dtype), varying_axes(arguments))
        sums, states = lax.scan(visit, start, (order, parents[order]))
        words = jnp.where(real[:, None], jnp.zeros_like(states).at[order].set(states), 0)
        root, _ = self._cell(root_cell, sums[size])
        return TreeStates(jnp.where(valid, root, jnp.nan), jnp.where(valid, words, jnp.nan))


def _real(x: Array, heads: Array, lengths: ArrayLike | None) -> Array:
    if x.ndim < 2 or not x.shape[-2] or is_float(heads) or heads.shape != x.shape[:-1]:
        raise ValueError(
            f"heads must be integers of shape (*batch, n) for words of shape (*batch, n, features)"
            f" with n > 0, not {heads.dtype} of shape {heads.shape} for {x.shape}."
        )
    if lengths is None:
        return heads >= 0
    size = heads.shape[-1]
    return jnp.arange(size) < as_lengths(lengths, heads.shape[:-1], size)[..., None]


@jax.jit
def _bottom_up(heads: Array, real: Array) -> tuple[Array, Array, Array]:
    """Each word's parent, an order with children first, and whether the heads are a tree.

    With n words, node n is the root, and padding hangs from node n + 1, which nothing reads.
    """
    size, word = len(heads), jnp.arange(len(heads))
    inside = (heads >= 0) & (heads < size)
    parents = jnp.where(heads == word, size, heads.astype(word.dtype))
    parents = jnp.where(real & inside, parents, size + 1)
    # Pointer doubling: after k rounds, `above` is 2^k arcs up.
    above = jnp.concatenate([parents, size + jnp.arange(2)])
    depth = (jnp.arange(size + 2) < size).astype(word.dtype)
    for _ in range((size - 1).bit_length()):
        depth, above = depth + depth[above], above[above]
    return parents, jnp.argsort(-depth[:size]), jnp.all((above[:size] == size) | ~real)
