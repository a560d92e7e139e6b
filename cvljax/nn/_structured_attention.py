"""Attention whose weights are a structure's marginals."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import without_padding
from cvljax._core.serializing import serializable
from cvljax.solvers import ActiveSet, FrankWolfe
from cvljax.solvers._sparsemap import sparse_marginals
from cvljax.structures import DependencyTree, Structure


@serializable("cvljax.nn.Attended")
class Attended(NamedTuple):
    """What a `StructuredAttention` returns.

    Attributes:
        values: What each position has gathered; zero in padding.
        weights: How much each position takes from each of the memory's.
        exact: Whether the weights are the solution's.
    """

    values: Float[Array, "*batch n hidden"]
    weights: Float[Array, "*batch n m"]
    exact: Bool[Array, "*batch"]


class StructuredAttention(nnx.Module):
    """Attention in which the positions choose together, as a tree or a matching demands.

    Under a `DependencyTree`, each word attends to its head, and a child of the root to itself.
    Under a `Matching`, each position attends to its own one of the memory's.

    Args:
        in_features: The width of a position's vector, in the input and the memory.
        hidden: The width of the queries, the keys and the values.
        structure: Those two, or your own over a matrix of scores `[position, memory]`.
        inference: "sparsemap" gives exact zeros, and "marginals" those of the Gibbs distribution.
        solver: For SparseMAP.
        rngs: For the initial weights.

    Examples:
        >>> import jax
        >>> layer = StructuredAttention(3, 8, rngs=nnx.Rngs(0))
        >>> jax.eval_shape(lambda x: layer(x).values, jnp.ones((2, 5, 3))).shape
        (2, 5, 8)

    References:
        Kim, Denton, Hoang and Rush (2017), Structured Attention Networks, arXiv:1702.00887.
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        *,
        structure: Structure = DependencyTree(),  # noqa: B008 (frozen)
        inference: Literal["sparsemap", "marginals"] = "sparsemap",
        solver: ActiveSet | FrankWolfe = ActiveSet(),  # noqa: B008 (frozen)
        rngs: nnx.Rngs,
    ) -> None:
        if inference not in ("sparsemap", "marginals"):
            raise ValueError(f"inference must be 'sparsemap' or 'marginals', not {inference!r}.")
        self.query = nnx.Linear(in_features, hidden, rngs=rngs)
        self.key = nnx.Linear(in_features, hidden, rngs=rngs)
        self.value = nnx.Linear(in_features, hidden, rngs=rngs)
        self.structure, self.inference, self.solver = structure, inference, solver

    def __call__(
        self,
        x: Float[ArrayLike, "*batch n features"],
        memory: Float[ArrayLike, "*batch m features"] | None = None,
        *,
        lengths: Any = None,
    ) -> Attended:
        """Attend from `x` to `memory`, which is `x` by default.

        `lengths` is the structure's: the words of a tree, or the pair `(rows, columns)`.
        """
        is_tree = isinstance(self.structure, DependencyTree)
        if is_tree and memory is not None:
            raise ValueError("A tree is over the positions of x, so it takes no memory.")
        rows, columns = lengths if isinstance(lengths, tuple) else (lengths, lengths)
        x, memory = (
            without_padding(x, rows),
            without_padding(x if memory is None else memory, columns),
        )
        queries = self.query(x)
        scores = queries @ self.key(memory).mT * queries.shape[-1] ** -0.5
        # A tree's scores are [head, modifier].
        scores = scores.mT if is_tree else scores
        if self.inference == "marginals":
            weights = self.structure.marginals(scores, lengths)
            exact = jnp.isfinite(weights).all((-2, -1))
        else:
            weights, exact = sparse_marginals(scores, self.structure, lengths, self.solver)
        weights = weights.mT if is_tree else weights
        return Attended(weights @ self.value(memory), weights, exact)
