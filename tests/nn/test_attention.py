import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from cvljax.nn import StructuredAttention, sparse_attention
from cvljax.structures import DependencyTree, Matching
from cvljax.testing import assert_correct_gradients, assert_on_simplex
from tests.helpers import close, normal

X = normal(0, 2, 5, 8, scale=2)
MASK = np.float32(np.arange(5) < np.array([5, 3])[:, None])[:, None, None]


def multi_head(**options):
    return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("options", [{}, {"dropout_rate": 0.4, "broadcast_dropout": False}])
def test_at_alpha_one_it_is_flaxs_own(options):
    ours = multi_head(attention_fn=functools.partial(sparse_attention, alpha=1.0), **options)
    call = {"mask": MASK, "deterministic": False}
    expected = multi_head(**options)(X, **call, rngs=nnx.Rngs(1))
    close(ours(X, **call, rngs=nnx.Rngs(1)), expected, atol=1e-5)


def test_grouped_heads_a_bias_and_a_causal_mask_match_jaxs_own():
    query, (key, value), bias = (
        normal(0, 1, 5, 4, 3),
        normal(1, 2, 1, 5, 2, 3),
        normal(2, 1, 4, 5, 5),
    )
    found = sparse_attention(query, key, value, bias, alpha=1, is_causal=True)
    close(found, jax.nn.dot_product_attention(query, key, value, bias, is_causal=True), atol=1e-5)


def test_each_head_has_its_own_sparsity_in_nnx_and_linen():
    attend = functools.partial(sparse_attention, alpha=np.float32([1, 2]))
    (first := multi_head(attention_fn=attend))(X, mask=MASK, sow_weights=True)
    second = linen.MultiHeadDotProductAttention(2, attention_fn=attend)
    sown = second.init_with_output(jax.random.key(0), X, mask=MASK, sow_weights=True, mutable=True)
    for found in (nnx.state(first, nnx.Intermediate), sown[1]["intermediates"]):
        (weights,) = jax.tree.leaves(found)
        assert_on_simplex(weights, where=MASK)
        assert (weights[0, 0] > 0).all()
        assert (weights[0, 1] == 0).mean() > 0.3


def test_gradients_reach_alpha_and_a_query_with_no_key_is_harmless():
    mask = np.tri(4, k=-1)

    def attend(x, alpha):
        return sparse_attention(*x, mask=mask, alpha=alpha)

    assert_correct_gradients(attend, normal(0, 3, 4, 2, 3), np.float32([1.3, 1.8]))
    assert not attend(normal(0, 3, 4, 2, 3), 2)[0].any()


@pytest.mark.parametrize(
    "inference", ["marginals", pytest.param("sparsemap", marks=pytest.mark.wide)]
)
def test_each_word_attends_to_its_head_and_padding_changes_nothing(inference):
    tree = DependencyTree(single_root=True)
    layer = StructuredAttention(8, 4, structure=tree, inference=inference, rngs=nnx.Rngs(0))
    real = MASK[:, 0, 0] > 0
    found = layer(np.where(real[..., None], X, np.nan), lengths=real.sum(1))
    assert found.exact.all()
    assert_on_simplex(found.weights, where=real[:, None] & real[..., None], atol=1e-4)
    close(jnp.trace(found.weights, axis1=1, axis2=2), [1, 1], atol=1e-4)
    close(found.values[1, :3], layer(X[1, :3]).values, atol=1e-3)
    assert not found.values[1, 3:].any()


@pytest.mark.wide
def test_a_matching_uses_each_position_of_the_memory_at_most_once():
    layer = StructuredAttention(8, 4, structure=Matching(), rngs=nnx.Rngs(0))
    weights = layer(X[:, :3], X[::-1], lengths=(np.array([3, 2]), np.array([5, 2]))).weights
    close(weights.sum(2), [[1, 1, 1], [1, 1, 0]], atol=1e-4)
    close(weights[1].sum(0), [1, 1, 0, 0, 0], atol=1e-4)
    assert_correct_gradients(lambda layer, x: layer(x[:3], x).values, layer, X[0] / 3)
