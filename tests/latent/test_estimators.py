import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import entr, expit, logsumexp, softmax

from cvljax import latent
from cvljax.latent._splits import split
from cvljax.latent._variable import Variable
from cvljax.structures import BitVector, Categorical, DependencyTree, Matching
from tests.helpers import SHARED, SPLIT, close, finite_difference, normal, on_four_devices

KEY = jax.random.key(0)
SMALL = {name: kind() for name, kind in latent.METHODS.items()} | {"nvil": latent.NVIL((4,))}
UNBIASED = ["sfe", "sfe-plus", "nvil", "sum-and-sample"]
RELAXED = ["gumbel", "st-gumbel", "perturb-and-map"]
SCORES, WEIGHTS = np.float32([0.6, -0.1, 0.3, -1.2]), np.float32([1.0, -1.5, 0.5, 2.0])
STRUCTURES = pytest.mark.parametrize(
    "structure", [Categorical(), BitVector()], ids=["classes", "bits"]
)


def decode(weights, z, xp=jnp):
    return xp.sin(2 * z @ weights) + (z @ weights) ** 2 / 4


def outcomes(structure, width=4):
    if isinstance(structure, Categorical):
        return np.eye(width)
    every = np.array(list(itertools.product([0.0, 1.0], repeat=width)))
    return every[every.sum(-1) <= (structure.budget or width)]


def project(scores):
    """Sparsemax by sorting."""
    ranked = np.sort(scores)[::-1]
    return np.maximum(scores - np.max((np.cumsum(ranked) - 1) / np.arange(1, len(ranked) + 1)), 0)


def enumerated(structure, mapping=softmax):
    """The expected loss, its gradient in the scores and the weights, and the entropy."""
    z = outcomes(structure)

    def loss(both):
        return mapping(z @ both[:4]) @ decode(both[4:], z, np)

    both = np.concatenate([SCORES, WEIGHTS]).astype(np.float64)
    return loss(both), finite_difference(loss, both), entr(mapping(z @ both[:4])).sum()


def draws(method, structure, count, **options):
    """One result and gradient per row, for many copies of one example."""

    def total(scores, weights):
        state = latent.init_state(method, KEY, 4)
        # Any baseline must leave the gradient unbiased.
        state = state._replace(mean=np.float32(1)) if hasattr(state, "mean") else state
        result, _ = latent.estimate(
            decode, scores, weights, method, structure=structure, key=KEY, state=state, **options
        )
        return result.loss.sum(), result

    copies = np.tile(SCORES, (count, 1)), np.tile(WEIGHTS, (count, 1))
    grads, result = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*copies)
    return result, np.concatenate(grads, axis=1, dtype=np.float64)


def standard_errors(values, expected):
    values = np.asarray(values, np.float64)
    return np.max(np.abs(values.mean(0) - expected) / (values.std(0) / len(values) ** 0.5 + 1e-7))


@pytest.mark.wide
@STRUCTURES
@pytest.mark.parametrize("method", UNBIASED + RELAXED)
def test_the_unbiased_match_enumeration_and_the_biased_are_caught(method, structure):
    loss, gradient, entropy = enumerated(structure)
    result, grads = draws(SMALL[method], structure, 20_000)
    distance = standard_errors(grads, gradient)
    assert distance < 4 if method in UNBIASED else distance > 10
    assert (standard_errors(result.loss, loss) < 4) == (method != "gumbel")
    close(result.entropy[0], entropy)
    assert set(result.calls.tolist()) == {2 if method in ("sfe-plus", "sum-and-sample") else 1}
    assert not result.exact.any()


@pytest.mark.parametrize("method", ["gumbel", "sfe-plus", "sum-and-sample"])
def test_evaluation_is_discrete_and_has_no_gradient(method):
    result, grads = draws(method, Categorical(), 20_000, training=False)
    assert standard_errors(result.loss, enumerated(Categorical())[0]) < 4
    assert not grads.any()


@pytest.mark.parametrize(
    ("method", "structure"),
    [
        ("dense", Categorical()),
        (latent.Dense(skip_zeros=False), BitVector(2)),
        (latent.Dense(chunk_size=3), BitVector()),
        ("sparsemax", Categorical()),
        ("sparsemax", BitVector()),
        (latent.KSparsemax(k=7), BitVector(2)),
        ("sparsemap", Categorical()),
    ],
    ids=str,
)
def test_sums_equal_enumeration(method, structure):
    mapping = softmax if "ense" in str(method) else project
    loss, gradient, entropy = enumerated(structure, mapping)
    result, grads = draws(method, structure, 2)
    close((result.loss[0], grads[0], result.entropy[0]), (loss, gradient, entropy), atol=1e-5)
    assert result.calls[0] == np.count_nonzero(mapping(outcomes(structure) @ SCORES))
    assert result.exact.all()


