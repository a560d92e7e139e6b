import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from cvljax.structures import Categorical, Structure
from tests.helpers import close, normal


def test_operations_match_scipy_and_ignore_padding():
    structure, scores = Categorical(), normal(0, 2, 3, 4)
    padded, lengths = np.pad(scores, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan), 4
    close(structure.log_partition(padded, lengths), logsumexp(scores, -1))
    close(structure.marginals(padded, lengths)[..., :4], softmax(scores, -1))
    close(structure.to_outcome(structure.argmax(padded, lengths)), scores.argmax(-1))
    outcomes, best = structure.top_k(padded, 5, lengths)
    close((outcomes[..., :4], best[..., :4]), (np.argsort(-scores), -np.sort(-scores)))
    assert np.all(outcomes[..., 4] == -1)
    assert np.all(best[..., 4] == -np.inf)


def test_ties_give_one_class():
    close(Categorical().argmax(np.zeros(3)), [1, 0, 0], atol=0)


def test_no_allowed_class_gives_zeros():
    structure, scores = Categorical(), np.full(3, -np.inf, np.float32)
    slopes = jax.grad(structure.log_partition)(scores)
    close((structure.argmax(scores), structure.marginals(scores), slopes), ([0, 0, 0],) * 3)
    assert structure.to_outcome(structure.argmax(scores)) == -1


def test_a_missing_operation_names_those_that_exist():
    class OnlyBest(Structure):
        def argmax(self, scores, lengths=None):
            return scores > 0

    with pytest.raises(ValueError, match="OnlyBest has no marginals; it offers argmax"):
        OnlyBest().marginals(np.ones(2))
