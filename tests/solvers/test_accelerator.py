"""What only an accelerator's code does: it is chosen at lowering, and rations its memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cvljax import sparsemap
from cvljax._core.loops import Loops
from cvljax.solvers import ActiveSet
from cvljax.solvers._sweep import invert
from cvljax.structures import DependencyTree, Matching, Sequence, from_map
from cvljax.testing import assert_valid_mixture
from tests.helpers import close, normal, on_four_devices

TREE = DependencyTree()
in_step = pytest.mark.parametrize("style", ["accelerator"], indirect=True)


def code_for(platform, fn, *shape):
    scores = jax.ShapeDtypeStruct(shape, np.float32)
    return jax.export.export(jax.jit(fn), platforms=[platform])(scores).mlir_module()


# A shape of its own keeps each host from the other's trace.
@pytest.mark.parametrize(("host", "shape"), [("cpu", (2, 7, 9)), ("gpu", (2, 8, 9))])
def test_the_platform_that_is_compiled_for_chooses_the_algorithm(host, shape, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: host)
    best = jax.vmap(Matching().argmax)
    assert "xla_cpu" in code_for("cpu", best, *shape)
    assert "xla_cpu" not in code_for("cuda", best, *shape)


@pytest.mark.wide
def test_no_matrix_of_the_full_capacity_is_planned_for_every_example():
    def slope(scores):
        return jax.grad(lambda scores: jnp.sum(sparsemap(scores, TREE).probs ** 2))(scores)

    code = code_for("cuda", jax.vmap(slope), 4, 256, 40, 40)
    assert "<1024x192x192xf32>" in code
    assert "<113x768x768xf32>" in code
    assert "1024x768x768" not in code
    assert "256x768x768" not in code


@pytest.mark.wide
@in_step
def test_hard_examples_are_solved_again_in_groups(style, monkeypatch):
    monkeypatch.setattr("cvljax._core.batches._GROUP_BYTES", 2 * 192 * 192 * 4)
    scales = np.float32([1, 0.03, 1, 1, 0.03, 0.03, 1])[:, None, None]
    scores, weights = scales * normal(0, 7, 12, 12), normal(1, 7, 12, 12)

    @jax.jit
    def solve(scores, start):
        def value(scores):
            mixture = sparsemap(scores, TREE, start=start)
            trees = TREE.to_indicators(mixture.outcomes, scores[:, None])
            return jnp.vdot(mixture.probs, jnp.sum(trees * weights[:, None], (2, 3))), mixture

        return jax.grad(value, has_aux=True)(scores)

    empty = jax.eval_shape(lambda scores: sparsemap(scores, TREE), scores)
    gradient, cold = solve(scores, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), empty))
    assert_valid_mixture(cold, TREE)
    assert (cold.support_size > 96).tolist() == (scales.ravel() < 1).tolist()
    assert cold.exact_gradient.all()
    for i, used in enumerate(np.array(cold.probs) > 0):
        trees = np.float64(TREE.to_indicators(cold.outcomes[i][used], scores[i])).reshape(-1, 144)
        edges = (trees[1:] - trees[0]).T
        close(gradient[i].ravel(), edges @ np.linalg.lstsq(edges, weights[i].ravel())[0], 1e-4)
    slopes = scores - cold.marginals
    close(jnp.sum(slopes * (TREE.argmax(slopes) - cold.marginals), (1, 2)), np.zeros(7), 1e-5)

    _, warm = solve(scores, cold)
    close(warm.marginals, cold.marginals, atol=1e-4)
    assert warm.steps.max() < 20 < cold.steps[1]


def test_a_sweep_inverts_the_chosen_rows_that_are_independent():
    columns = np.float64(normal(0, 40, 24))
    columns[:, 13] = columns[:, 2] - columns[:, 11]
    gram, chosen = columns.T @ columns, np.arange(24) % 5 > 0
    loops, rows = Loops(None, frozenset()), jnp.asarray(gram, jnp.float32)
    inverse, live = jax.jit(lambda: invert(loops, lambda i: rows[i], chosen, rows[0, 0] / 1e4))()
    kept = chosen & (np.arange(24) != 13)
    assert live.tolist() == kept.tolist()
    expected = np.zeros((24, 24))
    expected[np.ix_(kept, kept)] = np.linalg.inv(gram[np.ix_(kept, kept)])
    close(inverse, expected, atol=1e-5)


@pytest.mark.wide
@in_step
def test_a_batch_on_four_devices_with_a_map_function_that_closes_over_a_tracer(style):
    def solve(scores, floor):
        own = from_map(lambda s: s > floor)
        return sparsemap(scores, own, solver=ActiveSet(capacity=8)).marginals

    scores = normal(0, 4, 5)
    found = jax.jit(on_four_devices(lambda s: jax.vmap(solve)(s, 0 * s[:, 0])))(scores)
    close(found, np.clip(scores, 0, 1))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("structure", "shape"),
    [(TREE, (33, 33)), (DependencyTree(True), (33, 33)), (Matching(), (33, 40))],
    ids=["tree", "projective", "matching"],
)
def test_both_styles_find_outcomes_that_score_alike_where_many_tie(structure, shape):
    """A fresh scorer's table has low rank, and a mask may be a large finite number."""
    rng = np.random.default_rng(0)
    low_rank = rng.normal(size=(8, shape[0], 1)) * rng.normal(size=(8, 1, shape[1]))
    masked = np.where(rng.random((8, *shape)) < 0.4, -1e9, rng.normal(size=(8, *shape)))
    tables = np.concatenate([low_rank, masked, rng.integers(0, 3, (8, *shape)), 0 * masked[:1]])
    tables = np.float32(tables - tables.max(-1, keepdims=True))

    def best(loops):
        def one(table):
            return structure._scored_best(loops, (table,), jnp.int32(shape[0]))

        return jax.jit(lambda tables: jax.lax.map(one, tables))(tables)

    (_, expected), (outcomes, found) = (best(Loops(rows, frozenset())) for rows in (96, None))
    close(found, expected, atol=1e-4)
    indicators = structure.to_indicators(outcomes, tables)
    close(structure.argmax(indicators), indicators, atol=0)


@in_step
@pytest.mark.wide
def test_a_sequence_of_odd_length_is_joined_by_halves(style):
    unary, moves = normal(0, 37, 6, scale=30), normal(1, 36, 6, 6, scale=30)
    reach = np.float64(unary[0])
    for row, move in zip(unary[1:], moves, strict=True):
        reach = (reach[:, None] + move).max(0) + row
    best = Sequence().argmax((unary, moves))
    close(np.vdot(best[0], unary) + np.vdot(best[1], moves), reach.max())