def test_sparsemap_centres_bits_like_the_sigmoid_and_a_small_k_is_not_certified():
    def run(method, structure):
        options = {"structure": structure, "has_aux": True}
        return jax.jit(lambda s: latent.estimate(lambda x, z: (0.0, z), s, None, method, **options))

    result, _ = run("sparsemap", BitVector())(SCORES[None])
    close(result.aux[0], np.clip((SCORES + 1) / 2, 0, 1))
    result, _ = run(latent.KSparsemax(k=2), Categorical())(np.stack([SCORES, 9 * SCORES]))
    assert (result.exact.tolist(), result.calls.tolist()) == ([False, True], [2, 1])


@pytest.mark.wide
@pytest.mark.parametrize("summed", [3, 9])
def test_the_rest_of_the_bits_is_drawn_in_proportion(summed):
    scores, count = np.float32([0.6, -np.inf, -0.3, 2.0]), 20_000
    apart = jax.jit(lambda s, keys: split(Variable.of(BitVector(), s, None), summed, keys))
    best, used, other, log_rest = apart(np.tile(scores, (count, 1)), jax.random.split(KEY, count))
    z = outcomes(BitVector())
    probs = np.prod(np.where(z, expit(scores), expit(-scores)), -1)
    probs[np.argsort(-probs)[:summed]] = 0
    close(np.exp(log_rest[0]), probs.sum())
    assert used[0].sum() == min(summed, 8)
    found = np.all(np.asarray(other)[:, None] == z, -1)
    if summed < 8:
        assert standard_errors(found, probs / probs.sum()) < 4
    else:
        close(other, best[:, 0])


@pytest.mark.wide
@pytest.mark.parametrize(
    ("method", "structure", "dtype"),
    [
        pytest.param(*case, marks=() if case[1:] == cheap else pytest.mark.wide, id=str(case))
        for index, name in enumerate(SMALL)
        for cheap in [((BitVector(), "bfloat16"), (Categorical(), "float16"))[index % 2]]
        for case in itertools.product(
            [name], [Categorical(), BitVector()], ["float16", "bfloat16", "float32"]
        )
    ],
)
def test_extreme_scores_padding_and_bad_rows(method, structure, dtype):
    huge, estimator = float(jnp.finfo(dtype).max) / 8, SMALL[method]
    rows = [[huge, -huge, 0, 1], [1, -np.inf, 0.5, -np.inf], [np.nan] * 4, [0, np.nan, 0, 0]]
    scores = jnp.array(rows + [[0, 0, 0, 0]] * 4096 * (method in RELAXED), dtype)
    where = np.arange(len(scores)) != 2
    inputs = jnp.where(where[:, None], WEIGHTS, np.nan).astype(dtype)

    def total(scores, shared):
        result, state = latent.estimate(
            lambda x, z: (decode(x * shared, z), z),
            scores,
            inputs,
            estimator,
            structure=structure,
            key=KEY,
            state=latent.init_state(estimator, KEY, 4),
            where=where,
            has_aux=True,
        )
        return jnp.sum((result.loss - result.entropy)[:3]), (result, state)

    step = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    _, (result, state) = step(scores, jnp.ones(4, dtype))
    assert result.loss.dtype == result.entropy.dtype == result.aux.dtype == dtype
    assert np.isnan(result.loss).nonzero()[0].tolist() == [3]
    assert not result.exact[2:4].any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert not result.aux[1, 1::2].any()
    assert not any(leaf[2].any() for leaf in jax.tree.leaves(result))
    grads, _ = step(scores.at[3].set(0), jnp.ones(4, dtype))
    assert all(np.isfinite(leaf).all() for leaf in grads)
    assert not grads[0][2].any()


@pytest.mark.parametrize("method", ["dense", "sparsemax", "sum-and-sample", "gumbel"])
def test_a_fully_masked_row_gives_zeros_and_float64_stays(method, float64):
    def total(scores):
        state = latent.init_state(method, KEY, 4)
        result, new = latent.estimate(
            lambda x, z: decode(WEIGHTS, z), scores, None, method, key=KEY, state=state
        )
        assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, state)
        return jnp.sum(result.loss + result.entropy), result

    grads, result = jax.jit(jax.grad(total, has_aux=True))(np.array([[-np.inf] * 4, SCORES]))
    assert result.loss.dtype == np.float64
    assert (result.loss[0], result.calls[0], np.abs(grads[0]).sum()) == (0, 0, 0)
    assert np.abs(grads[1]).sum() > 0


