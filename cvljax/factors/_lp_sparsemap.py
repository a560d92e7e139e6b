"""LP-SparseMAP and its loss."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from cvljax._core.arrays import as_float, as_mask, check_count, check_positive, widen
from cvljax._core.loops import flat_batch
from cvljax._core.mixture import Status, unless_failed
from cvljax._core.serializing import serializable
from cvljax._core.sharding import over_shards
from cvljax._core.tracing import vary, varying_axes
from cvljax.factors import _admm
from cvljax.factors._blocks import Given, Kind
from cvljax.factors._derivative import solution
from cvljax.factors._graph import FactorGraph, Wiring, assemble, cuts
from cvljax.factors._network import Network
from cvljax.solvers._loss import regularised_gain


@serializable("cvljax.factors.Relaxation")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Relaxation:
    """The solution over the local polytope. It is a pytree.

    Each factor's share of the marginals is a mean of its own outcomes. Unless the graph is a tree
    or the result is `integral`, there may be no mixture of the whole graph's outcomes with these
    marginals.

    Attributes:
        marginals: Shaped like the scores.
        factor_marginals: For each of the graph's factors, the marginals of a `Pair`'s both being
            on, or of a structure's transitions, or `None`. They have a gradient too.
        converged: Shape `(*batch)`; whether the factors agree to within `tol`.
        integral: Whether it converged to zeros and ones, which satisfy every factor.
        status: A `Status`. `INFEASIBLE` means that a single factor has no outcome. Factors that
            contradict each other end with `OUT_OF_STEPS` and a large residual.
        residual: The largest difference between a factor's value of a variable and the consensus.
        steps: The solver's steps, each of which solves every factor's own problem.
        multipliers: What `start=` needs, besides the marginals.
    """

    marginals: Float[Array, "..."]
    factor_marginals: tuple[Float[Array, "..."] | None, ...]
    converged: Bool[Array, "*batch"]
    integral: Bool[Array, "*batch"]
    status: Int[Array, "*batch"]
    residual: Float[Array, "*batch"]
    steps: Int[Array, "*batch"]
    multipliers: Float[Array, "*batch slots"]


def lp_sparsemap(
    scores: ArrayLike,
    graph: FactorGraph,
    *,
    where: ArrayLike | None = None,
    start: Relaxation | None = None,
    max_steps: int = 2000,
    tol: float | None = None,
) -> Relaxation:
    r"""SparseMAP for variables that overlapping factors share, relaxed so that it stays tractable.

    $$\mu = \arg\max_\mu \langle s, \mu \rangle - \tfrac12 \|\mu\|^2,
    \quad \mu_f \in \mathrm{conv}\{a_{f,z}\} \text{ for each factor } f$$

    Gradients reach the scores and the factors' own scores. They come from the solution, and are
    the true ones where it has `converged`.

    Args:
        scores: One per variable, with any leading batch axes. `-inf` holds a variable at 0.
        graph: The variables and their factors.
        where: False for the variables that are padding, which leave their factors. A factor is
            dropped if it loses them all, or its output, or one of a pair. A `Structured` factor
            needs its `lengths` too.
        start: An earlier result for the same graph and shapes. It gets no gradient.
        max_steps: The most steps.
        tol: The `residual` at which to stop; by default 2e-6, or 1e-11 in float64. Scores in the
            thousands leave fewer digits, and it then stops at their rounding error, up to 1e-3.

    Examples:
        >>> from cvljax.factors import AtMostOne, Xor, variables
        >>> u = variables(2, 2)
        >>> matching = FactorGraph(u, [Xor(u), AtMostOne(u.T)])
        >>> result = lp_sparsemap(jnp.array([[2.0, 1.0], [1.0, 1.0]]), matching)
        >>> (100 * result.marginals).round().tolist(), bool(result.converged)
        ([[75.0, 25.0], [25.0, 75.0]], True)

    References:
        Niculae and Martins (2020), LP-SparseMAP: Differentiable Relaxed Optimization for Sparse
        Structured Prediction, arXiv:2001.04437.
    """
    return _run(scores, graph, None, where, start, max_steps, tol)[1]


def lp_sparsemap_loss(
    scores: ArrayLike,
    target: ArrayLike,
    graph: FactorGraph,
    *,
    where: ArrayLike | None = None,
    start: Relaxation | None = None,
    max_steps: int = 2000,
    tol: float | None = None,
    has_aux: bool = False,
) -> Array | tuple[Array, Relaxation]:
    """The Fenchel-Young loss of `lp_sparsemap`, one per example. It is as `sparsemap_loss`.

    Its gradient is the marginals less the target, for the factors' own scores too.

    Args:
        target: Zeros and ones, shaped like the scores. An example that is negative throughout is
            ignored, and any other value gives NaN. Nothing checks that it satisfies the factors;
            if it does not, the loss may be negative.
        has_aux: Whether to return the `Relaxation` too, which says if the loss is exact.

    The other arguments mean what they do in `lp_sparsemap`.

    Examples:
        >>> from cvljax.factors import Or, variables
        >>> graph = FactorGraph(variables(2), [Or(variables(2))])
        >>> round(float(lp_sparsemap_loss(jnp.array([-2.0, 0.0]), jnp.array([1, 0]), graph)), 4)
        2.0
    """
    loss, result = _run(scores, graph, jnp.asarray(target), where, start, max_steps, tol)
    return (loss, result) if has_aux else loss


class _Examples(NamedTuple):
    """Every leaf starts with the batch axes."""

    scores: Array
    real: Array
    givens: list[Given]
    start: tuple[Array, Array] | None
    target: Array | None


def _run(
    scores: ArrayLike,
    graph: FactorGraph,
    target: Array | None,
    where: ArrayLike | None,
    start: Relaxation | None,
    max_steps: int,
    tol: float | None,
) -> tuple[Any, Relaxation]:
    if not isinstance(graph, FactorGraph):
        raise ValueError(f"graph must be a FactorGraph, not {type(graph).__name__}.")
    scores, shape = as_float(scores, "scores"), graph.variables.shape
    batch, wide = scores.shape[: -len(shape)], widen(scores)
    if scores.shape != batch + shape:
        raise ValueError(f"scores must end with the variables' shape {shape}, not {scores.shape}.")
    if target is not None and target.shape != scores.shape:
        raise ValueError(f"target must have the scores' shape {scores.shape}, not {target.shape}.")
    check_count(max_steps, "max_steps")
    tol = (1e-11 if wide.dtype == jnp.float64 else 2e-6) if tol is None else tol
    check_positive(tol, "tol")
    kinds, wirings, givens, places = assemble(graph, batch, wide.dtype)

    def flat(x: Array, dtype: Any = wide.dtype) -> Array:
        return x.astype(dtype).reshape(*batch, math.prod(shape))

    earlier = None
    if start is not None:
        shapes = scores.shape, (*batch, cuts(wirings)[-1])
        if (
            not isinstance(start, Relaxation)
            or (start.marginals.shape, start.multipliers.shape) != shapes
        ):
            raise ValueError(
                "start must be a Relaxation of the same graph and the same batch axes."
            )
        earlier = flat(start.marginals), start.multipliers.astype(wide.dtype)
    real = flat(as_mask(True if where is None else where, scores.shape, "where"), bool)
    examples = _Examples(
        flat(wide), real, givens, earlier, None if target is None else flat(target)
    )
    solve = functools.partial(_solve, kinds, max_steps, float(tol), wirings)
    loss, result = over_shards(lambda x: flat_batch(solve, x, x.real.shape[:-1]), examples, batch)

    own = []
    for factor, (block, first, count) in zip(graph.factors, places, strict=True):
        parts: Any = None
        if (each := factor._own_shape()) is not None:
            parts = lax.slice_in_dim(result.factor_marginals[block], first, first + count, axis=-2)
            parts = parts.reshape(batch + each).astype(scores.dtype)
        own.append(parts)
    marginals = result.marginals.reshape(scores.shape).astype(scores.dtype)
    result = dataclasses.replace(result, marginals=marginals, factor_marginals=tuple(own))
    return None if loss is None else loss.astype(scores.dtype), result


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _solve(
    kinds: tuple[Kind, ...], max_steps: int, tol: float, wirings: list[Wiring], examples: _Examples
) -> tuple[Array | None, Relaxation]:
    """For one batch axis. The result's factor marginals are those of the blocks."""
    # Without the barrier, XLA would spend seconds folding a large graph's constants.
    wirings, examples = vary((lax.optimization_barrier(wirings), examples), varying_axes(examples))
    scores, real, givens, start, target = jax.tree.map(jnp.transpose, examples)
    network = Network.of(kinds, wirings, givens, scores, real)
    found = _admm.solve(*lax.stop_gradient((network, start)), max_steps, tol)
    marginals, own = solution(network, found)
    converged = found.status == Status.EXACT.value
    multipliers = found.penalty[None] * (found.state - network.copies(found.marginals))
    shown, parts = unless_failed((marginals.T, [x.T for x in own]), found.status)
    result = Relaxation(
        marginals=jnp.where(real.T, shown, 0),
        factor_marginals=tuple(parts),
        converged=converged,
        integral=converged & jnp.all((marginals == 0) | (marginals == 1), axis=0),
        status=found.status,
        residual=unless_failed(found.residual, found.status),
        steps=found.steps,
        multipliers=jnp.where(network.linked, multipliers, 0).T,
    )
    if target is None:
        return None, result

    ignored = jnp.all((target < 0) | ~real, axis=0) | (found.status == Status.INFEASIBLE.value)
    wanted = jnp.where(real, target, 0)
    blocks = zip(
        kinds,
        network.givens,
        network.to_blocks(network.copies(wanted), hold=False),
        own,
        strict=True,
    )
    terms = [(jnp.where(real, scores, 0), marginals - wanted, (marginals + wanted) / 2)]
    for kind, given, z, means in blocks:
        excess = means - kind.implied(lax.stop_gradient(given), z)
        terms.append((given.scores, excess, jnp.zeros_like(excess)))
    size = scores.shape[-1]
    each, excess, midpoint = (
        jnp.concatenate([x.reshape(math.prod(x.shape[:-1]), size) for x in column]).T
        for column in zip(*terms, strict=True)
    )
    failed = (found.status == Status.BAD_SCORES.value) | ~ignored & jnp.any(
        (wanted != 0) & (wanted != 1), axis=0
    )
    loss = regularised_gain(each, jnp.where((ignored | failed)[:, None], 0, excess), midpoint)
    return jnp.where(failed, jnp.nan, loss), result
