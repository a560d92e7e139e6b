import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from cvljax import counterfactual as cf
from tests.helpers import SHARED, SPLIT, close, normal, on_four_devices

X, PARTNER, W = normal(0, 8, 3), normal(1, 8, 3), normal(2, 3, scale=3)


class Intervene(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_threshold_and_leaves_that_stay_factual(self):
        factual = {"q": (np.full((3, 2), 4.0), np.array([1, 2, 3]))}
        partner = {"q": (np.zeros((3, 2)), np.array([7, 8, 9]))}
        mixed = self.variant(lambda u: cf.intervene(factual, partner, {"q": u}, eps=0.25))
        close(mixed(np.float32([0, 0.5, 0.75]))["q"], ([[0, 0], [2, 2], [4, 4]], [1, 2, 3]))

    @chex.variants(with_jit=True, without_jit=True)
    def test_a_partners_padding_is_not_mixed_in(self):
        factual, partner = {"q": np.ones((1, 2, 1))}, {"q": np.float32([[[3], [np.nan]]])}

        def total(u):
            mask = {"q": np.array([[True, False]])}
            return cf.intervene(factual, partner, {"q": u}, partner_mask=mask)["q"].sum()

        close(self.variant(jax.value_and_grad(total))(np.float32([0.5])), (3, [-2]))


@pytest.mark.parametrize(
    ("factual", "partner", "u", "message"),
    [
        ({"q": np.ones((2, 3), int)}, {"q": np.ones((2, 3), int)}, {"q": np.ones(2)}, "embeddings"),
        ({"q": X}, {"v": X}, {"q": np.ones(8)}, "partner has keys"),
        ({"q": X}, {"q": X[:, :2]}, {"q": np.ones(8)}, r"partner\['q'\] has shape"),
        ({"q": X}, {"q": X}, {"q": np.ones(3)}, r"u\['q'\]"),
        (X, X, np.ones(8), "factual must be a dictionary"),
    ],
)
def test_errors_name_the_argument(factual, partner, u, message):
    with pytest.raises(ValueError, match=message):
        cf.intervene(factual, partner, u)


def ascend(w, x, partner, start, **settings):
    def log_prob(inputs):
        return jax.nn.log_sigmoid(inputs["v"] @ w)

    return cf.search(log_prob, {"v": x}, {"v": partner}, {"v": start}, lam=2.0, **settings).u["v"]


@pytest.mark.parametrize("unroll", [1, True, "cpu"])
def test_search_follows_the_ascent_worked_out_by_hand(unroll):
    start = u = np.float32([1, 1, 1, 1, 0.5, 0.5, 0.02, 0])
    for _ in range(7):
        logits = (u[:, None] * X + (1 - u[:, None]) * PARTNER) @ W
        u = np.clip(u + 0.05 * (2 * u - 2.0 * expit(-logits) * ((X - PARTNER) @ W)), 0, 1)
    assert u[:4].min() < 1, "the case must include leaving u = 1"
    close(ascend(W, X, PARTNER, start, lr=0.05, steps=7, unroll=unroll), u, atol=1e-5)


def test_unrolling_on_a_cpu_alone_traces_the_model_once():
    calls = []

    def log_prob(inputs):
        calls.append(inputs)
        return inputs["v"].sum(-1)

    cf.search(log_prob, {"v": X}, {"v": PARTNER}, {"v": np.ones(8, np.float32)}, unroll="cpu")
    assert len(calls) == 1


def test_each_ascent_is_its_own_whatever_the_batch_or_device():
    start = np.full(8, 0.7, np.float32)
    together = ascend(W, X, PARTNER, start)
    close(ascend(W, X[:1], PARTNER[:1], start[:1]), together[:1])
    sharded = on_four_devices(lambda w, x, p: ascend(w, x, p, start[:2]), (SHARED, SPLIT, SPLIT))
    close(jax.jit(sharded)(W, X, PARTNER), together)


def test_search_carries_no_gradient():
    grads = jax.grad(lambda *args: ascend(*args).sum(), (0, 1, 3))(W, X, PARTNER, np.full(8, 0.5))
    close(grads, (0 * W, 0 * X, np.zeros(8)), atol=0)


def test_importance_weight_is_the_clipped_ratio_and_never_overflows():
    log_p, other = np.log([0.8, 0.1, 0.5, 0.5]), np.array([np.log(0.2), np.log(0.4), -1e4, -np.inf])
    close(cf.importance_weight(log_p, other, 10.0), [4, 0.25, 10, 10])
    close(jax.grad(lambda a: cf.importance_weight(a, other, 10.0).sum())(log_p), [4, 0.25, 0, 0])


def test_risk_of_a_batch_that_does_not_divide():
    losses, where = np.float32([*range(10), np.nan, np.nan]), np.arange(12) < 10
    mean = on_four_devices(lambda x, w: cf.risk(x, where=w, axis_name="d"), SPLIT, SHARED)
    close(jax.jit(jax.value_and_grad(mean))(losses, where), (4.5, where / 10))


def test_posterior_counts_and_draws():
    answers = jnp.array([True] * 30 + [False] * 10 + [True])
    printed = cf.BetaPosterior(window=np.inf).update(answers, where=np.arange(41) < 40)
    close((printed.correct, printed.wrong), (30, 10))
    windowed = cf.BetaPosterior(window=8).update(answers[:40])
    close((windowed.correct, windowed.wrong), (6, 2))
    draws = windowed.sample(jax.random.key(0), (4000,))
    assert stats.kstest(draws, stats.beta(6.1, 2.1).cdf).pvalue > 0.01
    assert stats.kstest(draws, stats.beta(2.1, 6.1).cdf).pvalue < 0.01


def test_a_partners_bad_values_and_additive_masks_do_not_spread():
    arguments = {"a": np.ones((1, 3))}, {"a": np.array([[-np.inf, np.nan, 0]])}, {"a": [0.5]}
    close(cf.intervene(*arguments)["a"], [[1, 1, 0.5]])
    with pytest.raises(ValueError, match="partner_mask must be boolean"):
        cf.intervene(*arguments, partner_mask={"a": np.array([[0, 0, -np.inf]])})