@pytest.mark.wide
@pytest.mark.parametrize("method", ["sfe", "nvil"])
def test_four_devices_give_the_same_gradients_and_state(method):
    estimator, where = SMALL[method], np.arange(8) < 5
    scores, inputs = normal(0, 8, 4), np.where(where[:, None], normal(1, 8, 4), np.nan)

    def step(shared, state, scores, inputs, keys, where, axis_name=None):
        def total(shared):
            options = {"key": keys, "state": state, "where": where, "axis_name": axis_name}
            result, new = latent.estimate(
                lambda x, z: decode(x * shared, z),
                scores * shared[None],
                inputs,
                estimator,
                **options,
            )
            loss = result.loss.sum()
            return jax.lax.psum(loss, axis_name) if axis_name else loss, new

        return jax.grad(total, has_aux=True)(shared)

    args = (
        WEIGHTS,
        latent.init_state(estimator, KEY, 4),
        scores,
        inputs,
        jax.random.split(KEY, 8),
        where,
    )
    mapped = on_four_devices(
        functools.partial(step, axis_name="d"), (SHARED,) * 2 + (SPLIT,) * 4, SHARED
    )
    close(jax.jit(mapped)(*args), jax.jit(step)(*args), atol=1e-5)


@pytest.mark.parametrize("method", ["dense", "sfe-plus"])
def test_an_outcome_of_no_probability_reaches_no_gradient(method):
    """Three devices hold only padding, and must borrow the mask and the keys too."""
    scores, where = np.tile(np.float32([0, 0, -1e9]), (32, 1)), np.arange(32) < 2

    def gradient(w, scores, where, keys):
        def total(w):
            def fn(key, z):
                return jax.random.normal(key) - jnp.log(w * (1 - z[2]))

            options = {"key": KEY, "where": where, "axis_name": "d"}
            return jax.lax.psum(
                latent.estimate(fn, scores, keys, method, **options)[0].loss.sum(), "d"
            )

        return jax.grad(total)(w)

    mapped = on_four_devices(gradient, (SHARED, SPLIT, SPLIT, SPLIT), SHARED)
    close(jax.jit(mapped)(2.0, scores * where[:, None], where, jax.random.split(KEY, 32)), -1)


def test_second_derivatives_are_unbiased_too():
    def loss(t, method, count):
        scores = jnp.tile(t * SCORES, (count, 1))
        found, _ = latent.estimate(
            lambda x, z: decode(t * WEIGHTS, z), scores, None, method, key=KEY
        )
        return found.loss

    def curvature(method, count):
        return jax.jit(jax.jacfwd(jax.jacfwd(lambda t: loss(t, method, count))))(1.0)

    assert standard_errors(curvature("sfe-plus", 20_000), curvature("dense", 1)[0]) < 4


def test_a_temperature_can_be_learned_and_counts_fit_half_precision():
    def loss(temperature):
        method, scores = latent.Gumbel(temperature, decay=0), np.float16([[1, -np.inf, 0]])
        options = {"key": KEY, "state": latent.init_state(method, KEY, 3), "has_aux": True}
        found, _ = latent.estimate(lambda x, z: (z.max(), 70_000), scores, None, method, **options)
        return found.loss[0], found.aux[0]

    slope, count = jax.jit(jax.grad(loss, has_aux=True))(1.0)
    assert slope < 0
    assert count == 70_000


@pytest.mark.parametrize("method", [SMALL["sfe"], SMALL["nvil"]], ids=["sfe", "nvil"])
def test_a_batch_of_padding_leaves_a_baseline_as_it_is(method):
    _, state, _ = run_steps(method, normal(0, 2, 1, 2))
    options = {"key": KEY, "state": state, "where": np.array([False])}
    run = jax.jit(lambda x: latent.estimate(lambda x, z: x[0], x, x, method, **options)[1])
    close(run(np.ones((1, 2))), state, atol=0, rtol=0)


def run_steps(method, inputs, fn=lambda x, z: x[0]):
    def step(state, x):
        options = {"key": KEY, "state": state, "features": x}
        result, state = latent.estimate(fn, np.zeros((len(x), 2)), x, method, **options)
        return state, result.loss

    start = latent.init_state(method, KEY, inputs.shape[-1])
    return start, *jax.jit(lambda xs: jax.lax.scan(step, start, xs))(inputs)


