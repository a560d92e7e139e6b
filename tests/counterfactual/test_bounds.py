import jax
import numpy as np
import pytest
from scipy import stats

from cvljax import counterfactual as cf
from tests.helpers import close


def test_theorem_4_is_the_printed_formula():
    rng = np.random.default_rng(0)
    losses, weights = rng.random((2, 40)), 4 * rng.random((2, 40))
    terms, q = losses * np.minimum(weights, 3), np.log(10 * 50 / 0.1)
    expected = terms.mean(1) + np.sqrt(18 * terms.var(1, ddof=1) * q / 40) + 15 * 3 * q / 39
    close(cf.risk_bound(losses, weights, 3.0, log_cover=np.log(50), failure=0.1), expected)


def test_theorem_4_holds_over_every_sample_of_two_outcomes():
    """Data has the loss 1 with probability 0.1, and weights move that to 0.3."""
    size, failure = 2000, 0.05
    ones = np.arange(size) < np.arange(size + 1)[:, None]
    chances = stats.binom.pmf(np.arange(size + 1), size, 0.1)
    losses, weights = ones.astype(np.float32), np.where(ones, 3, 7 / 9)
    bounds = np.asarray(cf.risk_bound(losses, weights, 3.0, failure=failure))
    assert chances[bounds < 0.3].sum() <= failure
    # The bound says something, and the sample's mean alone would not do.
    assert chances @ bounds < 0.7
    assert chances[np.mean(losses * weights, axis=1) < 0.3].sum() > 0.4


def test_theorem_4_refuses_what_it_does_not_cover():
    losses = np.full((2, 16), 0.5, np.float32)
    assert np.isfinite(jax.grad(lambda x: cf.risk_bound(x, 1.0, 1.0))(losses[0])).all()
    losses[1, 0] = 1.5
    assert np.isnan(cf.risk_bound(losses, 1.0, 1.0)).tolist() == [False, True]
    with pytest.raises(ValueError, match="16 or more"):
        cf.risk_bound(losses[:, :15], 1.0, 1.0)
    with pytest.raises(ValueError, match="failure"):
        cf.risk_bound(losses, 1.0, 1.0, failure=0)


@pytest.mark.parametrize("seed", range(3))
def test_lemma_5_and_eq_6_lie_below_the_enumerated_probability(seed):
    rng = np.random.default_rng(seed)
    data, (prior, other) = rng.dirichlet(np.ones(4)), rng.dirichlet(np.ones(6), 2)
    answer, inputs = rng.random(4), rng.random(6)
    exact = np.log(np.sum(np.outer(data * answer, prior * inputs)))

    def bound(answer, proposal=None):
        return cf.likelihood_bound(
            np.log(answer), np.log(inputs), prior, data=data, proposal=proposal
        )

    posterior = prior * inputs / (prior @ inputs)
    close(bound(answer), data @ np.log(answer) + prior @ np.log(inputs))
    close(
        bound(answer, other),
        data @ np.log(answer) + other @ np.log(inputs) - stats.entropy(other, prior),
    )
    assert (
        max(bound(answer), bound(answer, other), bound(answer, np.eye(6)[0]))
        < bound(answer, posterior)
        < exact
    )
    close(bound(np.full(4, 0.5), posterior), np.log(0.5 * prior @ inputs))
