import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import cvljax
from cvljax.structures import BitVector, DependencyTree, Matching, Sequence, from_map, from_program
from tests.cases import is_tree
from tests.helpers import close

TREE = DependencyTree()


@pytest.mark.parametrize(
    ("projective", "single_root", "counts"),
    [
        (False, False, [1, 3, 16, 125]),
        (False, True, [1, 2, 9, 64]),
        (True, False, [1, 3, 12, 55]),
        (True, True, [1, 2, 7, 30]),
    ],
)
def test_the_number_of_trees(projective, single_root, counts):
    tree = DependencyTree(projective, single_root)
    close(np.exp(tree.log_partition(np.zeros((4, 4, 4)), [1, 2, 3, 4])), counts)


def test_each_words_best_head_does_not_make_a_tree():
    scores = np.float32([[0, 5, 0], [5, -1, 3], [0, 0, 0]])
    assert TREE.to_outcome(TREE.argmax(scores)).tolist() == [0, 0, 1]


def test_ties_give_the_same_valid_tree_wherever_it_stands():
    best = np.array(TREE.argmax(np.zeros((3, 3, 3))))
    assert set(best.ravel()) == {0, 1}
    assert is_tree(best[0].argmax(0).tolist())
    assert (best == TREE.argmax(np.zeros((3, 3)))[None]).all()


def test_k_exceeds_the_number_of_trees():
    outcomes, best = TREE.top_k([[1, 0.2], [0, 1]], 5)
    assert outcomes.tolist() == [[0, 1], [0, 0], [1, 1], [-1, -1], [-1, -1]]
    close(best, [2, 1.2, 1, -np.inf, -np.inf])


@pytest.mark.wide
@pytest.mark.parametrize(
    ("structure", "scores"),
    [
        (TREE, np.ones((1, 1))),
        (DependencyTree(True, True), np.ones((1, 1))),
        (Sequence(), (np.ones((1, 1)), np.ones((1, 1)))),
    ],
)
def test_a_single_position(structure, scores):
    close(structure.log_partition(scores), 1)
    close(structure.top_k(scores, 2)[1], [1, -np.inf])
    close(jax.tree.leaves(cvljax.sparsemap(scores, structure).marginals)[0], [[1]])


def test_budgets_of_none_and_of_more_than_all():
    scores = np.float32([0.5, 2])
    for budget, bits, total in ((0, [0, 0], 0), (9, [1, 1], np.log1p(np.exp(scores)).sum())):
        close(BitVector(budget).argmax(scores), bits)
        close(BitVector(budget).log_partition(scores), total)
        assert BitVector(budget).top_k(scores, 1)[0].tolist() == [bits]


def test_a_matching_with_too_few_real_columns_has_no_outcome():
    mixture = cvljax.sparsemap(np.zeros((3, 3)), Matching(), lengths=(3, 2))
    assert mixture.status == cvljax.Status.INFEASIBLE
    assert not mixture.marginals.any()


def test_from_map_finds_the_batch_axes_of_matrices():
    def best_in_each_column(scores):
        return jax.nn.one_hot(scores.argmax(0), scores.shape[0]).T[:, : scores.shape[1]]

    scores = np.float32([[[1, 0], [0, 1]], [[0, 0], [1, 1]], [[1, 1], [0, 0]]])
    close(from_map(best_in_each_column).argmax(scores), scores)
    best_part = from_map(lambda s: s == s.max(), ndim=2)
    close(best_part.argmax(np.arange(8.0).reshape(2, 2, 2)).sum((1, 2)), [1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matching().marginals(np.eye(2)), "#P-complete.*sparsemap"),
        (lambda: Matching().log_partition(np.eye(2)), "#P-complete.*sparsemap"),
        (lambda: Matching().argmax(np.ones((3, 2))), "transpose"),
        (lambda: Matching().argmax(np.eye(2), 2), r"pair \(rows, columns\)"),
        (lambda: TREE.argmax(np.ones((3, 2))), r"\(\*batch, n, n\)"),
        (lambda: TREE.argmax(np.eye(2), 3), "lengths must be in"),
        (lambda: TREE.argmax(np.eye(2), 1.0), "lengths must be integers"),
        (lambda: TREE.top_k(np.eye(2), 0), "k must be"),
        (lambda: TREE.to_indicators(np.zeros(3, int), np.eye(2)), "outcome must be"),
        (lambda: Sequence().argmax(np.eye(2)), "pair"),
        (lambda: Sequence().argmax((np.eye(2), np.eye(3))), "transition must have shape"),
        (lambda: Sequence().argmax((np.eye(2), np.ones((4, 2, 2)))), "transition has shape"),
        (lambda: BitVector(-1), "budget must be"),
        (lambda: from_map(jnp.argmax).argmax(np.ones(3)), "must return indicators of shape"),
        (lambda: from_map(linear_sum_assignment).argmax(np.eye(2)), "jax.pure_callback"),
        (
            lambda: from_program(lambda r, s: jax.vmap(r.choose)(s).sum(), ndim=2).argmax(
                np.eye(2)
            ),
            "first argument's scan",
        ),
        (lambda: TREE.log_prob(np.eye(2), np.zeros(3, int)), "outcome must be integers of shape"),
        (lambda: TREE.kl(np.eye(2), np.eye(3)), "other_scores must have the shape"),
        (lambda: Matching().sample(jax.random.key(0), np.eye(2)), "#P-complete"),
        (lambda: from_map(jnp.sign).marginals(np.ones(3)), "has no marginals; it offers argmax"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_shared_transition_matrix_has_marginals_per_example_and_step():
    scores = np.float32([[[9, 0], [0, 9], [0, 9]], [[0, 9], [9, 0], [9, 0]]]), np.zeros((2, 2))
    best = Sequence().argmax(scores)
    assert best[1].shape == (2, 2, 2, 2)
    close(cvljax.k_sparsemax(scores, 2, Sequence()).marginals, best)


@pytest.mark.parametrize("single_root", [False, True])
def test_tree_marginals_under_large_finite_masks(single_root):
    tree, real = DependencyTree(single_root=single_root), np.arange(6) < 3
    no_root, padded = -1e9 * np.eye(6), np.where(np.outer(real, real), 0, -1e9)
    marginals = tree.marginals(np.stack([no_root, padded]))
    close(marginals[0], np.full((6, 6), 1 / 6), atol=1e-5)
    close(marginals[1].sum(0), np.ones(6), atol=1e-5)
