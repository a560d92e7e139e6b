"""Rules that hold for the whole core."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import cvljax
from cvljax import counterfactual as cf
from cvljax import factors
from cvljax.structures import BitVector, Categorical, DependencyTree, Matching, Sequence, from_map


def uses_everything(scores):
    labels, mixture = np.zeros(2, int), cvljax.k_sparsemax(scores, 3)
    square = scores[:, :2]
    loss = cf.make_loss(lambda s, batch: {"x": s}, lambda s, inputs, batch: inputs["x"].sum(-1))
    discount = cf.make_loss(
        lambda s, batch: {"image": s, "question": s},
        lambda s, x, batch: x["image"][:, 0],
        "discount",
    )
    nvil, key = cvljax.latent.NVIL((2,)), jax.random.key(0)
    options = {"key": key, "state": cvljax.latent.init_state(nvil, key, scores.shape[1])}
    u = factors.variables(scores.shape[1])
    results = [
        factors.lp_sparsemap(scores, factors.FactorGraph(u, [factors.Xor(u)])).marginals,
        DependencyTree().log_prob(square, DependencyTree().sample(key, square)),
        *(
            cvljax.latent.estimate(lambda x, z: z[0], scores, None, method, **options)[0].loss
            for method in (nvil, "dense", "sfe-plus")
        ),
        cvljax.sparsemax(scores),
        cvljax.entmax(scores, 1 + scores[0, 0]),
        cvljax.sparsemax_loss(scores, labels),
        cvljax.entmax_loss(scores, labels),
        cvljax.normmax_loss(scores, labels),
        cvljax.sparse_top_k(scores, 2),
        mixture.marginals,
        cvljax.entropy(mixture),
        Categorical().marginals(scores),
        *(
            reduce(lambda x, z: x[z], mixture, scores)
            for reduce in (cvljax.expectation, cvljax.log_expectation, cvljax.map_support)
        ),
        *(
            cvljax.sparsemap(some, structure).probs
            for some, structure in [(square, Matching()), (scores, from_map(lambda s: s > 0))]
        ),
        cvljax.sparsemap(scores, BitVector(1)).probs,
        cvljax.sparsemap_loss(square, labels, DependencyTree()),
        *(DependencyTree(projective).log_partition(square) for projective in (False, True)),
        Sequence().log_partition((square, square)),
        loss(scores, cf.init_state(), jax.random.key(0), labels)[0],
        discount(scores, cf.init_state(), key, labels)[0],
        cf.nearest(scores, scores + 1, 1)[1],
    ]
    return sum(jnp.sum(result) for result in results)


def rounded_products(fn):
    """The matrix products that an accelerator would compute from rounded inputs."""
    with jax.default_matmul_precision(None):
        text = str(jax.make_jaxpr(jax.value_and_grad(fn))(np.ones((2, 200), np.float32)))
    return len(re.findall(r"\bdot_general\[", text)) - text.count("precision=(Precision.HIGHEST")


def test_no_product_is_left_at_default_precision():
    assert rounded_products(uses_everything) == 0
    assert rounded_products(lambda x: jnp.matmul(x, x.T, precision="highest").sum()) == 0
    assert rounded_products(lambda x: (x @ x.T).sum()) > 0


def test_there_is_no_host_callback():
    assert "callback" not in str(jax.make_jaxpr(jax.grad(uses_everything))(np.ones((2, 5))))


def test_importing_the_package_loads_the_core_alone():
    heavy = ("flax", "optax", "orbax", "grain", "matplotlib", "rich", "cvljax.train")
    code = f"import sys, cvljax; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
