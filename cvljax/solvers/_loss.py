"""SparseMAP's Fenchel-Young loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cvljax._arrays import as_float_tree, is_float, widen
from cvljax._mixture import Mixture, Status
from cvljax._tracing import vary, varying_axes
from cvljax.solvers._active_set import ActiveSet
from cvljax.solvers._frank_wolfe import FrankWolfe
from cvljax.solvers._sparsemap import describe, sparsemap
from cvljax.structures import BitVector, Categorical, Structure
from cvljax.structures._from_map import FromMap, flatten, unflatten
from cvljax.structures._log_space import finite_or_zero
from cvljax.structures._structure import available, require
from cvljax.structures._tabular import Tabular
from cvljax.structures._vectors import mask_vector, real_entries


def sparsemap_loss(
    scores: Any,
    target: ArrayLike,
    structure: Structure,
    *,
    lengths: Any = None,
    solver: ActiveSet | FrankWolfe = ActiveSet(),  # noqa: B008 (frozen)
    has_aux: bool = False,
) -> Array | tuple[Array, Mixture]:
    r"""How far SparseMAP's objective at its optimum exceeds its value at the target outcome.

    $$L = \langle s, \mu \rangle - \tfrac12 \|\mu\|^2 - \langle s, a \rangle + \tfrac12 \|a\|^2$$

    It is convex in the scores, and zero exactly when SparseMAP gives the target alone. Its
    gradient is the marginals less the target's indicators, and costs nothing further. If the
    solver stopped early, the loss is too low by at most the mixture's `gap`.

    Args:
        scores: As in `sparsemap`.
        target: One of the structure's outcomes per example. A target that is negative throughout
            is ignored, and so is an example with no allowed outcome. One that uses a forbidden
            part gives infinity, and one with an entry out of range NaN. Nothing checks that a
            target is a valid structure; if it is not, the loss may be negative.
        structure: As in `sparsemap`.
        lengths: As in `sparsemap`.
        solver: As in `sparsemap`.
        has_aux: Whether to return the `Mixture` too, to see whether it is exact.

    Returns:
        One loss per example, or the pair of that and the mixture.

    Examples:
        >>> from cvljax.structures import Matching
        >>> scores = jnp.array([[2.0, 0.0], [0.0, 2.0]])
        >>> [float(sparsemap_loss(scores, target, Matching())) for target in ([0, 1], [1, 0])]
        [0.0, 4.0]
    """
    scores = as_float_tree(scores)
    dtype = jnp.result_type(*jax.tree.leaves(scores))
    scores = jax.tree.map(widen, scores)
    mixture = sparsemap(scores, structure, lengths=lengths, solver=solver)
    batch, target = mixture.exact.shape, jnp.asarray(target)
    shape = batch + mixture.outcomes.shape[len(batch) + 1 :]
    if target.shape != shape or (is_float(target) and isinstance(structure, Tabular | Categorical)):
        raise ValueError(
            f"target must be outcomes: integers of shape {shape}, not {target.dtype} of shape "
            f"{target.shape}."
        )
    arrange = _tabular if isinstance(structure, Tabular) else _flat
    parts, means, wanted, penalised, real, known = arrange(
        structure, scores, lengths, mixture, target
    )

    def every(mask: Array) -> Array:
        return jnp.all(flatten(mask | ~real, batch), axis=-1)

    ignored = every(target < 0) | (mixture.status == Status.INFEASIBLE.value)
    terms = parts, means, wanted
    parts, means, wanted = vary(terms, varying_axes(terms))
    # Where the target is ignored, nothing differs from it.
    excess = jnp.where(ignored[..., None], 0, means - wanted)
    loss = _loss(parts, excess, penalised * (means + wanted) / 2)
    invalid = (~ignored & ~every(known)) | (mixture.status == Status.BAD_SCORES.value)
    loss = jnp.where(invalid, jnp.nan, loss).astype(dtype)
    if not has_aux:
        return loss
    return loss, jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, mixture)


@jax.custom_jvp
def _loss(parts: Array, excess: Array, midpoint: Array) -> Array:
    return jnp.sum(jnp.where(excess == 0, 0, excess * (parts - midpoint)), axis=-1)


@_loss.defjvp
def _loss_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # At the optimum a change of the marginals has no effect. They stay differentiable, though,
    # which gives the Hessian.
    return _loss(*primals), jnp.sum(primals[1] * tangents[0], axis=-1)


def _tabular(structure: Any, scores: Any, lengths: Any, mixture: Mixture, target: Array) -> Any:
    """Flat scores, marginals, target and penalty mask; which entries are real, and in range."""
    prepared, _ = structure._prepare(scores, lengths)
    tables, real = prepared.tables, prepared.real
    wanted = structure._one_hot(jnp.where(real, target, -1), tables)
    penalised = [jnp.full(table.shape, table is tables[0]) for table in tables]
    trees = tables, structure._arrange(mixture.marginals), wanted, penalised
    known = (target >= 0) & (target < tables[0].shape[-1])
    return *(flatten(tree, prepared.batch) for tree in trees), real, known


def _flat(structure: Any, scores: Any, lengths: Any, mixture: Mixture, target: Array) -> Any:
    polytope, batch = describe(structure, scores, lengths)
    real = real_entries(scores, lengths) if isinstance(structure, BitVector) else jnp.array(True)
    known, parts = jnp.ones_like(target, bool), flatten(scores, batch)
    if isinstance(structure, Categorical):
        known = target < parts.shape[-1]
        parts = mask_vector(scores, lengths)
        parts -= jax.lax.stop_gradient(finite_or_zero(parts.max(-1, keepdims=True)))
    elif isinstance(structure, BitVector | FromMap) or "to_outcome" not in available(structure):
        known = (target == 0) | (target == 1)
    if {"to_outcome", "to_indicators"} & set(available(structure)):
        require(structure, "to_indicators")
        wanted = structure.to_indicators(jnp.where(real, target, -1), scores)
    else:
        wanted = unflatten(flatten(target > 0, batch), scores, len(batch))
    return (
        parts,
        flatten(mixture.marginals, batch),
        flatten(wanted, batch),
        polytope.mask,
        real,
        known,
    )
