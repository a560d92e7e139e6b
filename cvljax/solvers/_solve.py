"""From a batch of problems to a differentiable `Mixture` with flat marginals."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.batches import each_example
from cvljax._core.demand import demand
from cvljax._core.loops import flat_batch
from cvljax._core.mixture import Mixture, Status, assemble, unless_failed
from cvljax._core.tracing import vary, varying_axes
from cvljax.solvers import _dual, _face, _iterate
from cvljax.solvers._derivative import differentiable, through_face, through_vertices
from cvljax.solvers._iterate import Plan, Solution
from cvljax.solvers._slots import scratch, trial
from cvljax.solvers._solver import Solver
from cvljax.structures._polytopes.polytope import Polytope, Problem

# Without a mixture to return, the constraints finish a solve sooner than further steps would.
_STEPS_FOR_MARGINALS = 40


def solve(
    polytope: Polytope, solver: Solver, problem: Problem, start: tuple[Array, Array] | None
) -> tuple[Mixture, Array]:
    """The mixture, and a status that tells failures apart without needing the mixture's slots.

    `start` holds an earlier mixture's outcomes and probabilities.
    """
    problem = vary(problem, varying_axes((problem, start)))
    if polytope.closed_form and solver._keeps_inverse:
        closed_form, slots = polytope.closed_form
        if all(limit is None or limit >= slots for limit in (solver.capacity, solver.max_steps)):
            mixture = _with_slots(closed_form(problem), solver.capacity or slots)
            return mixture, jnp.asarray(mixture.status)

    usual = 8 * sum(map(sum, polytope.penalised_shapes)) + 32
    capacity, max_steps = solver._limits(min(usual, polytope.dimension + 1))
    plan, fixed = Plan(polytope, solver, capacity), lax.stop_gradient(problem)
    # A limit that the user has set is part of the method, so its early stop stands.
    finishes = solver._keeps_inverse and solver.capacity is None and solver.max_steps is None
    finishes &= polytope.constraints is not None
    slots_used = demand()
    budget = jnp.where(slots_used.wanted | (not finishes), max_steps, _STEPS_FOR_MARGINALS)
    found = _mix(plan, fixed, budget, start)
    found = found._replace(spanned=found.spanned & _resolved(polytope, fixed.scores, found))

    failure, exact = found.status, found.status == Status.EXACT.value
    vertices, probs, status, gap, steps, spanned = slots_used.claim(
        (found.vertices, found.probs, found.status, found.gap, found.steps, found.spanned)
    )
    support = found.vertices, probs > 0
    mean, probs = differentiable(
        through_vertices, polytope, problem.scores, support, (found.mean, probs)
    )
    if polytope.constraints is not None:
        marginals, solved = _from_constraints(polytope, problem, found, finishes)
        mean = marginals if finishes else jnp.where(solved[..., None], marginals, mean)
        exact |= solved
    outcomes, gap = polytope.outcomes(vertices, fixed), unless_failed(gap, status)
    more = {"gap": gap, "steps": steps, "exact_gradient": spanned, "exact_marginals": exact}
    return assemble(probs, outcomes, unless_failed(mean, failure), status, **more), failure


def _resolved(polytope: Polytope, scores: Array, found: Solution) -> Array:
    """Whether rounding leaves no doubt which face the solution is on."""
    used, live = found.mean > 0, found.probs > 0
    # A part that is barely used may really be unused.
    clear = ~jnp.any(used & (found.mean < 2 * found.noise[..., None]), axis=-1)
    if polytope.constraints is not None:
        return clear
    # No part shows how near the other facets are. Their distances shrink with the scores' spread,
    # and beyond this ratio one was within rounding in over 1% of projective trees and sequences.
    spread = jnp.std(jnp.where(used, scores, 0), axis=-1, where=used)
    # The empty outcome has no spread, which gives NaN.
    margin = jnp.fmax(spread, jnp.min(jnp.where(live, found.probs, 1), axis=-1))
    return clear & (256 * (jnp.sum(live, axis=-1) - 1) * found.noise <= margin)


def _with_slots(mixture: Mixture, slots: int) -> Mixture:
    axis = mixture.probs.ndim - 1

    def padded(x: Array, filler: int) -> Array:
        widths = [(0, (slots - x.shape[axis]) * (each == axis)) for each in range(x.ndim)]
        return jnp.pad(x, widths, constant_values=filler)

    probs, outcomes = padded(mixture.probs, 0), padded(mixture.outcomes, -1)
    return dataclasses.replace(mixture, probs=probs, outcomes=outcomes)


def outcome_shape(polytope: Polytope, problem: Problem) -> tuple[int, ...]:
    batch, encoding = problem.bad.shape, polytope.encoding
    vertex = jnp.zeros_like(problem.bad, encoding.dtype, (*batch, 1, encoding.width))
    return tuple(jax.eval_shape(polytope.outcomes, vertex, problem).shape[len(batch) + 1 :])


def _warm(plan: Plan, problem: Problem, outcomes: Array, probs: Array) -> tuple[Array, Array]:
    """Vertices, and probabilities that are zero for those that this problem does not allow."""
    polytope, shape = plan.polytope, probs.shape + outcome_shape(plan.polytope, problem)
    if outcomes.shape != shape or probs.shape[-1] > plan.capacity:
        raise ValueError(
            f"start has outcomes of shape {outcomes.shape}, but these scores and this solver give "
            f"{(*probs.shape[:-1], plan.capacity, *shape[probs.ndim :])}."
        )
    vertices, fits = polytope.vertices(outcomes, problem)
    forbidden = flat_batch(
        jax.vmap(lambda args: polytope.encoding.pick(*args) == -jnp.inf),
        (problem.scores, vertices),
        problem.bad.shape,
    )
    usable = fits & ~forbidden.any(-1) & (probs > 0)
    return vertices, jnp.where(usable, lax.stop_gradient(probs), 0).astype(problem.scores.dtype)


def _mix(plan: Plan, problem: Problem, budget: Array, start: Any) -> Solution:
    batch, oracle = problem.bad.shape, plan.polytope.longest
    rows = plan.capacity if plan.solver._keeps_inverse else 0
    found: Solution = each_example(
        functools.partial(_iterate.solve, plan),
        (
            problem,
            jnp.broadcast_to(budget, batch),
            start and _warm(plan, problem, *start),
        ),
        batch,
        longest=oracle and max(oracle, plan.longest),
        scratch=scratch(rows, problem.scores.dtype),
        trial=trial(functools.partial(_iterate.solve_in, plan), rows, problem.scores.dtype),
    )
    return found


def _from_constraints(
    polytope: Polytope, problem: Problem, found: Solution, finishes: bool
) -> tuple[Array, Array]:
    """Marginals whose gradient comes from their face, and whether that face was found."""
    exact = found.status == Status.EXACT.value
    # A mixture that spans its face needs no help, and the oracle's duals hold its constraints.
    wanted = (exact & ~found.spanned) | (finishes & (found.status >= Status.OUT_OF_STEPS.value))
    scores = lax.stop_gradient(problem.scores)
    face, converged = each_example(
        functools.partial(_dual.solve_dual, polytope),
        _dual.Start(scores, problem.lengths, found.mean, found.duals, wanted, found.optimal),
        exact.shape,
        longest=_face.longest(polytope),
    )
    # An exact mixture's own mean stands, so that its outcomes average to the marginals.
    point = jnp.where((converged & ~exact)[..., None], face.point, found.mean)
    (point,) = differentiable(through_face, polytope, problem.scores, face, (point,))
    return point, converged | found.spanned
