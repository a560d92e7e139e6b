"""Batches that are sharded on Explicit axes give the answers of unsharded ones."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import cvljax
from cvljax import counterfactual as cf
from cvljax import factors, latent
from cvljax._core.sharding import over_shards
from cvljax.structures import (
    BitVector,
    Categorical,
    DependencyTree,
    Matching,
    MonotoneAlignment,
    Sequence,
    from_map,
)
from tests.helpers import close, normal

X, W = normal(0, 6, 4), normal(1, 4, 4)
LABELS = np.array([0, 3, 1, 1, 2, 0])
# The second device has nothing but padding.
REAL = np.array([True, False, True, False, False, False])

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 10), reason="its vmap over Explicit axes is incomplete"
)


def explicit_mesh(**sizes):
    types, devices = (AxisType.Explicit,) * len(sizes), jax.devices("cpu")
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=types, devices=devices)


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def decode(w, x, z):
    return jnp.tanh(x @ w)[z] * w[z].sum()


def over_support(reduce):
    return lambda w, x: reduce(functools.partial(decode, w), cvljax.sparsemax(x), x, chunk_size=2)


def estimate(method, structure):
    def run(w, x):
        def fn(example, z):
            return jnp.tanh(example["x"] @ w + w[example["label"]]) @ z

        key, inputs = jax.random.key(0), {"x": x, "label": LABELS}
        state = latent.init_state(method, key, 4)
        options = {"structure": structure, "key": key, "state": state, "where": REAL}
        return latent.estimate(fn, x, inputs, method, **options)

    return run


def log_likelihood(method):
    return lambda w, x: latent.log_likelihood(
        lambda x, z: x @ w @ z, x, x, method, key=jax.random.key(0), samples=3
    )


def modalities(x):
    return {"image": x}, {"image": x[:, ::-1]}


def search(w, x):
    # As it would over labels, the model closes over a sharded array.
    return cf.search(
        lambda inputs: jnp.sum(x * (inputs["image"] @ w), 1), *modalities(x), {"image": np.ones(6)}
    )


def make_loss(objective, where=None):
    def encode(w, batch):
        return {"image": jnp.tanh(batch["x"] @ w), "question": batch["x"]}

    def log_prob(w, inputs, batch):
        logits = (inputs["image"] * inputs["question"]) @ w
        log_p = jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["label"], 4), 1)
        return cf.Prediction(log_p, logits=logits)

    loss = cf.make_loss(encode, log_prob, objective, mask=lambda x: {"image": x["question"] > -1})
    return lambda w, x: loss(
        w, cf.init_state(), jax.random.key(0), {"x": x, "label": LABELS}, where
    )


def css(w, x):
    def encode(w, batch):
        return {"image": (square(w, batch["x"]), batch["x"][:, :3] > -1)}

    def log_prob(w, inputs, batch):
        logits = jnp.tanh(inputs["image"][0]).sum(1) @ w[:3]
        return cf.Prediction(jax.nn.log_softmax(logits)[:, 0], logits=logits)

    loss = cf.make_loss(encode, log_prob, cf.CSS(answers=2), targets=lambda batch: batch["label"])
    return loss(w, cf.init_state(), jax.random.key(0), {"x": x, "label": LABELS})


def rival(w, x):
    def log_prob(w, inputs, batch):
        logits = inputs["image"] @ w
        return cf.Prediction(jax.nn.log_softmax(logits)[:, 0], logits=logits)

    def rivals(x):
        return jax.nn.one_hot(x.argmax(1), 4) @ cf.rival_table([0, 0, 1, 1], range(4))

    loss = cf.make_loss(lambda w, x: {"image": x}, log_prob, cf.Rival(rivals))
    return loss(w, cf.init_state(), jax.random.key(0), x)


def square(w, x):
    return (x @ w)[:, :3, None] * x[:, None, 1:]


def oracles(structure, scores, lengths):
    def run(w, x):
        own = scores(w, x)
        gibbs = [] if structure == Matching() else [structure.marginals, structure.log_partition]
        found = [operation(own, lengths) for operation in (structure.argmax, *gibbs)]
        return found, cvljax.k_sparsemax(own, 2, structure, lengths=lengths)

    return run


def solved(structure, scores, lengths):
    def run(w, x):
        own = scores(w, x)
        target = structure.to_outcome(structure.argmax(jax.tree.map(jnp.cos, own), lengths))
        loss, mixture = cvljax.sparsemap_loss(own, target, structure, lengths=lengths, has_aux=True)
        return loss, jax.tree.leaves(mixture.marginals)[0]

    return run


def draws(w, x):
    own, found = square(w, x), []
    for structure, lengths in ((DependencyTree(), LENGTHS), (MonotoneAlignment(), (LENGTHS, 3))):
        drawn = structure.sample(jax.random.key(0), own, lengths)
        found += [drawn, structure.log_prob(own, drawn, lengths), structure.entropy(own, lengths)]
    return found


U = factors.variables(3, 3)
GRAPH = factors.FactorGraph(U, [factors.Xor(U), factors.Or(U.T)])
LENGTHS = np.array([3, 2, 3, 1, 3, 3])
STRUCTURES = {
    "classes": (Categorical(), lambda w, x: x @ w, LENGTHS),
    "a budget": (BitVector(2), lambda w, x: x @ w, LENGTHS),
    "trees": (DependencyTree(), square, LENGTHS),
    "matchings": (Matching(), square, (LENGTHS, 3)),
    "sequences": (Sequence(), lambda w, x: (square(w, x), w[:3, :3]), LENGTHS),
}
CASES = {
    **{f"oracles of {name}": oracles(*each) for name, each in STRUCTURES.items()},
    **{f"the loss of {name}": solved(*STRUCTURES[name]) for name in ("a budget", "sequences")},
    "sparsemap": lambda w, x: cvljax.sparsemap(square(w, x), DependencyTree()).marginals,
    "draws": draws,
    "a factor graph": lambda w, x: factors.lp_sparsemap(square(w, x), GRAPH).marginals,
    "from_map": solved(from_map(lambda s: s > 0), lambda w, x: x @ w, None),
    "sparsemax": lambda w, x: cvljax.sparsemax(x @ w, where=X > -1),
    "wide sparsemax": lambda w, x: cvljax.sparsemax(x @ normal(2, 4, 131)),
    "entmax": lambda w, x: [cvljax.entmax(x, a) for a in (1.5, 3.0, 1 + w[0, 0] ** 2)],
    "normmax and top-k": lambda w, x: (cvljax.normmax(x @ w), cvljax.sparse_top_k(x @ w, 2)),
    "losses": lambda w, x: (
        cvljax.sparsemax_loss(x, LABELS),
        cvljax.entmax_loss(X, jax.nn.softmax(x), 1 + w[0, 0] ** 2),
        latent.label_loss(x, LABELS, "sfe"),
    ),
    "entropy": lambda w, x: cvljax.entropy(cvljax.sparsemax(x)),
    "expectation": over_support(cvljax.expectation),
    "log_expectation": over_support(cvljax.log_expectation),
    "map_support": over_support(cvljax.map_support),
    "experts": lambda w, x: cvljax.expectation(
        functools.partial(decode, w), cvljax.sparsemax(x), x, group=True
    ),
    "a table made by fn": lambda w, x: cvljax.expectation(
        lambda x, z: jnp.arange(4.0)[z] * decode(w, x, z), jax.nn.softmax(X), x
    ),
    "branches in fn": lambda w, x: cvljax.expectation(
        lambda x, z: lax.switch(z, [lambda: x @ w, lambda: x.at[z].set(1)]), cvljax.sparsemax(x), x
    ),
    **{
        f"{name} on {type(structure).__name__}": estimate(method, structure)
        for name, method in {**{n: n for n in latent.METHODS}, "nvil": latent.NVIL((3,))}.items()
        for structure in (Categorical(), BitVector())
    },
    "log_likelihood, summed": log_likelihood("sparsemax"),
    "log_likelihood, sampled": log_likelihood("sfe"),
    "intervene": lambda w, x: cf.intervene(
        *modalities(x), {"image": np.full(6, 0.3)}, partner_mask={"image": X > 0}
    ),
    "search": search,
    "flip": lambda w, x: cf.flip(lambda inputs: inputs["image"] @ w, *modalities(x)),
    "nearest": lambda w, x: cf.nearest(x @ w, x, 2),
    "risk": lambda w, x: (
        cf.importance_weight(x[:, 0], X[:, 1], 2.0),
        cf.risk(x[:, 0], x[:, 1], where=REAL),
        cf.BetaPosterior().update(x[:, 0] > 0, where=REAL),
    ),
    "bounds": lambda w, x: (
        cf.risk_bound(jax.nn.sigmoid(x @ normal(2, 4, 16)), 1.0, 2.0),
        cf.likelihood_bound(x, x @ w),
    ),
    "erm": make_loss("erm", REAL),
    "mixup": make_loss("mixup"),
    "posterior": make_loss(cf.Posterior(ordinary_steps=0), REAL),
    "counterfactual": make_loss(cf.Counterfactual(ordinary_steps=0, steps=2)),
    "randimg": make_loss("randimg"),
    "discount": make_loss("discount", REAL),
    "css": css,
    "rival": rival,
    "ensembles": lambda w, x: (
        cf.learned_mixin(x, x @ w, x[:, 0] ** 2),
        cf.cf_vqa(x, x @ w, X, w[0, 0]),
        *(join(x, x @ w) for join in (cf.product_of_experts, cf.rubi, cf.subtract_prior)),
    ),
}
QUICK = {"entmax", "expectation", "sfe on Categorical", "search", "discount"}


def case(name):
    return pytest.param(name, marks=[] if name in QUICK else [pytest.mark.wide])


def with_gradients(fn):
    def total(w, x):
        results = fn(w, x)
        floats = [r for r in jax.tree.leaves(results) if jnp.issubdtype(r.dtype, jnp.floating)]
        return sum(jnp.sum(jnp.sin(r)) for r in floats), results

    return jax.grad(total, (0, 1), has_aux=True)


@functools.cache
def unsharded(name):
    return jax.device_get(jax.jit(with_gradients(CASES[name]))(W, X))


def check(found, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        close(ours, theirs, atol=2e-5, rtol=1e-4)
        if ours.shape[:1] == (len(X),):
            assert ours.sharding.shard_shape(ours.shape)[0] == len(X) // 2


@pytest.mark.wide
@pytest.mark.parametrize("name", [case(name) for name in CASES])
@pytest.mark.parametrize("how", ["jit", pytest.param("set_mesh", marks=pytest.mark.wide)])
def test_values_and_gradients_are_those_of_one_device(name, how):
    mesh, expected = explicit_mesh(b=2), unsharded(name)
    with jax.set_mesh(mesh) if how == "set_mesh" else contextlib.nullcontext():
        found = jax.jit(with_gradients(CASES[name]))(put(W, mesh), put(X, mesh, "b"))
    check(found, expected)


@pytest.mark.wide
@pytest.mark.parametrize("name", [case(n) for n in CASES if not n.endswith("BitVector")])
def test_eager_calls_need_no_mesh_to_be_set(name):
    mesh = explicit_mesh(b=2)
    check(CASES[name](put(W, mesh), put(X, mesh, "b")), unsharded(name)[1])


@pytest.mark.wide
@pytest.mark.parametrize("name", sorted(QUICK))
def test_eager_gradients(name):
    """Without `set_mesh`, JAX cannot start an eager backward pass from any sharded sum."""
    mesh, expected = explicit_mesh(b=2), unsharded(name)
    with jax.set_mesh(mesh):
        found = with_gradients(CASES[name])(put(W, mesh), put(X, mesh, "b"))
    check(found, expected)


def test_an_expectation_sends_no_example_to_another_device():
    mesh = explicit_mesh(b=2)
    lowered = jax.jit(with_gradients(CASES["expectation"])).lower(put(W, mesh), put(X, mesh, "b"))
    collectives = re.findall(r" (all-\w+|all-to-all)(?:-start)?\(", lowered.compile().as_text())
    assert set(collectives) == {"all-reduce"}


@pytest.mark.parametrize(
    ("spec", "local"),
    [((), (4, 2)), (("a",), (2, 2)), (("b", "a"), (2, 1)), ((("a", "b"),), (1, 2)),
     ((None, "a", "b"), (4, 1)), ((None, None, "b"), (4, 2))],
)  # fmt: skip
def test_over_shards_gives_each_device_its_own_whole_examples(spec, local):
    x, index = normal(0, 4, 2, 6), np.arange(8).reshape(4, 2) % 6

    def pick(args):
        assert args[0].shape == (*local, 6)
        return lax.map(lambda row: jax.vmap(lambda x, i: x[i])(*row), args)

    found = over_shards(pick, (put(x, explicit_mesh(a=2, b=2), *spec), index), (4, 2))
    close(found, np.take_along_axis(x, index[..., None], 2)[..., 0])
    assert found.sharding.shard_shape(found.shape) == local
