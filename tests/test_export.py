"""The core under `jax.export`: other platforms, serialised results and symbolic batch sizes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import cvljax
from cvljax import counterfactual as cf
from cvljax import factors, latent, simplex, solvers, structures
from cvljax.structures import BitVector, Categorical, DependencyTree, Matching, Sequence
from cvljax.structures._structure import available
from cvljax.testing import assert_correct_gradients
from tests.helpers import close, normal

SCORES, TABLE = normal(0, 2, 4), normal(1, 4, 3)
PUBLIC = {
    getattr(module, name)
    for module in (cvljax, simplex, structures, solvers, factors, latent, cf)
    for name in module.__all__
    if callable(getattr(module, name))
}
# These loop on the host, and return Python numbers.
ON_THE_HOST = {latent.diagnose, latent.Diagnosis, cf.audit, cf.Estimate, cf.Finding, cf.rival_table}
NOTHING_TO_RUN = {
    structures.Structure,
    structures.Recursion,
    factors.Factor,
    latent.Estimator,
    cvljax.Status,
    cf.Objective,
    cf.Problem,
    cf.Terms,
}
RESULTS = {
    cvljax.Mixture,
    factors.Relaxation,
    latent.Estimate,
    cf.BetaPosterior,
    cf.Flip,
    cf.Info,
    cf.Prediction,
    cf.SearchResult,
    cf.State,
}


def key():
    return jax.random.key(0)


def labels(x):
    return jnp.zeros(x.shape[0], int)


def square(x):
    return x[:, :, None] * x[:, None, ::-1]


def over_support(reduce, x, **options):
    def fn(row, z):
        return jnp.sin(row[:3] * (x.sum(0)[:, None] * TABLE)[z])

    return reduce(fn, cvljax.sparsemax(x), x, **options)


def estimate(method, x, structure=Categorical()):  # noqa: B008 (frozen)
    options = {"key": key(), "state": latent.init_state(method, key(), 4), "structure": structure}
    return latent.estimate(lambda row, z: jnp.sin(row * z).sum(), x, x, method, **options)


def objective(kind, x):
    def predict(w, inputs, batch):
        logits = inputs["image"] * w
        return cf.Prediction(jax.nn.log_softmax(logits)[:, 0], logits=logits)

    loss = cf.make_loss(lambda w, batch: {"image": w * batch}, predict, kind())
    return loss(x, cf.init_state(), key(), x)


def css(x):
    def predict(w, inputs, batch):
        logits = jnp.sin(inputs["image"]).sum(1)
        return cf.Prediction(jax.nn.log_softmax(logits)[:, 0], logits=logits)

    loss = cf.make_loss(lambda w, batch: {"image": square(w)}, predict, "css", targets=labels)
    return loss(x, cf.init_state(), key(), x)


def rival(x):
    def predict(w, inputs, batch):
        return cf.Prediction(jax.nn.log_softmax(inputs["image"])[:, 0], logits=inputs["image"])

    loss = cf.make_loss(lambda w, batch: {"image": w}, predict, cf.Rival(lambda batch: batch > 0))
    return loss(x, cf.init_state(), key(), x)


def pair(x):
    return {"image": x}, {"image": x[::-1]}


def operations(structure, scores, gibbs=True):
    """All that the structure offers, and both solvers on it."""
    offered, best = available(structure), structure.argmax(scores)
    found = [structure.to_indicators(structure.to_outcome(best), scores)]
    if gibbs and "marginals" in offered:
        found += [structure.marginals(scores), structure.log_partition(scores)]
        drawn = structure.sample(key(), scores)
        found += [structure.log_prob(scores, drawn), structure.kl(scores, scores)]
    if "top_k" in offered:
        found.append(cvljax.k_sparsemax(scores, 2, structure))
    return found, cvljax.sparsemap(scores, structure)


U = factors.variables(4)
LOGIC = (factors.Xor, factors.Or, factors.AtMostOne, factors.Imply)
LOGIC += (factors.XorOut, factors.OrOut, factors.AndOut)


def every_factor(x):
    each = [kind(U) for kind in LOGIC] + [factors.Budget(U, 2), factors.Knapsack(U, 2, 1.5)]
    each += [factors.Pair(U[:2], x[:, 0]), factors.Structured(U.reshape(2, 2), Matching())]
    return factors.lp_sparsemap_loss(x, 0 * x, factors.FactorGraph(U, each), has_aux=True)


def one_factor(x):
    return factors.lp_sparsemap(x, factors.FactorGraph(U, [factors.Structured(U, BitVector(2))]))


def one_class():
    return structures.from_parts(lambda scores: (scores.argmax()[None],), ndim=1)


GROUPING = {cvljax.expectation: True, cvljax.log_expectation: False, cvljax.map_support: None}
ANY_BATCH = {
    cvljax.sparsemax: [lambda x: cvljax.sparsemax(jnp.tile(x, (1, 40)))],
    cvljax.entmax: [
        *(functools.partial(cvljax.entmax, alpha=alpha) for alpha in (1.5, 3.0)),
        lambda x: cvljax.entmax(jnp.tile(x, (1, 40)), 1 + jnp.abs(x[:, :1])),
    ],
    cvljax.normmax: [cvljax.normmax],
    cvljax.sparse_top_k: [lambda x: cvljax.sparse_top_k(x, 2)],
    **{
        loss: [lambda x, loss=loss: loss(x, labels(x))]
        for loss in (
            cvljax.sparsemax_loss,
            cvljax.entmax_loss,
            cvljax.normmax_loss,
            latent.label_loss,
        )
    },
    **{
        reduce: [functools.partial(over_support, reduce, group=group)]
        for reduce, group in GROUPING.items()
    },
    cvljax.entropy: [lambda x: cvljax.entropy(cvljax.sparsemax(x))],
    latent.log_likelihood: [
        lambda x: latent.log_likelihood(lambda r, z: (r * z).sum(), x, x, key=key(), samples=3)
    ],
    **{kind: [functools.partial(estimate, kind())] for kind in latent.METHODS.values()},
    cf.flip: [lambda x: cf.flip(lambda inputs: inputs["image"], *pair(x))],
    cf.search: [lambda x: cf.search(lambda y: y["image"][:, 0], *pair(x), {"image": x[:, 1]})],
    cf.intervene: [lambda x: cf.intervene(*pair(x), {"image": x[:, 0]})],
    **{
        join: [lambda x, join=join: join(x, -x)]
        for join in (cf.product_of_experts, cf.rubi, cf.subtract_prior)
    },
    cf.learned_mixin: [lambda x: cf.learned_mixin(x, -x, x[:, 0])],
    cf.cf_vqa: [lambda x: cf.cf_vqa(x, -x, x, 0.5)],
    cf.nearest: [lambda x: cf.nearest(x, SCORES, 1)],
    Categorical: [lambda x: operations(Categorical(), x)],
    BitVector: [lambda x, budget=budget: operations(BitVector(budget), x) for budget in (None, 2)],
    Sequence: [lambda x: operations(Sequence(), (square(x), square(x)[0]))],
    Matching: [lambda x: operations(Matching(), square(x), gibbs=False)],
    DependencyTree: [
        lambda x: operations(DependencyTree(), square(x)),
        lambda x: operations(DependencyTree(projective=True), square(x)),
    ],
    structures.Constituency: [lambda x: operations(structures.Constituency(), square(x))],
    structures.Segmentation: [
        lambda x: operations(structures.Segmentation(), square(x)[..., None])
    ],
    structures.MonotoneAlignment: [lambda x: structures.MonotoneAlignment().marginals(square(x))],
    structures.SpanningTree: [lambda x: structures.SpanningTree().marginals(square(x))],
    structures.from_program: [
        lambda x: operations(structures.from_program(lambda r, s: r.choose(s), ndim=1), x)
    ],
    factors.lp_sparsemap: [one_factor],
    factors.lp_sparsemap_loss: [every_factor],
    structures.from_map: [lambda x: operations(structures.from_map(lambda s: s > 0, ndim=1), x)],
    structures.from_parts: [lambda x: one_class().argmax(x)],
    cvljax.k_sparsemax: [lambda x: cvljax.k_sparsemax(x, 2)],
    cvljax.sparsemap: [lambda x: cvljax.sparsemap(x, BitVector())],
    **{
        kind: [lambda x, kind=kind: cvljax.sparsemap(x, one_class(), solver=kind())]
        for kind in (solvers.ActiveSet, solvers.FrankWolfe)
    },
}
CASES = {
    **ANY_BATCH,
    latent.estimate: [functools.partial(estimate, "sum-and-sample", structure=BitVector())],
    latent.init_state: [lambda x: latent.init_state("nvil", key(), 4)],
    cvljax.sparsemap_loss: [
        lambda x: cvljax.sparsemap_loss(x, np.eye(2, 4, dtype=int), BitVector())
    ],
    **{
        kind: [functools.partial(objective, kind)]
        for kind in (cf.ERM, cf.Counterfactual, cf.Discount, cf.Mixup, cf.Posterior, cf.RandImg)
    },
    cf.CSS: [css],
    cf.Rival: [rival],
    cf.make_loss: [functools.partial(objective, cf.ERM)],
    cf.init_state: [lambda x: cf.init_state(cf.BetaPosterior(2, np.float32(0.5), np.inf))],
    cf.importance_weight: [lambda x: cf.importance_weight(x, -x, 2.0)],
    cf.risk: [lambda x: cf.risk(x[:, 0], x[:, 1])],
    cf.risk_bound: [lambda x: cf.risk_bound(jax.nn.sigmoid(jnp.tile(x, (1, 4))), 1.0, 2.0)],
    cf.likelihood_bound: [lambda x: cf.likelihood_bound(x, -x)],
}


def with_gradient(fn):
    def total(x):
        result = fn(x)
        floats = [y for y in jax.tree.leaves(result) if jnp.result_type(y) == x.dtype]
        return sum((jnp.sin(y).sum() for y in floats), jnp.zeros((), x.dtype)), result

    return jax.jit(jax.grad(total, has_aux=True))


def any_batch(width):
    return jax.ShapeDtypeStruct(export.symbolic_shape(f"batch, {width}"), np.float32)


def reloaded(fn, *args, **options):
    return export.deserialize(export.export(jax.jit(fn), **options)(*args).serialize())


def test_no_public_name_is_left_out():
    in_graphs = {*LOGIC, factors.Budget, factors.Knapsack, factors.Pair, factors.Structured}
    in_graphs |= {factors.FactorGraph, factors.variables}
    assert in_graphs | set(CASES) | RESULTS | ON_THE_HOST | NOTHING_TO_RUN == PUBLIC


@pytest.mark.wide
@pytest.mark.parametrize("name", CASES, ids=lambda name: f"{name.__module__}.{name.__name__}")
def test_it_and_its_gradient_lower_for_accelerators(name):
    scores = any_batch(4) if name in ANY_BATCH else SCORES
    for fn in CASES[name]:
        exported = export.export(with_gradient(fn), platforms=["cuda", "tpu"])(scores)
        assert export.deserialize(exported.serialize()).out_tree == exported.out_tree
        assert "xla_cpu" not in exported.mlir_module()


def test_every_result_survives_serialisation():
    def results(x):
        calls = (cvljax.k_sparsemax, latent.Dense, cf.make_loss, cf.init_state, cf.flip, cf.search)
        calls += (factors.lp_sparsemap,)
        return [CASES[name][0](x) for name in calls], cf.Prediction(x[:, 0], logits=x)

    def kinds(tree):
        own = {tree.node_data()[0]} if tree.node_data() else set()
        return own.union(*map(kinds, tree.children()))

    found, expected = reloaded(results, SCORES).call(SCORES), jax.jit(results)(SCORES)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert kinds(jax.tree.structure(found)) >= RESULTS
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


def test_a_mixture_can_be_an_argument_too():
    mixture = cvljax.Mixture(np.float32([[0.5, 0.5]]), np.int32([[3, 1]]), None, np.ones(1, bool))
    mean = reloaded(lambda given: cvljax.expectation(lambda _, z: z, given, None), mixture)
    close(mean.call(mixture), [2])


@pytest.mark.parametrize(
    ("reduce", "group"),
    [
        (cvljax.expectation, False),
        pytest.param(cvljax.log_expectation, True, marks=pytest.mark.wide),
    ],
)
def test_one_export_gives_the_dense_sum_at_any_batch_size(reduce, group):
    def dense(fn, probs, x, group):
        values = jax.vmap(jax.vmap(fn, (None, 0)), (0, None))(x, jnp.arange(4))
        if reduce is cvljax.log_expectation:
            return jnp.log(jnp.sum(probs[..., None] * jnp.exp(values), 1))
        return jnp.sum(probs[..., None] * values, 1)

    def both(x):
        ways = (functools.partial(over_support, way, group=group) for way in (reduce, dense))
        return [with_gradient(way)(x) for way in ways]

    exported = reloaded(both, any_batch(4))
    # Less than one chunk, and several.
    for batch in (1, 300) if group is False else (300,):
        close(*exported.call(normal(2, batch, 4, scale=0.3)), atol=2e-4)


def lacking_on_tpus(program):
    """A TPU emulates float64 with pairs of float32, so it has no such number's bits."""
    return re.findall(r"(next_after|bitcast_convert|reduce_precision|custom_call).*f64", program)


def test_sparsemax_needs_no_float64_operation_that_tpus_lack(float64):
    def program(fn, width):
        return export.export(with_gradient(fn), platforms=["tpu"])(
            np.ones((2, width))
        ).mlir_module()

    for width in (4, 200):
        assert not lacking_on_tpus(program(cvljax.sparsemax, width))
    assert lacking_on_tpus(program(lambda x: x + jnp.spacing(jax.lax.stop_gradient(x)), 4))


def test_nor_does_the_check_of_gradients(tmp_path):
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        assert_correct_gradients(lambda x: cvljax.sparsemax(x), normal(0, 1, 3))
    finally:
        jax.config.update("jax_dump_ir_to", "")
    programs = "".join(path.read_text("utf-8") for path in tmp_path.glob("*.mlir"))
    assert "f64" in programs
    assert not lacking_on_tpus(programs)
