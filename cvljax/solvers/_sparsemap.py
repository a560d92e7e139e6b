"""SparseMAP: from scores, through a solver, to a differentiable `Mixture`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.mixture import Mixture, narrowed
from cvljax._core.sharding import over_shards
from cvljax.solvers._active_set import ActiveSet
from cvljax.solvers._frank_wolfe import FrankWolfe
from cvljax.solvers._solve import solve
from cvljax.solvers._solver import Solver
from cvljax.structures import Structure
from cvljax.structures._polytopes.indicators import describe
from cvljax.structures._polytopes.polytope import Polytope, Problem


def sparsemap(
    scores: Any,
    structure: Structure,
    *,
    lengths: Any = None,
    solver: ActiveSet | FrankWolfe = ActiveSet(),  # noqa: B008 (frozen)
    start: Mixture | None = None,
) -> Mixture:
    r"""Sparsemax for structures: a mixture of a few outcomes, found with a MAP oracle alone.

    $$\mu = \arg\max_{\mu \in \mathrm{conv}\{a_z\}} \langle s, \mu \rangle - \tfrac12 \|\mu\|^2$$

    The marginals are unique. The mixture that gives them need not be.

    Gradients flow through `marginals` and `probs`, so the result feeds `expectation`. They come
    from the solution, and never pass through the solver's steps. `exact_gradient` says where both
    are the true ones. If the solver stopped at a limit that you set, they are those of the best
    affine combination of the outcomes that it had found. `jax.grad`, `grad` of `grad` and
    `jax.hessian` work; `jax.jvp` does not.

    Args:
        scores: The structure's scores, with any leading batch axes.
        structure: Anything with an `argmax` method.
        lengths: The real size of each padded example.
        solver: Under an `ActiveSet` whose limits do not bind, classes and bits are solved in
            closed form.
        start: An earlier result for this structure and these shapes, to start from. Outcomes that
            the scores or the lengths no longer allow are dropped. It gets no gradient.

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
    check_solver(solver)
    polytope, scores, lengths = describe(structure, scores, lengths)
    batch = polytope.batch(scores)
    if start is not None and (not isinstance(start, Mixture) or start.probs.shape[:-1] != batch):
        given = f"one of {start.probs.shape[:-1]}" if isinstance(start, Mixture) else repr(start)
        raise ValueError(f"start must be a Mixture with the batch axes {batch}, not {given}.")
    earlier = None if start is None else (start.outcomes, start.probs)
    run = functools.partial(_sparsemap, polytope, solver)
    mixture: Mixture = over_shards(run, (scores, lengths, earlier), batch)
    return mixture


def sparse_marginals(
    scores: Any, structure: Structure, lengths: Any, solver: Solver
) -> tuple[Any, Array]:
    """`marginals` and `exact_marginals`, without the rest of the mixture even outside `jit`."""
    check_solver(solver)
    polytope, scores, lengths = describe(structure, scores, lengths)
    run = functools.partial(_marginals, polytope, solver)
    result: tuple[Any, Array] = over_shards(run, (scores, lengths, None), polytope.batch(scores))
    return result


def check_solver(solver: Any) -> None:
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an ActiveSet() or a FrankWolfe(), not {solver!r}.")


def for_user(polytope: Polytope, problem: Problem, mixture: Mixture, scores: Any) -> Mixture:
    """A mixture with flat marginals, in the layout and the dtype of the scores."""
    marginals = polytope.marginals(mixture.marginals, problem)
    dtype = jnp.result_type(*jax.tree.leaves(scores))
    return narrowed(dataclasses.replace(mixture, marginals=marginals), dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sparsemap(polytope: Polytope, solver: Solver, args: Any) -> Mixture:
    scores, lengths, start = args
    problem = polytope.problem(scores, lengths)
    return for_user(polytope, problem, solve(polytope, solver, problem, start)[0], scores)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _marginals(polytope: Polytope, solver: Solver, args: Any) -> tuple[Any, Array]:
    mixture = _sparsemap(polytope, solver, args)
    return mixture.marginals, mixture.exact_marginals
