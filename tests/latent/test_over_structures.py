"""The estimators on structured latent variables, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, logsumexp, softmax

from cvljax import latent
from tests.cases import CASES
from tests.helpers import close, finite_difference, normal

pytestmark = pytest.mark.wide
KEY, LENGTH = jax.random.key(0), 3


class Model:
    """One padded example with a forbidden part, and a loss that is not linear in the outcome."""

    def __init__(self, name):
        self.case = case = CASES[name]
        real = case.mask(LENGTH)
        self.row = np.where(real, normal(0, real.size, scale=0.5), np.nan)
        self.row[np.flatnonzero(real)[1]] = -np.inf
        self.weights = normal(1, real.size)
        _, self.parts, self.totals = case.scored(self.row, LENGTH)
        self.losses = np.sin(self.parts @ self.weights)

    def decode(self, _, z):
        return jnp.sin(self.case.flatten(z) @ self.weights)

    def options(self, count):
        lengths = self.case.lengths(np.full(count, LENGTH))
        return {"structure": self.case.structure, "lengths": lengths, "key": KEY}

    def run(self, method, count):
        def total(rows):
            state, scores = latent.init_state(method, KEY, len(self.row)), self.case.unflatten(rows)
            options = self.options(count)
            result, _ = latent.estimate(self.decode, scores, None, method, state=state, **options)
            return result.loss.sum(), result

        return jax.device_get(jax.jit(jax.grad(total, has_aux=True))(np.tile(self.row, (count, 1))))

    def gradient(self):
        def loss(change):
            return softmax(self.totals + self.parts @ change) @ self.losses

        return finite_difference(loss, np.zeros(len(self.row)))


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("sfe", "sequence"),
        ("sfe-plus", "alignment"),
        (latent.SumAndSample(summed=2), "segmentation"),
        (latent.NVIL((4,)), "program"),
    ],
    ids=str,
)
def test_score_functions_are_unbiased(method, name):
    model = Model(name)
    grads, result = model.run(method, 10_000)
    for values, exact in (
        (grads, model.gradient()),
        (result.loss, softmax(model.totals) @ model.losses),
    ):
        assert np.all(np.abs(values.mean(0) - exact) <= 4 * values.std(0) / 100 + 1e-6)
    assert np.abs(model.gradient()).max() > 8 * grads.std(0).max() / 100
    close(result.entropy[0], entr(softmax(model.totals)).sum(), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "name"), [("perturb-and-map", "matching"), ("st-gumbel", "alignment")]
)
def test_straight_through_methods_decode_outcomes_and_descend(method, name):
    model = Model(name)
    model.decode = lambda _, z: model.case.flatten(z) @ model.weights
    model.losses = model.parts @ model.weights
    grads, result = model.run(method, 2000)
    assert np.abs(result.loss[:, None] - model.losses).min(axis=1).max() < 1e-5
    assert len(np.unique(result.loss.round(4))) == len(model.losses)
    assert not grads[:, ~np.isfinite(model.row)].any()
    assert grads.mean(0) @ model.gradient() > 0
    assert np.isnan(result.entropy).all() == (name == "matching")


def test_dense_says_when_its_limit_leaves_outcomes_out():
    model = Model("alignment")
    grads, result = model.run(latent.Dense(limit=len(model.totals)), 1)
    close(grads[0], model.gradient(), atol=1e-5)
    assert result.exact.all()
    assert not model.run(latent.Dense(limit=len(model.totals) - 1), 1)[1].exact.any()


def test_the_likelihood_of_a_sparse_encoder():
    model = Model("alignment")
    scores, method = model.case.unflatten(model.row[None]), latent.KSparsemax(k=3)
    found = latent.log_likelihood(model.decode, scores, None, method, **model.options(1))
    close(found, [logsumexp(model.losses)], atol=0.1)


def test_diagnose_tells_the_biased_from_the_unbiased():
    model = Model("alignment")
    found = latent.diagnose(
        lambda row, _: model.case.unflatten(jnp.tile(row, (32, 1))),
        lambda _, x, z: model.decode(x, z),
        model.row,
        None,
        ["sfe", "perturb-and-map"],
        samples=100,
        warm_up=0,
        **model.options(32),
    )
    assert [each.biased for each in found] == [False, True]
    close(found[0].norm, np.linalg.norm(model.gradient()), atol=1e-5)
