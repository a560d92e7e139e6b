"""SparseMAP's derivatives where they are hard: on flat scores, and at second order."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from cvljax import Status, nn, sparsemap, sparsemap_loss
from cvljax.nn._text import BiLSTM
from cvljax.solvers import ActiveSet, FrankWolfe
from cvljax.solvers._solve import solve
from cvljax.structures import DependencyTree, Matching, Sequence
from cvljax.structures._polytopes.codes import Codes
from cvljax.structures._polytopes.indicators import describe
from cvljax.testing import assert_valid_mixture
from tests.cases import wide
from tests.helpers import close, normal

TREE, DEFAULT = DependencyTree(), ActiveSet()


@functools.partial(jax.jit, static_argnums=(0, 1))
def slope(structure, solver, scores, weights):
    """The gradient of a linear function of the first marginals, and the mixture."""

    def value(first):
        own = (first, *scores[1:]) if isinstance(scores, tuple) else first
        mixture = sparsemap(own, structure, solver=solver)
        return jnp.vdot(jax.tree.leaves(mixture.marginals)[0], weights), mixture

    return jax.grad(value, has_aux=True)(jax.tree.leaves(scores)[0])


def errors(found, true):
    return np.linalg.norm(found - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2))


def differences(structure, scores, weights):
    """The Jacobian is symmetric, so one difference in float64 gives a whole gradient."""
    moved = np.float64(scores) + np.array([1e-8, -1e-8])[:, None, None, None] * weights[None]
    ahead, behind = sparsemap(moved, structure).marginals
    return (ahead - behind) / 2e-8


@pytest.mark.parametrize("structure", [TREE, wide(Matching())], ids=["tree", "matching"])
def test_flat_scores_get_the_true_gradient(structure, float64):
    rng = np.random.default_rng(0)
    low_rank = rng.normal(size=(6, 30, 4)) @ rng.normal(size=(6, 4, 30)) / 20
    scores = np.concatenate([normal(0, 6, 30, 30, scale=0.1), low_rank], dtype=np.float32)
    weights = normal(1, *scores.shape)
    found, mixture = slope(structure, DEFAULT, scores, weights)
    assert found.dtype == np.float32
    assert mixture.exact.all()
    assert np.sum(errors(found, differences(structure, scores, weights)) > 0.01) <= 1


@pytest.mark.wide
@pytest.mark.parametrize(
    ("structure", "shapes"),
    [
        (Sequence(), [(16, 6), (15, 6, 6)]),
        wide(DependencyTree(projective=True), [(12, 12)]),
    ],
    ids=["sequence", "projective"],
)
def test_a_gradient_that_float32_cannot_resolve_is_flagged(structure, shapes, float64):
    scales = np.repeat([1, 0.1, 0.01, 0.001], 25)
    leaves = [np.float32((normal(i, 100, *s).T * scales).T) for i, s in enumerate(shapes)]
    scores, weights = tuple(leaves) if leaves[1:] else leaves[0], normal(9, *leaves[0].shape)
    found, mixture = slope(structure, DEFAULT, scores, weights)
    roomy = ActiveSet(capacity=leaves[0][0].size + 1)
    true, _ = slope(structure, roomy, jax.tree.map(np.float64, scores), np.float64(weights))
    wrong = errors(found, true) > 0.01
    assert wrong.any()
    assert not (wrong & mixture.exact_gradient).any()
    assert mixture.exact_gradient[:25].sum() >= 24


@pytest.mark.wide
@pytest.mark.parametrize("solver", [ActiveSet(max_steps=3), wide(FrankWolfe(max_steps=3))])
def test_an_early_stop_has_the_gradient_of_its_own_outcomes(solver):
    scores, weights = normal(0, 1, 6, 6, scale=0.1), normal(1, 1, 6, 6)
    found, mixture = slope(TREE, solver, scores, weights)
    assert not (mixture.exact_gradient | mixture.exact_marginals).any()
    trees = np.float64(TREE.to_indicators(mixture.outcomes[mixture.probs > 0], scores))
    edges = (trees[1:] - trees[0]).reshape(-1, 36).T
    close(found.ravel(), edges @ np.linalg.lstsq(edges, weights.ravel())[0], atol=1e-5)


@pytest.mark.wide
def test_a_fresh_scorer_on_80_words_gets_exact_marginals_from_a_mixture_that_overflows():
    rngs, lengths = nnx.Rngs(0), np.array([80, 64])
    with jax.numpy_rank_promotion("allow"):
        states = BiLSTM(16, 16, rngs=rngs)(normal(0, 2, 80, 16), np.arange(80) < lengths[:, None])
        scores = nn.ArcScorer(32, 32, rngs=rngs)(states) / 100
    # The scorer's own scores have low rank, and just fit. Scores of full rank do not.
    scores = scores.at[1].add(normal(1, 80, 80, scale=0.01))
    mixture = sparsemap(scores, TREE, lengths=lengths)
    assert mixture.status[1] == Status.OUT_OF_CAPACITY
    assert mixture.exact_marginals.all()
    assert not mixture.exact_gradient.any()
    assert_valid_mixture(mixture, TREE, exact=False)
    # No tree improves on them, and each word has one head.
    slopes = scores - mixture.marginals
    gaps = jnp.sum(slopes * (TREE.argmax(slopes, lengths) - mixture.marginals), axis=(1, 2))
    close(gaps, [0, 0], atol=1e-4)
    close(mixture.marginals.sum((1, 2)), lengths, atol=1e-3)


@pytest.fixture(
    scope="module",
    params=[(DependencyTree(single_root=True), (20, 20)), (TREE, (20, 20)), (Matching(), (18, 20))],
    ids=["single root", "tree", "matching"],
)
def in_full(request):
    """Problems and their whole mixtures, in this machine's style: the other would take minutes."""
    (structure, shape), rng = request.param, np.random.default_rng(0)
    scales = np.repeat([0.2, 0.5, 1, 2], 12)[:, None, None]
    scores = rng.normal(size=(48, *shape))
    scores[::3] = rng.normal(size=(16, shape[0], 2)) @ rng.normal(size=(16, 2, 20)) / 2
    scores = np.where(rng.random(scores.shape) < 0.1, -np.inf, scales * scores).astype(np.float32)
    lengths = rng.integers(14, shape[0] + 1, 48)
    lengths = (lengths, lengths + 2) if structure == Matching() else lengths
    whole = sparsemap(scores, structure, lengths=lengths, solver=ActiveSet(capacity=401))
    return structure, scores, lengths, jax.device_get(whole)