def test_the_running_mean_is_that_of_all_steps():
    inputs = normal(0, 5, 3, 1)
    close(run_steps("sfe", inputs)[1].mean, inputs.mean())


def test_the_learned_baseline_follows_adam_on_the_squared_error():
    inputs = normal(0, 6, 8, 3)
    start, state, _ = run_steps(latent.NVIL((5,), learning_rate=0.1), inputs)

    def error(layers, x):
        (a, b), (c, d) = layers
        return jnp.mean(((jax.nn.relu(x @ a + b[None]) @ c + d[None])[:, 0] - x[:, 0]) ** 2)

    def step(carry, x):
        updates, moments = optax.adam(0.1).update(jax.grad(error)(carry[0], x), carry[1])
        return (optax.apply_updates(carry[0], updates), moments), None

    (expected, _), _ = jax.lax.scan(
        step, (start.layers, optax.adam(0.1).init(start.layers)), inputs
    )
    close(state.layers, expected, atol=1e-4)


def test_the_temperature_falls_in_steps_to_its_floor():
    method = latent.Gumbel(decay=0.2, period=2, floor=0.4)
    _, _, odds = run_steps(method, np.zeros((8, 1, 1)), lambda x, z: jnp.log(z[0] / z[1]))
    close(odds[0, 0] / odds[:, 0], np.repeat([1, np.exp(-0.4), np.exp(-0.8), 0.4], 2), atol=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("method", "structure"),
    [("gumbel", BitVector()), (latent.KSparsemax(k=3), BitVector(2)), ("sparsemax", Categorical())],
    ids=str,
)
def test_the_likelihood_estimate_is_unbiased(method, structure):
    """The support holds about half of the mass, so counting it twice would show."""
    options = {"structure": structure, "key": KEY, "samples": 4}
    run = jax.jit(lambda s, w: latent.log_likelihood(decode, s, w, method, **options))
    found = run(np.tile(SCORES, (5000, 1)), np.tile(WEIGHTS / 2, (5000, 1)))
    everything = outcomes(type(structure)())
    exact = logsumexp(decode(WEIGHTS / 2, everything, np))
    assert standard_errors(np.exp(found - exact), 1) < 4
    assert np.std(np.exp(found - exact)) / 5000**0.5 < 0.02


def test_label_losses():
    close(latent.label_loss(SCORES, 1, "nvil"), logsumexp(SCORES) - SCORES[1])
    close(latent.label_loss(np.float32([3, 0, 0]), 1, "sparsemap"), 3)
    with pytest.raises(ValueError, match="one class per row"):
        latent.label_loss(SCORES, np.array([1, 0, 0, 1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "reinforce"}, "one of dense, sparsemax"),
        ({"method": latent.Gumbel}, "an instance"),
        (
            {"method": "dense", "structure": BitVector(), "scores": np.zeros((2, 32))},
            "dense does not apply to 32 bits.* These do: k-sparsemax, sparsemap, sfe, ",
        ),
        (
            {"method": "gumbel", "structure": Matching(), "scores": np.zeros((2, 3, 3))},
            r"a Matching: it needs the Gibbs.* These do: k-sparsemax, sparsemap, perturb-and-map\.",
        ),
        ({"structure": DependencyTree(), "scores": np.zeros((2, 3, 3))}, "needs a limit="),
        ({"method": "sfe-plus", "key": None}, "needs key"),
        ({"method": "sfe-plus", "key": 0}, "jax.random.key"),
        ({"method": "sfe-plus", "key": jax.random.split(KEY, 3)}, "one per example"),
        ({"method": "sfe"}, "needs its own state"),
        ({"method": "sfe", "state": latent.init_state("gumbel", KEY, 4)}, "needs its own state"),
        ({"method": SMALL["nvil"], "state": latent.init_state(SMALL["nvil"], KEY, 3)}, "features"),
        ({"scores": np.zeros(4)}, r"\(batch, width\)"),
        ({"inputs": np.zeros((3, 4))}, "leading batch axis of length 2"),
        ({"fn": lambda x, z: z, "method": "dense"}, "one number"),
        ({"has_aux": True, "method": "dense"}, "a pair"),
    ],
)
def test_errors_name_the_cause(change, message):
    arguments = {"fn": decode, "scores": np.zeros((2, 4)), "inputs": np.zeros((2, 4)), "key": KEY}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: latent.estimate(**arguments | change))
