"""The functions that join a model to a question-only head, against the papers' formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from cvljax import counterfactual as cf
from tests.helpers import close, normal

Z, Q, V = normal(0, 3, 2, 3, 4, scale=2.0)
POWER = np.abs(normal(1, 2, 3))
ALL = {
    "product": lambda z, q: cf.product_of_experts(z, q),
    "lmh": lambda z, q: cf.learned_mixin(z, q, 2.0),
    "lmh with sigmoids": lambda z, q: cf.learned_mixin(z, q, 2.0, sigmoid=True),
    "rubi": cf.rubi,
    "cf-vqa": lambda z, q: cf.cf_vqa(z, q, q, 0.5),
    "prior": cf.subtract_prior,
}


def normalized(x):
    return x / x.sum(-1, keepdims=True)


def distribution(logits, sigmoid):
    logits = np.asarray(logits, float)
    return (
        special.expit(np.stack([logits, -logits], -1)) if sigmoid else special.softmax(logits, -1)
    )


@pytest.mark.parametrize("sigmoid", [False, True])
def test_products_and_quotients_of_distributions(sigmoid):
    p, prior = distribution(Z, sigmoid), distribution(Q, sigmoid)
    joint = cf.product_of_experts(Z, Q, 0.5, sigmoid=sigmoid)
    close(distribution(joint, sigmoid), normalized(p * np.sqrt(prior + 0.05)))
    without = cf.subtract_prior(Z, Q, 0.7, sigmoid=sigmoid)
    close(distribution(without, sigmoid), normalized(p / (prior + 0.02) ** 0.7))
    bias = normalized((prior + 0.1) ** POWER.reshape(2, 3, *[1] * (1 + sigmoid)))
    joint, entropy = cf.learned_mixin(Z, Q, POWER, floor=0.1, sigmoid=sigmoid)
    close(distribution(joint, sigmoid), normalized(p * bias))
    close(entropy, stats.entropy(bias, axis=-1).reshape(2, 3, -1).mean(-1))


def test_rubi_and_cf_vqa():
    close(cf.rubi(Z, Q), Z / (1 + np.exp(-Q)))
    total, direct = special.expit(Z + Q + V), special.expit(0.3 + Q + 0.3)
    calibration = -np.sum(normalized(total) * np.log(normalized(direct)), -1)
    close(cf.cf_vqa(Z, Q, V, 0.3), (np.log(total), np.log(total / direct), calibration), atol=1e-5)
    close(cf.cf_vqa(Z, Q, V, 0.3, 0.5)[1], np.log(total / np.sqrt(direct)), atol=1e-5)


def test_where_the_gradients_go():
    def reached(fn, *args):
        grads = jax.jit(jax.grad(lambda args: jnp.sin(fn(*args)).sum()))(args)
        return [bool(g.any()) for g in grads]

    assert reached(cf.product_of_experts, Z, Q) == [True, False]
    assert reached(lambda *x: cf.learned_mixin(*x)[0], Z, Q, POWER) == [True, False, True]
    assert reached(lambda *x: cf.learned_mixin(*x)[1], Z, Q, POWER) == [False, False, True]
    assert reached(cf.rubi, Z, Q) == [True, True]
    assert reached(lambda *x: cf.cf_vqa(*x)[0], Z, Q, V, 0.3) == [True, True, True, False]
    assert reached(lambda *x: cf.cf_vqa(*x)[2], Z, Q, V, 0.3) == [False, False, False, True]


@pytest.mark.parametrize("name", ALL)
def test_forbidden_answers_nan_and_half_precision(name):
    def total(z, q):
        results = jax.tree.leaves(ALL[name](z, q))
        return sum(jnp.sum(jnp.where(x == -jnp.inf, 0, x)) for x in results), results

    z, q = Z[0].copy(), Q[0].copy()
    z[0, -1] = z[1] = q[0, -1] = q[1] = -np.inf
    z[2, 0] = np.nan
    grads, found = jax.jit(jax.grad(total, (0, 1), has_aux=True))(z, q)
    for x, fewer in zip(found, jax.jit(total)(z[0, :-1], q[0, :-1])[1], strict=True):
        close(x[0, :-1] if fewer.ndim else x[0], fewer)
        assert (x[1] == (-np.inf if fewer.ndim else 0)).all()
    assert np.isnan(found[0][2]).any()
    assert all(np.isfinite(g[0]).all() and not (g[1].any() or g[0, -1]) for g in grads)
    half = jax.eval_shape(ALL[name], Z.astype(jnp.bfloat16), Q)
    assert {x.dtype.name for x in jax.tree.leaves(half)} == {"bfloat16"}
    with pytest.raises(ValueError, match="question_logits has shape"):
        ALL[name](Z, Q[0])
