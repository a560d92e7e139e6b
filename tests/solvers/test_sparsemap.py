"""SparseMAP on every structure, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cvljax import Status, expectation, sparsemap, sparsemap_loss
from cvljax.solvers import ActiveSet, FrankWolfe
from cvljax.structures import DependencyTree
from cvljax.structures._polytopes.indicators import describe
from cvljax.testing import assert_valid_mixture
from tests.cases import CASES, cases, rounding, wide
from tests.helpers import SHARED, SPLIT, close, finite_difference, normal, on_four_devices

DEFAULT = ActiveSet()


def solve(case, scores, length=None, solver=DEFAULT):
    lengths = None if length is None else case.lengths(length)
    return sparsemap(case.unflatten(scores), case.structure, lengths=lengths, solver=solver)


def check_every_example(case, solver):
    """Each mixture is valid, and its gap over all outcomes is what it says. Returns `exact`."""
    scores, lengths = case.examples()
    mixture = jax.jit(lambda s, n: solve(case, s, n, solver))(scores, lengths)
    mixture, means = jax.device_get((mixture, case.flatten(mixture.marginals)))
    assert_valid_mixture(mixture, exact=False)
    for i, (row, length) in enumerate(zip(scores, lengths, strict=True)):
        allowed, parts, totals = case.scored(row, length)
        probs, outcomes = np.float64(mixture.probs[i]), mixture.outcomes[i]
        assert mixture.exact[i] == (mixture.status[i] == Status.EXACT)
        if not len(allowed):
            assert mixture.status[i] == Status.INFEASIBLE
            assert not probs.any()
            assert not means[i].any()
            continue
        places = [allowed.tolist().index(z) for z in outcomes[probs > 0].tolist()]
        close(probs[probs > 0] @ parts[places], means[i], atol=2e-6)
        slopes = totals - totals.max() - parts @ (means[i] * case.penalised)
        gap = slopes.max() - probs[probs > 0] @ slopes[places]
        close(mixture.gap[i], gap, atol=rounding(row))
        assert gap <= rounding(row) or not mixture.exact[i]
    return mixture.exact | (mixture.status == Status.INFEASIBLE)


@cases()
def test_the_default_solver_is_exact(case, style):
    assert check_every_example(case, DEFAULT).all()


@pytest.mark.wide
@cases("single root", "matching")
@pytest.mark.parametrize("style", ["accelerator"], indirect=True)
def test_examples_that_run_in_step(case, style):
    assert check_every_example(case, ActiveSet(max_steps=99)).all()


@pytest.mark.wide
@cases("classes", "budget")
def test_the_active_set_method_agrees_with_the_closed_forms(case, monkeypatch):
    polytope = describe(case.structure, np.zeros(5), None).polytope
    monkeypatch.setattr(type(polytope), "closed_form", None)
    solver = ActiveSet(max_steps=98)
    assert solve(case, np.full(5, 0.3), solver=solver).steps > 0
    assert check_every_example(case, solver).all()


def test_a_tolerance_does_not_change_the_algorithm():
    scores = normal(0, 8, 5, scale=0.3) + 0.5
    usual, loose = (solve(CASES["budget"], scores, solver=s) for s in (DEFAULT, ActiveSet(tol=0.1)))
    close(loose, usual, atol=0, rtol=0)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("variant", "name", "share"),
    [
        ("vanilla", "matching", 0.5),
        ("away", "tree", 0.9),
        ("pairwise", "sequence", 0.9),
        ("pairwise", "own", 0.9),
    ],
)
def test_frank_wolfe(variant, name, share):
    assert check_every_example(CASES[name], FrankWolfe(variant)).mean() > share


def test_a_solver_that_stops_early_still_gives_a_valid_mixture():
    assert not check_every_example(CASES["tree"], ActiveSet(capacity=3, max_steps=3)).all()


def objectives(case, solver=DEFAULT):
    """One linear function of the parts, through the marginals and through the probabilities."""
    weights = np.float64(normal(1, case.mask(0).size))

    def both(scores):
        mixture, like = solve(case, scores, solver=solver), case.unflatten(weights)

        def value(_, outcome):
            return jnp.sum(case.flatten(case.structure.to_indicators(outcome, like)) * weights)

        direct = case.flatten(mixture.marginals) @ weights
        return jnp.stack([direct, expectation(value, mixture, None)], axis=-1)

    return both


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "solver"),
    [
        *((name, DEFAULT) for name in ("budget", "sequence", "tree", "own")),
        *(wide(name, DEFAULT) for name in ("classes", "bits", "projective", "wide matching")),
        *((name, DEFAULT) for name in ("labelled", "partial matching", "alignment")),
        ("tree", FrankWolfe(max_steps=9000)),
    ],
)
def test_gradients_match_finite_differences(name, solver, float64):
    both = jax.jit(objectives(CASES[name], solver))
    scores = np.float64(normal(0, 1, CASES[name].mask(0).size, scale=0.3)) + 0.4
    expected = finite_difference(both, scores)
    assert np.abs(expected).max() > 0.1
    close(jax.jit(jax.jacrev(both))(scores), expected, atol=1e-6)


@pytest.mark.wide
def test_any_function_of_the_outcome_with_the_support_held_fixed(float64, style):
    case, scores = CASES["tree"], np.float64(normal(0, 16, scale=0.3))
    mixture = solve(case, scores)
    used = np.flatnonzero(mixture.probs)
    parts = np.array(case.flatten(case.structure.to_indicators(mixture.outcomes, np.eye(4))))[used]
    system = np.pad(parts @ parts.T, (0, 1), constant_values=1.0)
    system[-1, -1] = 0
    jacobian = jax.jit(jax.jacrev(lambda scores: solve(case, scores).probs))(scores)
    close(jacobian[used], np.linalg.inv(system)[:-1, :-1] @ parts, atol=1e-10)
    assert not np.delete(jacobian, used, axis=0).any()


@pytest.mark.wide
@cases("sequence", "budget", "own", quick=["sequence"])
def test_the_hessian_through_the_mixture(case, float64):
    both = objectives(case)
    scores = np.float64(normal(0, 1, case.mask(0).size, scale=0.3)) + 0.4
    slope = finite_difference(jax.jit(lambda scores: both(scores)[0, 0]), scores)[0]
    hessian = jax.jit(jax.hessian(lambda scores: both(scores).prod()))(scores)[0, :, 0]
    close(hessian, 2 * np.outer(slope, slope), atol=1e-6)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("single root", way) for way in ("vmap", "scan", "pmap", "shard_map")),
        ("budget", "shard_map"),
        *(wide(name, "shard_map") for name in ("sequence", "projective", "matching", "own")),
        wide("own", "vmap"),
    ],
)
def test_transformations_with_ties_masks_and_mixed_lengths(name, way):
    case = CASES[name]
    scores, lengths = case.examples()
    weights = normal(1, scores.shape[1])

    def total(shift, scores, lengths):
        mixture = solve(case, scores + shift[None], lengths)
        return jnp.sum(case.flatten(mixture.marginals) @ weights) + jnp.sum(mixture.probs**2)

    run = jax.value_and_grad(total, (0, 1))
    shift, quarters = 0 * weights, (scores.reshape(4, 16, -1), lengths.reshape(4, 16))
    if way == "shard_map":
        summed = on_four_devices(
            lambda *a: jax.lax.psum(total(*a), "d"), (SHARED, SPLIT, SPLIT), SHARED
        )
        found = jax.jit(jax.value_and_grad(summed, (0, 1)))(shift, scores, lengths)
    else:
        mapped = {
            "vmap": jax.jit(jax.vmap(lambda part: run(shift, *part))),
            "scan": jax.jit(lambda parts: jax.lax.map(lambda part: run(shift, *part), parts)),
            "pmap": jax.pmap(lambda part: run(shift, *part), backend="cpu"),
        }[way]
        values, (shifts, each) = jax.device_get(mapped(quarters))
        found = values.sum(), (shifts.sum(0), each.reshape(scores.shape))
    close(found, jax.jit(run)(shift, scores, lengths), atol=1e-4)
    assert not np.array(found[1][1])[~np.isfinite(scores)].any()


@cases(
    without=(
        "single root",
        "projective",
        "bits",
        "matching",
        "exactly two",
        "spanning",
        "alignment",
    ),
    quick=("sequence", "budget", "classes"),
)
def test_the_loss_and_its_gradient(case):
    scores, lengths = case.examples()
    rng, targets, wanted = np.random.default_rng(0), [], []
    for length in lengths:
        outcomes, parts = case.listed(int(length))
        index = rng.integers(max(len(parts), 1))
        targets.append(outcomes[index] if len(parts) else 0 * case.listed(case.size)[0][0] - 1)
        wanted.append(parts[index] if len(parts) else np.zeros(parts.shape[1]))
    targets, wanted = np.array(targets), np.array(wanted)
    targets[0] = -100
    if case.padded is None:
        targets[1:][targets[1:] == -1] = 77

    def total(scores):
        loss, mixture = sparsemap_loss(
            case.unflatten(scores),
            targets,
            case.structure,
            lengths=case.lengths(lengths),
            has_aux=True,
        )
        return loss.sum(), (loss, case.flatten(mixture.marginals), mixture.exact)

    grads, (losses, means, solved) = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(scores))
    counted = solved & (np.arange(64) > 0)
    close(grads, np.where(counted[:, None], means - wanted, 0))
    assert not losses[~counted].any()
    for row, loss, mean, target in zip(
        *(x[counted] for x in (scores, losses, means, wanted)), strict=True
    ):
        best, own = (
            np.sum(np.where(x > 0, row, 0) * np.float64(x) - case.penalised * x**2 / 2)
            for x in (mean, target)
        )
        close(loss, best - own, atol=2 * rounding(row))
        assert loss >= -rounding(row)


@pytest.mark.wide
def test_the_losss_hessian_is_the_jacobian_of_the_marginals():
    case, scores = CASES["matching"], normal(0, 16, scale=0.3)
    hessian = jax.hessian(lambda s: sparsemap_loss(case.unflatten(s), np.arange(4), case.structure))
    jacobian = jax.jit(jax.jacrev(lambda s: case.flatten(solve(case, s).marginals)))(scores)
    assert np.trace(jacobian) > 1
    close(jax.jit(hessian)(scores), jacobian, atol=1e-5)


@pytest.mark.wide
@cases("matching", "budget", "classes", "own", quick=("matching", "budget"))
def test_half_precision_and_bad_rows(case):
    scores = normal(0, 2, 2, case.mask(0).size).astype(jnp.bfloat16)
    clean = case.flatten(solve(case, np.float32(scores)).marginals)
    scores[0, 0], scores[0, 1, 1] = np.nan, np.inf
    mixture = solve(case, scores)
    assert mixture.probs.dtype == mixture.marginals.dtype == jnp.bfloat16
    assert mixture.status.tolist() == [[Status.BAD_SCORES] * 2, [Status.EXACT] * 2]
    assert jnp.isnan(mixture.marginals[0]).all()
    close(case.flatten(mixture.marginals)[1], clean[1], atol=4e-3)


@pytest.mark.wide
def test_broken_ties_keep_the_marginals_and_make_small_mixtures_repeatable():
    scores, tree = normal(0, 100, 12, 12, scale=4), DependencyTree()
    noisy = scores * (1 + np.float32(2**-23) * np.sign(normal(1, *scores.shape)))

    def trees(mixture, row):
        return {x.tobytes() for x in np.array(mixture.outcomes[row])[mixture.probs[row] > 1e-3]}

    changed, marginals = [], []
    for solver in (DEFAULT, ActiveSet(break_ties=True)):
        first, second = (sparsemap(x, tree, solver=solver) for x in (scores, noisy))
        assert first.exact.all()
        marginals.append(first.marginals)
        changed.append(sum(trees(first, row) != trees(second, row) for row in range(100)))
    close(marginals[1], marginals[0], atol=1e-3)
    assert changed[1] <= 3 < 10 <= changed[0]
