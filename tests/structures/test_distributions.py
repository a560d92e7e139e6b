"""The Gibbs distribution of every structure that has one, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, log_softmax, logsumexp, softmax

from cvljax import sparsemap
from cvljax.structures import (
    Constituency,
    DependencyTree,
    MonotoneAlignment,
    Segmentation,
    from_program,
)
from tests.cases import CASES, NO_GIBBS, VARIANTS, cases, operation, rounding
from tests.helpers import close, fits, normal

pytestmark = pytest.mark.untuned
KEY, DRAWS = jax.random.key(0), 10_000
NOTHING = {"total": -np.inf, "log_prob": -np.inf, "entropy": 0, "kl": 0}


@pytest.mark.wide
@cases(*CASES, *VARIANTS, without=NO_GIBBS)
def test_sums_over_all_outcomes(case):
    scores, lengths = case.examples()
    other = np.where(np.arange(64)[:, None] % 4, scores / 2, np.roll(scores, 4, axis=0))
    rng, blank = np.random.default_rng(0), np.full_like(case.listed(case.size)[0][:1], -1)
    targets = [rng.choice(x if len(x := case.listed(int(n))[0]) else blank) for n in lengths]

    @jax.jit
    def everything(scores, other, targets, lengths):
        log_prob = operation(case, "log_prob", targets)
        likelihood, pull_back = jax.vjp(lambda x: log_prob(x, lengths), scores)
        return {
            "total": operation(case, "log_partition")(scores, lengths),
            "marginals": case.flatten(operation(case, "marginals")(scores, lengths)),
            "log_prob": likelihood,
            "slopes": pull_back(jnp.ones(64))[0],
            "entropy": operation(case, "entropy")(scores, lengths),
            "kl": operation(case, "kl", case.unflatten(other))(scores, lengths),
        }

    found = jax.device_get(everything(scores, other, np.array(targets), lengths))
    # The others take a large common offset out of their scores, and lose no digits to it.
    rough = isinstance(case.structure, Constituency | MonotoneAlignment | Segmentation)
    for i, (row, length) in enumerate(zip(scores, lengths, strict=True)):
        own, zeros = {name: x[i] for name, x in found.items()}, np.zeros(len(row))
        allowed, parts, each = case.scored(row, length)
        if not len(each):
            close(own, {**NOTHING, "marginals": zeros, "slopes": zeros})
            continue
        tolerance, means = 4 * max(rounding(row), rounding(other[i])), softmax(each) @ parts
        close(own["total"], logsumexp(each), atol=rounding(row))
        close(own["marginals"], means, atol=2 * rounding(row) if rough else 2e-5)
        close(own["entropy"], entr(softmax(each)).sum(), atol=tolerance)
        target = np.array([np.array_equal(z, targets[i]) for z in allowed])
        close(own["log_prob"], log_softmax(each)[target].max(initial=-np.inf), atol=tolerance)
        close(own["slopes"], (parts[target] - means).sum(0), atol=tolerance)
        theirs = np.where(parts > 0, np.float64(other[i]), 0).sum(-1)
        if np.isinf(theirs).any():
            assert own["kl"] == np.inf
        else:
            ratios = log_softmax(each) - theirs + logsumexp(case.scored(other[i], length)[2])
            close(own["kl"], softmax(each) @ ratios, atol=tolerance)


@cases(without=NO_GIBBS, quick=("sequence", "single root"))
def test_the_marginals_derivative_is_the_covariance(case):
    scores = normal(0, case.mask(0).size)
    scores[np.flatnonzero(case.mask(case.size))[1]] = -np.inf
    _, parts, totals = case.scored(scores, case.size)
    marginals = operation(case, "marginals")
    found = jax.jit(jax.jacrev(lambda scores: case.flatten(marginals(scores))))(scores)
    close(found, np.cov(parts.T, aweights=softmax(totals), bias=True), atol=1e-5)


@cases(*CASES, *VARIANTS, without=NO_GIBBS, quick=["sequence"])
def test_samples_fit_the_distribution_and_a_biased_sampler_s_do_not(case):
    draw = jax.jit(lambda x, n: case.structure.sample(KEY, case.unflatten(x), case.lengths(n)))
    for length in (case.size - 1, case.size):
        row = np.where(case.mask(length), normal(length, case.mask(0).size), np.nan)
        if len(case.listed(length)[0]) > 3:
            row[np.flatnonzero(case.mask(length))[1]] = -np.inf
        scores, lengths = np.tile(np.float32(row), (DRAWS, 1)), np.full(DRAWS, length)
        allowed, _, totals = case.scored(row, length)
        assert fits(draw(scores, lengths), allowed, softmax(totals))
    assert not fits(draw(0.7 * scores, lengths), allowed, softmax(totals))

    scores, lengths = case.examples()
    scores[0, case.mask(case.size).argmax()] = np.nan
    drawn = np.array(draw(np.resize(scores, (DRAWS, len(row))), np.resize(lengths, DRAWS)))
    assert (drawn[0] == -1).all()
    for row, length, outcome in zip(scores[1:], lengths[1:], drawn[1:64], strict=True):
        allowed = case.scored(row, length)[0].tolist()
        assert outcome.tolist() in allowed if allowed else (outcome == -1).all()


def test_what_is_no_outcome_has_no_probability():
    heads = np.array([[0, 0, 1], [1, 0, 2], [0, 0, 3], [0, 1, 1], [0, 0, -1]])
    found = DependencyTree(single_root=True).log_prob(np.zeros((5, 3, 3)), heads)
    close(found, [-np.log(9), *[-np.inf] * 4])


@pytest.mark.wide
def test_draws_stay_exact_where_words_all_but_insist_on_a_cycle():
    case, row = CASES["tree"], normal(0, 4, 4)
    row[[0, 1], [1, 0]] += 30
    allowed, _, totals = case.scored(row.ravel(), 4)
    assert fits(case.structure.sample(KEY, np.tile(row, (2000, 1, 1))), allowed, softmax(totals))


@pytest.mark.wide
def test_a_mixture_s_draws_follow_its_probabilities():
    mixture = sparsemap(normal(0, 4, 4, scale=0.5), DependencyTree())
    used = np.array(mixture.probs > 1e-6)
    probs, drawn = (
        np.float64(mixture.probs)[used],
        jax.vmap(mixture.sample)(jax.random.split(KEY, DRAWS)),
    )
    assert used.sum() > 3
    assert fits(drawn, np.array(mixture.outcomes)[used], probs / probs.sum())


@pytest.mark.parametrize("constant", [-1, 0.1])
def test_a_program_s_own_constant_is_not_left_out_silently(constant):
    structure = from_program(lambda r, s: r.either(0.0, s + constant).sum(), ndim=1)
    assert np.isnan(structure.entropy(np.ones(2)))