@pytest.mark.wide
def test_marginals_that_are_found_without_a_mixture_are_the_mixtures(in_full, style):
    """With the mixture unused, the constraints finish the solve."""
    structure, scores, lengths, whole = in_full

    @jax.jit
    def alone(scores):
        mixture = sparsemap(scores, structure, lengths=lengths)
        return mixture.marginals, mixture.exact_marginals

    marginals, exact = alone(scores)
    assert whole.exact.all()
    assert exact.all()
    assert np.mean(whole.steps > 40) > 0.5
    close(marginals, whole.marginals, atol=2e-4)


def corner(scores):
    return sparsemap(scores, Matching()).marginals[0, 0] ** 2


def loss(scores):
    return sparsemap_loss(scores, np.arange(2), Matching())


@pytest.mark.parametrize(
    ("fn", "outer", "size"),
    [(corner, jax.jacrev, 8), wide(corner, jax.jacfwd, 8), wide(loss, jax.jacrev, 4)],
)
def test_second_derivatives_inside_a_scan(fn, outer, size):
    total = jax.grad(lambda scores: jax.lax.map(fn, scores).sum())
    found = jax.jit(outer(total))(normal(0, 1, 2, 2, scale=0.3))
    close(found.reshape(4, 4)[0], np.array([1, -1, -1, 1]) / size)


@pytest.mark.wide
def test_a_hessian_with_one_cotangent_that_is_constant():
    def value(scores):
        mixture = sparsemap(scores, Matching())
        return mixture.marginals[0, 0] + jnp.sum(mixture.probs**2)

    # The probabilities are 1/2 + d and 1/2 - d, where d is a quarter of the outcomes' difference.
    signs = np.array([1, -1, -1, 1])
    found = jax.jit(jax.hessian(value))(normal(0, 2, 2, scale=0.3))
    close(found.reshape(4, 4), np.outer(signs, signs) / 4)


@pytest.mark.wide
def test_the_penalty_may_weigh_each_part(float64):
    """Factor graphs share a part between factors, and so divide its penalty."""
    weights = np.random.default_rng(0).uniform(0.3, 3, 25)

    class Weighted(Codes):
        def weights(self, dtype, parts=None):
            return jnp.asarray(weights[:parts], dtype)

    polytope, tables, sizes = describe(TREE, np.float64(normal(1, 5, 5, scale=0.5)), None)
    polytope = Weighted(*(getattr(polytope, field.name) for field in dataclasses.fields(polytope)))
    problem, push = polytope.problem(tables, sizes), np.float64(normal(2, 25))

    @jax.jit
    def solved(scores):
        def both(scores):
            mixture, _ = solve(polytope, DEFAULT, problem._replace(scores=scores), None)
            parts = TREE.to_indicators(mixture.outcomes, np.eye(5)).mT.reshape(-1, 25)
            return jnp.stack([mixture.marginals, mixture.probs @ parts])

        return both(scores), jax.jacrev(lambda scores: both(scores) @ push)(scores)

    (marginals, _), gradients = solved(problem.scores)
    slopes = np.reshape(problem.scores - weights * marginals, (5, 5)).T
    close(np.vdot(slopes, TREE.argmax(slopes) - marginals.reshape(5, 5).T), 0, atol=1e-10)
    ahead, behind = (solved(problem.scores + step * push)[0] for step in (1e-6, -1e-6))
    close(gradients, (ahead - behind) / 2e-6, atol=1e-6)
