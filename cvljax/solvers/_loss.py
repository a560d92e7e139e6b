"""SparseMAP's Fenchel-Young loss."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cvljax._core.mixture import Mixture, Status
from cvljax._core.sharding import over_shards
from cvljax._core.tracing import keep_rule, vary, varying_axes
from cvljax.solvers._active_set import ActiveSet
from cvljax.solvers._frank_wolfe import FrankWolfe
from cvljax.solvers._solve import outcome_shape, solve
from cvljax.solvers._solver import Solver
from cvljax.solvers._sparsemap import check_solver, for_user
from cvljax.structures import Structure
from cvljax.structures._polytopes.indicators import describe
from cvljax.structures._polytopes.polytope import Polytope, Problem, Target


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

    A negative entry of a target is unlabelled. The target's term then becomes the optimum over the
    outcomes that agree with the other entries, and the loss need no longer be convex.

    Args:
        scores: As in `sparsemap`.
        target: One of the structure's outcomes per example. A target that is negative throughout
            is ignored, and so is an example with no allowed outcome. One that uses a forbidden
            part gives infinity, and one with an entry out of range NaN, as does an unlabelled
            entry for a structure of your own. Nothing checks that a target is a valid structure;
            if it is not, the loss may be negative.
        structure: As in `sparsemap`.
        lengths: As in `sparsemap`.
        solver: As in `sparsemap`.
        has_aux: Whether to return the `Mixture` too. Its `exact_marginals` says whether the loss
            and its gradient are exact.

    Returns:
        One loss per example, or the pair of that and the mixture.

    Examples:
        >>> from cvljax.structures import Matching
        >>> scores = jnp.array([[2.0, 0.0], [0.0, 2.0]])
        >>> [float(sparsemap_loss(scores, target, Matching())) for target in ([0, 1], [1, 0])]
        [0.0, 4.0]
    """
    check_solver(solver)
    polytope, scores, lengths = describe(structure, scores, lengths)
    run = functools.partial(_run, polytope, solver, has_aux)
    result: Array = over_shards(run, (scores, lengths, jnp.asarray(target)), polytope.batch(scores))
    return result


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(polytope: Polytope, solver: Solver, has_aux: bool, args: Any) -> Any:
    scores, lengths, outcome = vary(args, varying_axes(args))
    problem = polytope.problem(scores, lengths)
    shape = problem.bad.shape + outcome_shape(polytope, problem)
    if outcome.shape != shape:
        raise ValueError(
            f"target must be outcomes: integers of shape {shape}, not {outcome.dtype} of shape "
            f"{outcome.shape}."
        )
    target = polytope.target(outcome, problem)
    mixture, failure, wanted, impossible = _both_sides(polytope, solver, problem, target)
    ignored = target.ignored | (failure == Status.INFEASIBLE.value)
    # Where the target is ignored, nothing differs from it.
    excess = jnp.where(ignored[..., None], 0, mixture.marginals - wanted)
    weights = jnp.broadcast_to(polytope.weights(excess.dtype), excess.shape)
    loss = regularised_gain(problem.scores, excess, weights * (mixture.marginals + wanted) / 2)
    loss += jnp.where(impossible & ~ignored, jnp.inf, 0)
    invalid = (target.invalid & ~ignored) | (failure == Status.BAD_SCORES.value)
    loss = jnp.where(invalid, jnp.nan, loss).astype(jnp.result_type(*jax.tree.leaves(scores)))
    return (loss, for_user(polytope, problem, mixture, scores)) if has_aux else loss


def _both_sides(
    polytope: Polytope, solver: Solver, problem: Problem, target: Target
) -> tuple[Mixture, Array, Array, Array | bool]:
    """`solve`'s results, the target's marginals, and whether no outcome fits a partial target."""
    if target.partial is None or target.scores is None:
        return *solve(polytope, solver, problem, None), target.indicators, False
    # As one batch they share a compilation. A bad example costs nothing, so whole targets are that.
    partial = target.partial & ~target.ignored
    agreeing = Problem(target.scores, problem.lengths, problem.bad | ~partial)
    found = solve(polytope, solver, jax.tree.map(lambda *x: jnp.stack(x), problem, agreeing), None)
    (free, failure), (held, no_fit) = (jax.tree.map(operator.itemgetter(i), found) for i in (0, 1))
    impossible = partial & (no_fit == Status.INFEASIBLE.value)
    exact = free.exact_marginals & (held.exact_marginals | ~partial | impossible)
    wanted = jnp.where((partial & ~impossible)[..., None], held.marginals, target.indicators)
    return dataclasses.replace(free, exact_marginals=exact), failure, wanted, impossible


@jax.custom_jvp
def regularised_gain(parts: Array, excess: Array, midpoint: Array) -> Array:
    """How far the objective at the optimum exceeds that at the target, which is `excess` away."""
    return jnp.sum(jnp.where(excess == 0, 0, excess * (parts - midpoint)), axis=-1)


@regularised_gain.defjvp
def _gain_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # At the optimum a change of the marginals has no effect. They stay differentiable, though,
    # which gives the Hessian.
    return keep_rule(regularised_gain)(*primals), jnp.sum(primals[1] * tangents[0], axis=-1)
