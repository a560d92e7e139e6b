import jax
import numpy as np

from cvljax import sparsemap, sparsemap_loss
from cvljax.structures import Sequence
from tests.cases import cases
from tests.helpers import close, normal


def optimum(case, scores, parts):
    """SparseMAP over these outcomes, by exponentiated gradient on their probabilities."""
    logits = np.zeros(len(parts))
    for _ in range(20000):
        probs = np.exp(logits - logits.max())
        mean = probs @ parts / probs.sum()
        logits += parts @ (scores - case.penalised * mean) / 2
    return scores @ mean - mean @ (case.penalised * mean) / 2, mean


@cases("sequence", "budget", "tree", "labelled", quick=["sequence"])
def test_an_unlabelled_position_takes_its_best_mixture(case):
    scores = normal(0, case.mask(0).size, scale=0.4) + 0.3
    outcomes, parts = case.listed(case.size)
    target = outcomes[len(outcomes) // 2].copy()
    target.reshape(-1)[1::2] = -100
    agree = ((outcomes == target[None]) | (target[None] < 0)).reshape(len(outcomes), -1).all(1)
    assert 1 < agree.sum() < len(agree)
    loss = jax.value_and_grad(lambda s: sparsemap_loss(case.unflatten(s), target, case.structure))
    value, gradient = jax.jit(loss)(scores)
    (best, free), (own, held) = optimum(case, scores, parts), optimum(case, scores, parts[agree])
    close(value, best - own, atol=1e-4)
    close(gradient[case.penalised], (free - held)[case.penalised], atol=2e-3)


def test_labels_that_no_allowed_outcome_agrees_with():
    scores = np.float32([[0, -np.inf], [0, 0], [0, 0]]), np.zeros((2, 2), np.float32)
    assert sparsemap(scores, Sequence()).exact
    assert sparsemap_loss(scores, [1, -100, 1], Sequence()) == np.inf
