"""What must not change when an accelerator rounds the inputs of products."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from scipy.special import log_softmax, softmax

from cvljax import Mixture, latent
from cvljax.tasks.latent._bit_model import BitVAE
from cvljax.tasks.latent._pixels import pixel_loss
from cvljax.tasks.latent._signal_model import SignalPlayers
from cvljax.tasks.text._tree_dictionary import _Lookup
from cvljax.tasks.vqa._model import Model
from cvljax.testing import assert_correct_gradients
from tests.helpers import close, normal
from tests.rounding import MANTISSA_BITS, rounded

each_kind = pytest.mark.parametrize("kind", MANTISSA_BITS)


@pytest.mark.parametrize(("kind", "kept"), [("tensorfloat32", 1 + 2**-9), ("bfloat16", 1)])
def test_the_emulation_rounds_default_products_wherever_they_are(kind, kept):
    x, one = np.float32([[1 + 2**-9 + 2**-20]]), np.ones((1, 1), np.float32)

    def products(x):
        return (
            x @ one,
            lax.conv(x[None], one[None], (1,), "VALID")[0],
            lax.map(lambda y: lax.cond(y.sum() > 0, jnp.matmul, jnp.add, y, one), x[None])[0],
            jax.grad(lambda w: jnp.sum((one @ w) * x))(one),
            jnp.matmul(x, one, precision="highest"),
        )

    assert [found.item() for found in rounded(products, kind)(x)] == [kept] * 4 + [x.item()]


@each_kind
def test_a_pixels_probabilities_sum_to_one(kind, style):
    codes, kernel, bias = normal(0, 8, 5, scale=4), normal(1, 5, 256), normal(2, 256)

    def log_probs(codes):
        def one(code, level):
            return -pixel_loss(code[None], kernel, bias, level[None])

        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(codes, jnp.arange(256))

    found = rounded(log_probs, kind)(codes)
    close(np.exp(found).sum(1), np.ones(8), atol=2e-5)
    close(found, log_softmax(np.float64(codes) @ kernel + bias, 1), atol=2e-5)


@each_kind
def test_the_pixel_losses_gradients(kind):
    codes, kernel, bias = normal(0, 8, 5, scale=4), normal(1, 5, 256), normal(2, 256)
    error = softmax(np.float64(codes) @ kernel + bias, 1) - np.eye(8, 256)
    found = rounded(jax.grad(pixel_loss, (0, 1, 2)), kind)(codes, kernel, bias, np.arange(8))
    close(found, (error @ kernel.T, codes.T @ error, error.sum(0)), atol=5e-5)


@each_kind
def test_a_reconstruction_is_the_mean_level(kind):
    model = BitVAE(1, 2, hidden=2, rngs=nnx.Rngs(0))
    model.levels.kernel[...] = jnp.zeros((5, 256))
    model.levels.bias[...] = jnp.where(jnp.arange(256) < 253, -1e3, 0)
    found = rounded(model.reconstruct, kind)(np.ones((1, 1), np.float32))
    close(found, [[254 / 255]], rtol=1e-6)


@each_kind
def test_words_with_close_vectors_keep_their_ranks(kind):
    lookup = _Lookup(1, 2, 20, nnx.Rngs(0))
    angles = 0.5 + 1e-4 * np.arange(20)
    lookup.targets[...] = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], 1), np.float32)
    guess = np.tile(np.float32([1, 0]), (20, 1))
    found = rounded(lambda x: lookup.ranking(x, jnp.arange(20))["accuracy_at_10"], kind)(guess)
    close(found, [100] * 10 + [0] * 10)


@each_kind
def test_a_symbols_gradient_is_that_of_a_lookup(kind):
    model = SignalPlayers(2, 3, embedding=4, rngs=nnx.Rngs(0))
    embedded, (graph, state) = normal(0, 5, 4), nnx.split(model)

    def by_product(state):
        return nnx.merge(graph, state).guess(embedded, jnp.eye(3)[1])[0]

    def by_index(state):
        return jax.nn.log_softmax(embedded @ state["meanings"][...][1])[0]

    found, expected = (rounded(jax.grad(fn), kind)(state) for fn in (by_product, by_index))
    close(found["meanings"][...], expected["meanings"][...])


@each_kind
def test_a_latent_set_of_regions_is_their_sum(kind):
    network = types.SimpleNamespace(classify=lambda question, seen, keys: seen)
    model, regions = types.SimpleNamespace(network=network, sigmoid=False), normal(0, 1, 3, 4)
    chosen = Mixture(np.ones((1, 1)), np.int32([[[1, 0, 1]]]), None, np.ones(1, bool))
    found = rounded(lambda x: Model._marginalize(model, chosen, x[:, 0], x, None), kind)(regions)
    close(found, log_softmax(regions[:, 0] + regions[:, 2], 1))


def rounding_unless_told(fn):
    """A user's function as a TPU would run it, under whatever default its caller has set."""
    return lambda *args: rounded(fn, "bfloat16", jax.config.jax_default_matmul_precision)(*args)


def test_the_diagnosis_does_not_take_rounding_for_bias():
    # Dense shares this product between the outcomes, and its reference does not.
    decode = rounding_unless_told(lambda w, x, z: jnp.sin((x * w) @ normal(0, 3, 3) + z).sum())
    model = lambda w, x: x, decode, normal(1, 3), normal(2, 1, 3)
    with jax.default_matmul_precision(None):
        (found,) = latent.diagnose(*model, ["dense"], key=jax.random.key(0), samples=4)
    assert found.biased is False


def test_the_check_of_gradients_allows_for_a_model_that_casts_to_float32():
    model = rounding_unless_told(lambda x: x.astype(np.float32) @ normal(0, 3, 3))
    with jax.default_matmul_precision(None):
        assert_correct_gradients(model, normal(1, 3), step=1e-3, rtol=1e-2)
