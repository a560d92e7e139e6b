"""A sentence encoder whose tree is a latent variable."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import ArrayLike, Float, Int

from cvljax._core.arrays import check_count, without_padding
from cvljax._core.mixture import Mixture
from cvljax._core.serializing import serializable
from cvljax.latent import map_support
from cvljax.nn._tree_lstm import TreeLSTM
from cvljax.solvers import ActiveSet, FrankWolfe
from cvljax.solvers._sparsemap import sparsemap
from cvljax.structures import DependencyTree


class ArcScorer(nnx.Module):
    """Scores every arc between the words of a sentence, in the layout of `DependencyTree`.

    A learned vector stands for the root as a head.

    Args:
        in_features: The width of a word's vector.
        hidden: The width of a word as a head, and as a modifier.
        kind: "mlp" is v·tanh(head + modifier), as in Niculae et al. (2018). "bilinear" is
            head·modifier, which takes `hidden` times less memory.
        reach: Adds a learned score for each distance from head to modifier up to this; longer
            arcs count as the longest.
        rngs: For the initial weights.

    Examples:
        >>> ArcScorer(3, 8, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 3))).shape
        (2, 5, 5)
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        *,
        kind: Literal["mlp", "bilinear"] = "mlp",
        reach: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        if kind not in ("mlp", "bilinear"):
            raise ValueError(f"kind must be 'mlp' or 'bilinear', not {kind!r}.")
        check_count(reach, "reach", minimum=0)
        self.as_head = nnx.Linear(in_features, hidden, use_bias=False, rngs=rngs)
        self.as_modifier = nnx.Linear(in_features, hidden, rngs=rngs)
        self.root = nnx.Param(0.1 * jax.random.normal(rngs.params(), (hidden,), jnp.float32))
        self.output = nnx.Linear(hidden, 1, use_bias=False, rngs=rngs) if kind == "mlp" else None
        self.by_distance = nnx.Param(jnp.zeros(2 * reach + 1, jnp.float32)) if reach else None

    def __call__(self, x: Float[Array, "*batch n features"]) -> Float[Array, "*batch n n"]:
        """`scores[..., head, modifier]`, with the root's arcs on the diagonal."""
        heads, modifiers, root = self.as_head(x), self.as_modifier(x), self.root[...]
        if self.output is None:
            arcs, from_root = heads @ modifiers.mT, modifiers @ root
        else:
            arcs = self.output(jnp.tanh(heads[..., None, :] + modifiers[..., None, :, :]))[..., 0]
            from_root = self.output(jnp.tanh(root + modifiers))[..., 0]
        distance = jnp.arange(x.shape[-2]) - jnp.arange(x.shape[-2])[:, None]
        scores = jnp.where(distance == 0, from_root[..., None, :], arcs)
        if self.by_distance is not None:
            table = self.by_distance[...]
            scores += table[jnp.clip(distance + len(table) // 2, 0, len(table) - 1)]
        return scores


@serializable("cvljax.nn.TreeEncoding")
class TreeEncoding(NamedTuple):
    """What a `LatentTreeEncoder` returns.

    Attributes:
        trees: Each sentence's trees and their probabilities.
        roots: Shape `(batch, slots, hidden)`; the sentence's encoding along each of them, and zero
            in unused slots.
    """

    trees: Mixture
    roots: Array

    @property
    def mean(self) -> Float[Array, "batch hidden"]:
        """The expected encoding."""
        return jnp.sum(self.trees.probs[..., None] * self.roots, axis=1)


class LatentTreeEncoder(nnx.Module):
    """Scores arcs, finds a few trees with SparseMAP, and runs a TreeLSTM along each.

    The trees of the whole batch are packed, so the cost follows their number, and sentences of one
    padded length share one compilation. Gradients reach the scorer through the probabilities.

    Args:
        in_features: The width of a word's vector. It should hold some context, as an LSTM's does.
        hidden: The width of the encoding.
        scorer: Maps words to arc scores; by default an `ArcScorer` of width `hidden`.
        structure: The allowed trees.
        solver: By default it stops after ten steps, as in the paper, so that a sentence has at
            most eleven trees. `trees.exact` says whether that was early.
        rngs: For the initial weights.

    Examples:
        >>> encoder = LatentTreeEncoder(3, 8, rngs=nnx.Rngs(0))
        >>> jax.eval_shape(lambda x: encoder(x).roots, jnp.ones((2, 5, 3))).shape
        (2, 11, 8)

    References:
        Niculae, Martins and Cardie (2018), Towards Dynamic Computation Graphs via Sparse Latent
        Structure, arXiv:1809.00653.
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        *,
        scorer: Callable[[Array], Array] | None = None,
        structure: DependencyTree = DependencyTree(),  # noqa: B008 (frozen)
        solver: ActiveSet | FrankWolfe = ActiveSet(max_steps=10, capacity=11, break_ties=True),  # noqa: B008
        rngs: nnx.Rngs,
    ) -> None:
        self.tree_lstm = TreeLSTM(in_features, hidden, rngs=rngs)
        self.scorer = scorer or ArcScorer(in_features, hidden, rngs=rngs)
        self.structure, self.solver = structure, solver

    def __call__(
        self,
        x: Float[ArrayLike, "batch n features"],
        lengths: Int[ArrayLike, "batch"] | None = None,
        *,
        temperature: ArrayLike = 1.0,
    ) -> TreeEncoding:
        """Encode each sentence along its own trees. A lower temperature gives fewer of them."""
        scores = self.scorer(_without_padding(x, lengths)) / temperature
        trees = sparsemap(scores, self.structure, lengths=lengths, solver=self.solver)
        return self.along(trees, x, lengths)

    def along(
        self,
        trees: Mixture,
        x: Float[ArrayLike, "batch n features"],
        lengths: Int[ArrayLike, "batch"] | None = None,
    ) -> TreeEncoding:
        """Encode each sentence along given trees, such as those of `k_sparsemax`."""
        projected = self.tree_lstm.project(_without_padding(x, lengths))

        def root(projected: tuple[Array, Array], heads: Array) -> Array:
            return self.tree_lstm.compose(projected, heads).root

        if trees.probs.shape[1:] == (1,):
            # With nothing to pack, the backward pass need not run the TreeLSTM again.
            return TreeEncoding(trees, root(projected, trees.outcomes[:, 0])[:, None])
        return TreeEncoding(trees, map_support(root, trees, projected))


def _without_padding(x: ArrayLike, lengths: ArrayLike | None) -> Array:
    x = jnp.asarray(x)
    if x.ndim != 3:
        raise ValueError(f"x must have shape (batch, n, features), not {x.shape}.")
    return without_padding(x, lengths)
