"""SparseMAP: from scores, through a solver, to a differentiable `Mixture`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._arrays import as_float_tree, widen
from cvljax._loops import each_example
from cvljax._mixture import Mixture, Status, assemble
from cvljax._tracing import vary, varying_axes
from cvljax.solvers import _closed_form
from cvljax.solvers._active_set import ActiveSet
from cvljax.solvers._derivative import differentiable
from cvljax.solvers._frank_wolfe import FrankWolfe
from cvljax.solvers._iterate import Solution, Solver, solve
from cvljax.solvers._polytope import Codes, Indicators, Polytope
from cvljax.solvers._slots import allocation
from cvljax.structures import BitVector, Categorical, Structure
from cvljax.structures._from_map import (
    batch_shape,
    flatten,
    has_bad_score,
    penalised_leaves,
    per_example,
)
from cvljax.structures._structure import available, require
from cvljax.structures._tabular import Prepared, Tables, Tabular
from cvljax.structures._vectors import mask_vector, real_entries


def sparsemap(
    scores: Any,
    structure: Structure,
    *,
    lengths: Any = None,
    solver: ActiveSet | FrankWolfe = ActiveSet(),  # noqa: B008 (frozen)
) -> Mixture:
    r"""Sparsemax for structures: a mixture of a few outcomes, found with a MAP oracle alone.

    $$\mu = \arg\max_{\mu \in \mathrm{conv}\{a_z\}} \langle s, \mu \rangle - \tfrac12 \|\mu\|^2$$

    The marginals are unique. The mixture that gives them need not be.

    Gradients flow through `marginals` and `probs`, so the result feeds `expectation`. They hold
    the mixture's outcomes fixed, and never pass through the solver's steps. If the solver stopped
    early, they are those of the best affine combination of the outcomes that it had found, which
    may differ from the true ones. `jax.grad` and `jax.hessian` work; `jax.jvp` and `grad` of
    `grad` do not.

    Args:
        scores: The structure's scores, with any leading batch axes.
        structure: Anything with an `argmax` method.
        lengths: The real size of each padded example.
        solver: With the default, classes and bits are solved in closed form.

    Returns:
        A `Mixture`, whose slots are in no particular order. Where `exact` is false, `status` says
        why; a solver that ran out of steps or capacity still returns a valid mixture.

    Examples:
        >>> from cvljax.structures import DependencyTree
        >>> mixture = sparsemap(jnp.array([[1.0, 0.5], [0.0, 1.0]]), DependencyTree())
        >>> mixture.marginals.tolist(), int(mixture.support_size), bool(mixture.exact)
        ([[1.0, 0.25], [0.0, 0.75]], 2, True)

    References:
        Niculae, Martins, Blondel and Cardie (2018), SparseMAP: Differentiable Sparse Structured
        Inference, arXiv:1802.04223.
    """
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an ActiveSet() or a FrankWolfe(), not {solver!r}.")
    require(structure, "argmax")
    mixture: Mixture
    if isinstance(structure, Tabular):
        mixture = _over_codes(structure, solver, *structure._prepare(scores, lengths))
    elif type(structure) in (Categorical, BitVector) and solver == ActiveSet():
        scores = mask_vector(scores, lengths)
        if isinstance(structure, BitVector):
            real, budget = real_entries(scores, lengths), structure._binding(scores)
            mixture = _closed_form.over_bits(scores, real, budget)
        else:
            mixture = _closed_form.over_classes(scores)
    else:
        scores = as_float_tree(scores)
        polytope, batch = describe(structure, scores, lengths)
        mixture = _over_indicators(polytope, solver, batch, scores, per_example(lengths, batch))
    return mixture


def describe(structure: Structure, scores: Any, lengths: Any) -> tuple[Indicators, tuple[int, ...]]:
    """A structure's polytope, from its `argmax` alone, and the scores' batch axes."""
    try:
        hash(structure)
    except TypeError:
        raise ValueError("structure must be hashable; make it a frozen dataclass.") from None
    oracle = getattr(structure, "_call", structure.argmax)
    batch = batch_shape(oracle, scores, lengths, getattr(structure, "ndim", None))
    leaves, tree = jax.tree.flatten(scores)
    penalised = penalised_leaves(scores, getattr(structure, "unpenalised", ()))
    shapes = tuple(leaf.shape[len(batch) :] for leaf in leaves)
    return Indicators(structure, tree, shapes, tuple(penalised)), batch


def _solve(
    polytope: Polytope,
    solver: Solver,
    tables: Tables,
    lengths: Any,
    bad: Array,
    penalised: list[tuple[int, ...]],
) -> Solution:
    usual = 4 * sum(map(sum, penalised)) + 32
    capacity, max_steps = solver._limits(usual, sum(map(math.prod, penalised)))
    tables = vary(tables, varying_axes((tables, lengths)))
    found: Solution = each_example(
        functools.partial(solve, polytope, solver, capacity, max_steps),
        lax.stop_gradient((tables, lengths)),
        bad.shape,
        longest=polytope.longest(tables, allocation(capacity)),
    )
    probs, marginals = differentiable(polytope, tables, found)
    status = jnp.where(bad, Status.BAD_SCORES.value, found.status)
    return found._replace(probs=probs, marginals=marginals, status=status)


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _over_codes(structure: Tabular, solver: Solver, prepared: Prepared, dtype: Any) -> Mixture:
    tables, shape = prepared.tables, prepared.tables[0].shape[-2:]
    found = _solve(Codes(structure), solver, tables, prepared.length, prepared.bad, [shape])
    outcomes = jnp.where(prepared.real[..., None, :], found.vertices, -1)
    marginals = structure._finish(found.marginals, prepared, tables[0].dtype)
    return assemble(found.probs, outcomes, marginals, found.status, dtype, found.gap, found.steps)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _over_indicators(
    polytope: Indicators, solver: Solver, batch: tuple[int, ...], scores: Any, lengths: Any
) -> Mixture:
    structure, flat = polytope.structure, flatten(scores, batch)
    # Padding may hold anything, and only the oracle knows where it is.
    bad = has_bad_score(scores, batch) & (lengths is None)
    penalised = [s for s, counts in zip(polytope.shapes, polytope.penalised, strict=True) if counts]
    found = _solve(polytope, solver, (widen(flat),), lengths, bad, penalised)
    indicators = polytope.unflatten(found.vertices.astype(flat.dtype))
    if "to_outcome" in available(structure):
        outcomes = jnp.asarray(structure.to_outcome(indicators))
        if outcomes.shape[: found.probs.ndim] != found.probs.shape:
            raise ValueError(
                f"to_outcome must keep the leading axes {found.probs.shape}, but gave shape "
                f"{outcomes.shape}."
            )
    else:
        outcomes = (indicators if isinstance(indicators, Array) else found.vertices).astype("int32")
    if isinstance(structure, BitVector):
        outcomes = jnp.where(real_entries(scores, lengths)[..., None, :], outcomes, -1)
    marginals = polytope.unflatten(found.marginals[0])
    return assemble(
        found.probs, outcomes, marginals, found.status, flat.dtype, found.gap, found.steps
    )
