import functools

import jax
import numpy as np
import pytest

from cvljax import Status, sparsemap
from cvljax.solvers import ActiveSet, FrankWolfe
from cvljax.structures import DependencyTree
from cvljax.testing import assert_valid_mixture
from tests.cases import CASES, cases, rounding
from tests.helpers import close, normal

TREE = DependencyTree()


@pytest.mark.wide
def test_nearby_scores_take_a_third_of_the_steps():
    scores = normal(0, 16, 20, 20)
    moved = scores + normal(1, *scores.shape, scale=0.01)
    cold, warm = sparsemap(moved, TREE), sparsemap(moved, TREE, start=sparsemap(scores, TREE))
    assert warm.exact.all()
    assert warm.steps.sum() <= cold.steps.sum() / 3
    close(warm.marginals, cold.marginals, atol=1e-4)


@cases("budget", "sequence", "single root", "wide matching", "own", "alignment", quick=["sequence"])
def test_a_start_from_other_scores_masks_and_lengths_changes_no_marginal(case):
    @jax.jit
    def solve(scores, length, start=None):
        lengths = case.lengths(length)
        return sparsemap(case.unflatten(scores), case.structure, lengths=lengths, start=start)

    scores, lengths = case.examples()
    cold = solve(scores, lengths)
    other = np.roll(scores, 7, axis=0)
    other[0, 0] = np.nan
    warm = solve(scores, lengths, solve(other, np.roll(lengths, 7)))
    assert_valid_mixture(warm)
    assert warm.status.tolist() == cold.status.tolist()
    for row, *pair in zip(scores, *(case.flatten(m.marginals) for m in (warm, cold)), strict=True):
        close(*(x[case.penalised] for x in pair), atol=10 * rounding(row))


@pytest.mark.wide
@pytest.mark.parametrize("kind", [ActiveSet, FrankWolfe])
def test_a_solve_that_ran_out_of_steps_carries_on(kind):
    scores = normal(0, CASES["tree"].size, CASES["tree"].size, scale=0.3)
    solve = functools.partial(
        sparsemap, scores, TREE, solver=kind(max_steps=2, capacity=60, tol=1e-4)
    )
    mixture = solve()
    assert mixture.status == Status.OUT_OF_STEPS
    for _ in range(50):
        mixture = solve(start=mixture)
    assert mixture.exact
    close(mixture.marginals, sparsemap(scores, TREE).marginals, atol=1e-2)


def test_a_start_of_another_shape_is_refused():
    start = jax.eval_shape(lambda: sparsemap(np.zeros((2, 3, 3)), TREE))
    start = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), start)
    with pytest.raises(ValueError, match=r"start must be a Mixture with the batch axes \(5,\)"):
        sparsemap(np.zeros((5, 3, 3)), TREE, start=start)
    with pytest.raises(ValueError, match=r"start has outcomes of shape \(2, 7, 3\)"):
        sparsemap(np.zeros((2, 4, 4)), TREE, start=start)
