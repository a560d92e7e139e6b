import dataclasses
import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cvljax import Status, k_sparsemax, sparsemax
from tests.helpers import close, finite_difference, normal, on_four_devices


class KnownValues(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_k_above_the_number_of_classes(self):
        mixture = self.variant(functools.partial(k_sparsemax, k=5))(np.float32([1, 0.5, -1]))
        close((mixture.probs, mixture.marginals), ([0.75, 0.25, 0, 0, 0], [0.75, 0.25, 0]))
        assert mixture.outcomes.tolist() == [0, 1, -1, -1, -1]
        assert mixture.exact

    @chex.variants(with_jit=True, without_jit=True)
    def test_k_binds(self):
        mixture = self.variant(functools.partial(k_sparsemax, k=2))(np.float32([0.3, 0.2, 0.1]))
        close(mixture.marginals, [0.55, 0.45, 0])
        assert not mixture.exact
        assert mixture.status == Status.UNCERTIFIED


def test_it_is_the_closest_of_all_supports_and_its_certificate_is_sound():
    scores = normal(0, 40, 6, scale=0.7)
    mixture = jax.jit(k_sparsemax, static_argnums=1)(scores, 3)
    project = jax.jit(jax.vmap(optax.projections.projection_simplex))
    candidates = np.zeros((20, 40, 6))
    for candidate, support in zip(candidates, itertools.combinations(range(6), 3), strict=True):
        candidate[:, support] = project(scores[:, support])
    best = ((candidates - scores) ** 2).sum(-1).argmin(0)
    close(mixture.marginals, candidates[best, range(40)])
    assert 0 < mixture.exact.sum() < 40
    close(mixture.marginals[mixture.exact], sparsemax(scores)[mixture.exact])


def test_statuses_and_lengths():
    scores = np.float32([[0, 0, np.nan], [0, 0, np.nan], [-np.inf] * 3, [0, 0, 0]])
    mixture = jax.jit(lambda s: k_sparsemax(s, 2, lengths=np.array([2, 3, 3, 3])))(scores)
    expected = [Status.EXACT, Status.BAD_SCORES, Status.INFEASIBLE, Status.UNCERTIFIED]
    assert mixture.status.tolist() == expected
    assert mixture.exact.tolist() == [True, False, False, False]
    close(mixture.marginals[::2], [[0.5, 0.5, 0], [0, 0, 0]])
    assert np.isnan(mixture.probs[1]).all()


def test_gradients_match_finite_differences(float64):
    def outputs(scores):
        mixture = k_sparsemax(scores, 3)
        return jnp.concatenate([mixture.probs, mixture.marginals])

    scores = np.float64([0.1, 0.4, 0.05, 0.3])
    close(jax.jit(jax.jacrev(outputs))(scores), finite_difference(jax.jit(outputs), scores))


def test_devices_agree():
    solve, scores = functools.partial(k_sparsemax, k=3), normal(0, 8, 5)
    close(jax.jit(on_four_devices(solve))(scores), jax.jit(solve)(scores))


def test_top_k_is_enough_for_a_structure_of_ones_own():
    @dataclasses.dataclass(frozen=True)
    class TwoBits:
        def top_k(self, scores, k, lengths=None):
            bits = jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]])
            best, index = jax.lax.top_k(jnp.sum(scores[..., None, :] * bits, -1), k)
            return bits[index], best

    mixture = k_sparsemax(np.float32([2, 0.5]), 3, TwoBits())
    assert mixture.outcomes.tolist() == [[1, 1], [1, 0], [-1, -1]]
    close(mixture.marginals, [1, 0.75])


@pytest.mark.parametrize("k", [0, 1.5, True])
def test_a_bad_k_is_named(k):
    with pytest.raises(ValueError, match="k must be"):
        k_sparsemax(np.ones(3), k)
