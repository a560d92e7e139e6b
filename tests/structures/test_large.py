"""Sizes beyond enumeration, against SciPy, NetworkX and plain recursions."""

import functools

import networkx as nx
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.special import logsumexp

from cvljax.structures import BitVector, DependencyTree, Matching, Sequence, SpanningTree
from tests.cases import is_tree
from tests.helpers import close, normal


def best_arborescence(scores):
    n = len(scores)
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(
        ("root" if h == m else h, m, float(scores[h, m]) + 1e4) for h in range(n) for m in range(n)
    )
    return nx.maximum_spanning_arborescence(graph).size("weight") - 1e4 * n


def over_projective_trees(scores, single_root, total):
    """A recursion over runs of whole subtrees, unlike Eisner's half-spans."""
    scores = np.float64(scores)

    @functools.cache
    def children(head, start, stop):
        if start == stop:
            return 0.0
        ends = [stop] if single_root and head < 0 else range(start + 1, stop + 1)
        return total([subtree(head, start, end) + children(head, end, stop) for end in ends])

    @functools.cache
    def subtree(head, start, stop):
        return total(
            [
                scores[m if head < 0 else head, m]
                + children(m, start, m)
                + children(m, m + 1, stop)
                for m in range(start, stop)
            ]
        )

    return children(-1, 0, len(scores))


@pytest.mark.wide
@pytest.mark.parametrize("single_root", [False, True])
def test_the_best_tree_is_networkxs(single_root, style):
    scores, tree = normal(0, 2, 66, 66), DependencyTree(single_root=single_root)
    # Strong pairs make cycles within cycles, and a tempting root tests the constraint.
    scores += scores.swapaxes(1, 2) + 2 * np.eye(66, dtype=np.float32)
    for row, best in zip(scores, np.array(tree.argmax(scores)), strict=True):
        assert is_tree(best.argmax(0).tolist(), single_root=single_root)
        penalty = 100 * single_root
        close((row * best).sum(), best_arborescence(row - penalty * np.eye(66)) + penalty)


@pytest.mark.parametrize("single_root", [False, True])
@pytest.mark.parametrize("scale", [1, 100])
def test_projective_trees(single_root, scale, style):
    scores, tree = normal(0, 17, 17, scale=scale), DependencyTree(True, single_root)
    best = np.array(tree.argmax(scores))
    assert is_tree(best.argmax(0).tolist(), True, single_root)
    close((scores * best).sum(), over_projective_trees(scores, single_root, max))
    total = over_projective_trees(scores, single_root, np.logaddexp.reduce)
    close(tree.log_partition(scores), total)


@pytest.mark.wide
@pytest.mark.parametrize("single_root", [False, True])
def test_matrix_tree_against_a_determinant_and_with_very_uneven_scores(single_root):
    scores, tree = normal(0, 40, 40), DependencyTree(single_root=single_root)
    weights, root = np.exp(np.float64(scores)) * (1 - np.eye(40)), np.exp(np.diag(scores))
    laplacian = np.diag(weights.sum(0) + root * (not single_root)) - weights
    if single_root:
        laplacian[0] = root
    close(tree.log_partition(scores), np.linalg.slogdet(laplacian)[1])

    # Words that all but insist on a cycle make that determinant cancel, even in float64.
    uneven = 300 * (scores + scores.T)
    _, best = tree.top_k(uneven, 40)
    assert best[0] - best[-1] > 15
    close(tree.log_partition(uneven), logsumexp(np.float64(best)), rtol=1e-6)
    outcomes = np.array(tree.top_k(uneven, 40)[0])
    totals = np.float64(uneven)[outcomes, np.arange(40)].sum(-1)
    expected = np.tensordot(
        np.exp(totals - logsumexp(totals)), tree.to_indicators(outcomes, uneven), 1
    )
    close(tree.marginals(uneven), expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(70, 70), (30, 90), (2, 5000)])
def test_the_best_matching_is_scipys(shape, style):
    scores = normal(0, *shape)
    found = Matching().to_outcome(Matching().argmax(scores))
    np.testing.assert_array_equal(found, linear_sum_assignment(scores, maximize=True)[1])


@pytest.mark.wide
def test_a_long_sequence_with_large_scores_and_one_transition_matrix(style):
    unary, transition = normal(0, 500, 70, scale=30), normal(1, 70, 70, scale=30)

    def sweep(total, unary, transition):
        rows = [np.zeros(70)]
        for row in np.float64(unary[:-1]):
            rows.append(total((rows[-1] + row)[:, None] + transition, axis=0))
        return np.array(rows)

    scores = unary, transition
    before, after = sweep(logsumexp, *scores), sweep(logsumexp, unary[::-1], transition.T)[::-1]
    total = logsumexp(before[-1] + unary[-1])
    close(Sequence().log_partition(scores), total, rtol=1e-6)
    close(Sequence().marginals(scores)[0], np.exp(before + unary + after - total), atol=1e-4)
    best = Sequence().argmax(scores)
    found = (best[0] * unary).sum() + (best[1] * transition[None]).sum()
    close(found, (sweep(np.max, *scores)[-1] + unary[-1]).max())


def test_a_budget_over_many_bits_against_a_polynomial():
    scores = normal(0, 128, scale=3)
    by_count = np.poly(-np.exp(np.float64(scores)))
    close(BitVector(20).log_partition(scores), np.log(by_count[:21].sum()))


@pytest.mark.wide
@pytest.mark.parametrize("projective", [False, True])
def test_many_labels_are_the_best_one_and_their_sum(projective):
    scores, plain = normal(0, 2, 30, 30, 50), DependencyTree(projective)
    tree = DependencyTree(projective, labelled=True)
    close(tree.argmax(scores).sum(-1), plain.argmax(scores.max(-1)))
    close(tree.marginals(scores).sum(-1), plain.marginals(logsumexp(scores, -1)), atol=1e-5)


@pytest.mark.wide
def test_the_best_partial_matching_and_spanning_tree_are_scipys():
    scores = normal(0, 90, 70) - 2
    found = Matching(partial=True).argmax(scores)
    gains = np.maximum(scores, 0)
    close((scores * found).sum(), gains[linear_sum_assignment(gains, maximize=True)].sum())
    edges = minimum_spanning_tree(np.triu(9 - scores[:70], 1)).toarray()
    close(SpanningTree().argmax(scores[:70]), edges > 0)
