"""What every structure promises, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, logsumexp, softmax

import cvljax
from cvljax.testing import assert_valid_structure
from tests.cases import CASES, QUICK, VARIANTS, cases, operation, rounding
from tests.helpers import close, normal, on_four_devices


@cases(*CASES, *VARIANTS)
def test_argmax_is_a_best_outcome(case, style):
    scores, lengths = case.examples()
    found = np.array(case.flatten(jax.jit(operation(case, "argmax"))(scores, lengths)))
    for row, length, indicators in zip(scores, lengths, found, strict=True):
        _, parts, totals = case.scored(row, length)
        if len(parts):
            (index,) = np.flatnonzero((parts == indicators).all(-1))
            assert totals[index] >= totals.max() - rounding(row)
        else:
            assert not indicators.any()


@pytest.mark.wide
@cases(without=["own"])
def test_top_k_and_k_sparsemax(case, style):
    scores, lengths = case.examples()

    @jax.jit
    def search(scores):
        mixture = cvljax.k_sparsemax(
            case.unflatten(scores), 6, case.structure, lengths=case.lengths(lengths)
        )
        return (
            *operation(case, "top_k", 7)(scores, lengths),
            case.flatten(mixture.marginals),
            mixture.exact,
        )

    for row, length, outcomes, best, marginals, exact in zip(
        scores, lengths, *jax.device_get(search(scores)), strict=True
    ):
        allowed, parts, totals = case.scored(row, length)
        count = min(7, len(totals))
        close(best[:count], np.sort(totals)[::-1][:count], atol=rounding(row))
        assert (best[1:] <= best[:-1]).all()
        assert (best[count:] == -np.inf).all()
        assert (outcomes[count:] == -1).all()
        places = [allowed.tolist().index(z) for z in outcomes[:count].tolist()]
        assert len(set(places)) == count
        close(totals[places], best[:count], atol=rounding(row))
        if count:
            # Sparsemax over every outcome, by sorting.
            ranked = np.sort(totals)[::-1]
            probs = np.maximum(
                totals - ((ranked.cumsum() - 1) / np.arange(1, len(ranked) + 1)).max(), 0
            )
            assert exact or (probs > 0).sum() >= 6
            if exact:
                close(marginals, probs @ parts, atol=2 * rounding(row))


@cases(*CASES, *VARIANTS)
def test_outcomes_and_indicators_convert(case):
    outcomes, parts = case.listed(case.size)
    indicators = case.unflatten(np.float32(parts))
    np.testing.assert_array_equal(case.structure.to_outcome(indicators), outcomes)
    outcomes, parts = case.listed(3)
    like = case.unflatten(np.float32(parts[0]))
    close(case.flatten(case.structure.to_indicators(outcomes, like)), parts)


@pytest.mark.wide
@cases("budget", "sequence", "single root", "projective", "classes", "segmentation")
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_types_batch_axes_devices_and_bad_rows(case, dtype, float64):
    scores = normal(0, 4, 2, case.mask(0).size).astype(jnp.dtype(dtype))
    scores[0, 0, 1], scores[1, 1, 0] = np.nan, np.inf

    def everything(scores):
        results = [case.flatten(operation(case, name)(scores)) for name in ("argmax", "marginals")]
        results += [
            operation(case, name)(scores)[..., None] for name in ("log_partition", "entropy")
        ]
        return jnp.concatenate([*results, operation(case, "top_k", 2)(scores)[1]], axis=-1)

    found = jax.jit(on_four_devices(everything))(scores)
    assert found.dtype == dtype
    rows = np.float64(found).reshape(8, -1)
    real = case.mask(case.size)
    assert np.isnan(rows[[0, 3]][:, np.r_[real, real, [True] * 4]]).all()
    for row, values in zip(np.float64(scores).reshape(8, -1)[4:], rows[4:], strict=True):
        _, parts, totals = case.scored(row, case.size)
        sums = [logsumexp(totals), entr(softmax(totals)).sum()]
        expected = parts[totals.argmax()], softmax(totals) @ parts, sums
        tolerance = 1e-12 if dtype == "float64" else 1e-2
        close(values, np.concatenate([*expected, np.sort(totals)[:-3:-1]]), tolerance, tolerance)


# The tests above do as much for each structure, so these are one of each kind of outcome.
@cases(*QUICK, "alignment", "program", quick=["own"])
def test_the_public_suite(case):
    parts = np.float32(case.listed(case.size)[1])
    assert_valid_structure(case.structure, case.unflatten(parts[0]), outcomes=case.unflatten(parts))
