"""LP-SparseMAP against a general solver, SparseMAP and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from cvljax import Status, sparsemap
from cvljax import factors as f
from cvljax.factors import lp_sparsemap, lp_sparsemap_loss
from cvljax.structures import DependencyTree, Matching
from tests.cases import wide
from tests.factors.graphs import GRAPHS, by_scipy, dependents
from tests.helpers import close, finite_difference, normal, on_four_devices

MATCHING = GRAPHS["matching"](None)
NAMES = [name if name in ("matching", "logic", "pairs") else wide(name) for name in GRAPHS]


def drawn(graph):
    scales = np.array([0.1, 0.5, 1, 1, 3, 10], np.float32).reshape(-1, *[1] * graph.u.ndim)
    return normal(0, 6, *graph.u.shape) * scales + 0.3, normal(1, 6, *graph.own, scale=0.5)


@pytest.mark.parametrize("name", NAMES)
def test_the_marginals_and_the_loss_are_a_general_solver_s(name):
    graph = GRAPHS[name]
    scores, own = drawn(graph)

    @jax.jit
    def run(scores, own, target):
        loss, pull_back, found = jax.vjp(
            lambda x: lp_sparsemap_loss(x, target, graph(own), has_aux=True), scores, has_aux=True
        )
        return found, loss, pull_back(jnp.ones(6))[0]

    # Scores this large give an outcome of the whole graph, unless the relaxation is loose.
    sharp = run(1000 * scores[::-1], 0 * own, np.zeros_like(scores))[0]
    target = np.broadcast_to(sharp.marginals[np.flatnonzero(sharp.integral)[0]], scores.shape)
    found, losses, slopes = run(scores, own, target)
    assert found.converged.all()
    close(slopes, found.marginals - target)
    for row, extra, marginals, loss in zip(scores, own, found.marginals, losses, strict=True):
        expected, best = by_scipy(graph, row, extra)
        close(marginals, expected, atol=1e-4)
        held, value = by_scipy(graph, 100 * (2 * target[0] - 1), extra)
        close(held, target[0], atol=1e-5)
        close(loss, best - value + np.sum((100 - row) * target[0]), atol=5e-4)


@pytest.mark.wide
@pytest.mark.parametrize("name", GRAPHS)
def test_gradients_match_finite_differences(name, float64):
    graph = GRAPHS[name]
    start = np.concatenate([np.float64(x[1]).ravel() for x in drawn(graph)])

    def outputs(x):
        scores, own = jnp.split(x, [graph.u.size])
        found = lp_sparsemap(scores.reshape(graph.u.shape), graph(own.reshape(graph.own)))
        flat = ravel_pytree((found.marginals, found.factor_marginals))[0]
        return flat, flat

    both = jax.jit(jax.jacrev(outputs, has_aux=True))
    expected = finite_difference(lambda x: both(x)[1], start, 1e-5)
    assert np.trace(expected) > 0.5
    close(both(start)[0], expected, atol=1e-4)


@pytest.mark.wide
@pytest.mark.parametrize("scale", [0.1, 1, 1000])
def test_rows_and_columns_make_a_matching_at_full_size_with_its_gradient(scale):
    u, scores, weights = (
        f.variables(20, 20),
        normal(0, 8, 20, 20, scale=scale),
        normal(1, 8, 20, 20),
    )
    graph = f.FactorGraph(u, [*map(f.Xor, u), *map(f.AtMostOne, u.T)])
    found, expected = (
        (value, *pull_back(weights))
        for value, pull_back in (
            jax.vjp(lambda x: lp_sparsemap(x, graph).marginals, scores),
            jax.vjp(lambda x: sparsemap(x, Matching()).marginals, scores),
        )
    )
    close(found[0], expected[0], atol=1e-4 if scale < 10 else 1e-3)
    same_face = np.all((found[0] > 0) == (expected[0] > 0), axis=(1, 2))
    assert same_face.mean() > 0.7
    close(found[1][same_face], expected[1][same_face], atol=1e-3)


def test_many_factors_of_one_kind_compile_once():
    def size(n):
        u = f.variables(n, n)
        graph = f.FactorGraph(u, [*map(f.Xor, u), *map(f.Or, u.T)])
        return (
            jax.jit(lambda x: lp_sparsemap(x, graph))
            .lower(jnp.ones((n, n)))
            .as_text()
            .count("while")
        )

    assert size(3) == size(12)


@pytest.mark.wide
def test_padded_trees_are_the_shorter_ones(style):
    def run(scores, lengths):
        u, real = f.variables(*scores.shape[1:]), np.arange(scores.shape[1]) < lengths[:, None]
        trees = f.Structured(u, DependencyTree(), lengths=lengths)
        graph = f.FactorGraph(u, [trees, f.Budget(dependents(u), 1)])
        return lp_sparsemap(scores, graph, where=real[:, :, None] & real[:, None])

    scores = drawn(GRAPHS["valency"])[0]
    padded = np.pad(scores, ((0, 0), (0, 2), (0, 2)), constant_values=np.nan)
    found = run(padded, np.array([4, 4, 4, 4, 1, 0]))
    assert found.converged.all()
    expected = np.zeros_like(padded)
    expected[:4, :4, :4] = [by_scipy(GRAPHS["valency"], x, np.zeros(0))[0] for x in scores[:4]]
    expected[4, 0, 0] = 1
    close(found.marginals, expected, atol=1e-4)


def test_statuses_and_a_warm_start():
    scores = drawn(GRAPHS["matching"])[0]
    scores[0, 0, 0] = np.nan
    scores[1, 0] = scores[2, :2, 1:] = scores[3, 0, 0] = -np.inf
    found = lp_sparsemap(scores, MATCHING)
    failures = [Status.BAD_SCORES, Status.INFEASIBLE, Status.OUT_OF_STEPS]
    assert found.status.tolist() == failures + [Status.EXACT] * 3
    assert np.isnan(found.marginals[0]).all()
    assert not found.marginals[1].any()
    assert found.residual[2] > 0.1
    close(found.marginals[3:], sparsemap(scores[3:], Matching()).marginals, atol=1e-4)
    moved = scores + normal(2, *scores.shape, scale=1e-3)
    cold, warm = lp_sparsemap(moved, MATCHING), lp_sparsemap(moved, MATCHING, start=found)
    close(warm.marginals[3:], cold.marginals[3:], atol=1e-4)
    assert warm.steps[3:].sum() < 0.7 * cold.steps[3:].sum()


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_finite_mask_leaves_the_other_scores_their_digits(mask):
    scores, off = drawn(GRAPHS["matching"])[0], np.eye(3, 4, 1, dtype=bool)[None]
    found = lp_sparsemap(np.where(off, np.float32(mask), scores), MATCHING)
    assert found.converged.all()
    close(found.marginals, sparsemap(np.where(off, -np.inf, scores), Matching()).marginals, 1e-4)


def test_huge_scores_give_the_solution_or_say_that_they_do_not():
    scores = np.tile(drawn(GRAPHS["matching"])[0][2], (6, 1, 1))
    scores[0], scores[1], scores[2] = -1e9, 1e6, scores[2] + 100
    scores[3, 0, 0], scores[4, 0, 0], scores[5, 0] = 1e6, 1e9, -1e9
    found = lp_sparsemap(scores, MATCHING)
    done = np.array(found.converged)
    assert done[2:5].all()
    close(found.marginals[done], sparsemap(scores, Matching()).marginals[done], atol=2e-4)


def test_a_loose_relaxation_is_not_integral():
    # No two of three may be on, yet each can be half on.
    u = f.variables(3)
    found = lp_sparsemap(np.full(3, 9.0), f.FactorGraph(u, [f.AtMostOne(np.c_[u, np.roll(u, 1)])]))
    close(found.marginals, [0.5] * 3, atol=1e-5)
    assert found.converged
    assert not found.integral


@pytest.mark.wide
@pytest.mark.parametrize("mapped", [jax.vmap, on_four_devices])
def test_transformations_with_a_traced_budget(mapped):
    u, scores, budgets = f.variables(3, 4), normal(0, 4, 3, 4) + 1, np.float32([1, 2, 3, 1.5])

    def total(scores, budget):
        graph = f.FactorGraph(u, [f.Xor(u), f.Budget(u.T, budget[..., None])])
        return jnp.sum(jnp.sin(lp_sparsemap(scores, graph).marginals))

    close(
        *(jax.jit(fn)(scores, budgets) for fn in (mapped(jax.grad(total)), jax.grad(total))), 1e-5
    )


U, TREE = f.variables(2, 2), DependencyTree()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: f.Xor(np.ones(2)), "entries of factors.variables"),
        (lambda: f.Xor([U[0], U[1, 0]]), "one shape"),
        (lambda: f.Structured(U, TREE, [2, 1]), "lengths= by name"),
        (
            lambda: lp_sparsemap(1.0 * U, f.FactorGraph(U, [f.Structured(U, TREE, lengths=3)])),
            "lengths must be in",
        ),
        (lambda: f.FactorGraph(U, f.Or(U)), "must be a list"),
        (lambda: f.FactorGraph(U, []), "at least one factor"),
        (lambda: f.FactorGraph(U, [f.Or(f.variables(5))]), "names variable 4"),
        (lambda: f.FactorGraph(U.T, [f.Or(U)]), "whole of factors.variables"),
        (lambda: lp_sparsemap(np.ones(3), MATCHING), "must end with"),
        (lambda: lp_sparsemap(1.0 * U, f.FactorGraph(U, [f.Budget(U, -1)])), "budget"),
        (lambda: lp_sparsemap(1.0 * U, f.FactorGraph(U, [f.Pair(U.ravel(), 0.0)])), r"\(..., 2\)"),
        (
            lambda: lp_sparsemap(1.0 * U, f.FactorGraph(U, [f.Structured(~U, Matching())])),
            "negated",
        ),
        (
            lambda: jax.grad(
                lambda b: lp_sparsemap(1.0 * U, f.FactorGraph(U, [f.Budget(U, b)])).marginals.sum()
            )(1.0),
            "no gradient",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
