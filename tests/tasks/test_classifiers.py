import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from cvljax.data.text import binary_tree, sentence_spans
from cvljax.tasks.image._batch_norm import BatchMoments, BatchNorm
from cvljax.tasks.image._classifiers import Classifier, _halve, _larger
from cvljax.tasks.image._convolution import keeping_size
from cvljax.tasks.text._binary_tree_lstm import BinaryTreeLSTM
from tests.helpers import SHARED, SPLIT, close, normal, on_four_devices

SMALLER_STEM = (7 * 7 - 3 * 3) * 3 * 64
VGG_HEAD = 25_089 * 4096 + 4097 * 4096 + 4097 * 1000


@pytest.mark.parametrize(
    ("network", "count"),
    [
        # torchvision's counts, with the stem and the head that CIFAR gets in place of ImageNet's.
        ("vgg-19", 143_678_248 - VGG_HEAD + 513 * 10),
        ("resnet-18", 11_689_512 - SMALLER_STEM - 513 * 990),
        pytest.param("resnet-101", 44_549_160 - SMALLER_STEM - 2049 * 990, marks=pytest.mark.wide),
        pytest.param(
            "densenet-121", 7_978_856 - SMALLER_STEM - 128 - 1025 * 990, marks=pytest.mark.wide
        ),
    ],
)
def test_the_networks_have_the_standard_sizes(network, count):
    def build():
        model = Classifier(network, 10, rngs=nnx.Rngs(0))
        return nnx.state(model, nnx.Param), model(jnp.zeros((2, 32, 32, 3)))

    params, logits = jax.eval_shape(build)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    assert logits.shape == (2, 10)


def test_pooling_is_flaxs():
    x = normal(0, 2, 5, 6, 3)
    close(_halve(x, _larger), nnx.max_pool(x, (2, 2), (2, 2)))
    close(_halve(x, jnp.add) / 4, nnx.avg_pool(x, (2, 2), (2, 2)))


def test_batch_statistics_are_those_of_all_the_real_rows():
    x, real = 3 + normal(0, 8, 2, 2, 3), np.arange(8) < 5

    def apply(x, real):
        layer, moments = BatchNorm(3), BatchMoments(real, "d")
        return layer(x, moments), layer(x + 1, moments.frozen), layer.mean[...]

    first, again, mean = jax.jit(on_four_devices(apply, SPLIT, (SPLIT, SPLIT, SHARED)))(x, real)
    centre, spread = x[:5].mean((0, 1, 2)), np.sqrt(x[:5].var((0, 1, 2)) + 1e-5)
    close((first, again), ((x - centre) / spread, (x + 1 - centre) / spread), atol=1e-5)
    close(mean, 0.1 * centre)


def test_binary_trees_hold_the_given_spans_and_are_otherwise_balanced():
    assert binary_tree(1) == []
    assert sentence_spans(["a", ".", "b", "c", "!"]) == [(0, 2), (2, 5)]
    assert binary_tree(4) == [(0, 1, 2), (2, 3, 4), (0, 2, 4)]
    assert binary_tree(4, [(1, 2), (1, 4), (0, 4)]) == [(1, 2, 3), (1, 3, 4), (0, 1, 4)]
    for length in range(2, 40):
        made = {(word, word + 1) for word in range(length)}
        for start, middle, stop in binary_tree(length):
            made.remove((start, middle))
            made.remove((middle, stop))
            made.add((start, stop))
        assert made == {(0, length)}


def test_long_padding_leaves_the_tree_lstms_gradient_finite():
    layer, merges = BinaryTreeLSTM(3, 4, rngs=nnx.Rngs(0)), np.full((1, 400, 2), -1)
    layer.join.bias[...], merges[0, 0] = jnp.ones(20), (0, 1)
    grads = nnx.jit(nnx.grad(lambda layer: layer(normal(0, 1, 400, 3), merges)[0].sum()))(layer)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(grads))


def test_the_binary_tree_lstm_is_the_recursive_one():
    layer, x = BinaryTreeLSTM(3, 4, rngs=nnx.Rngs(0)), normal(0, 3, 5, 3)
    trees = [binary_tree(5, [(1, 3), (1, 4)]), binary_tree(3), binary_tree(1)]
    merges = np.array([[m[:2] for m in tree] + [(-1, -1)] * (5 - len(tree)) for tree in trees])
    roots, _, phrases = nnx.jit(lambda layer: layer(x, merges))(layer)

    def linear(part, x):
        return x @ np.asarray(part.kernel[...]) + np.asarray(part.bias[...])

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def encode(row, start, stop):
        if stop - start == 1:
            memory, gate = np.split(linear(layer.leaf, x[row, start]), 2)
            return sigmoid(gate) * np.tanh(memory), memory
        (middle,) = [m for a, m, b in trees[row] if (a, b) == (start, stop)]
        left, right = encode(row, start, middle), encode(row, middle, stop)
        into, out, new, *forget = np.split(linear(layer.join, np.append(left[0], right[0])), 5)
        kept = sigmoid(forget[0] + 1) * left[1] + sigmoid(forget[1] + 1) * right[1]
        memory = sigmoid(into) * np.tanh(new) + kept
        return sigmoid(out) * np.tanh(memory), memory

    close(roots, np.stack([encode(i, 0, n)[0] for i, n in enumerate((5, 3, 1))]), atol=1e-5)
    close(phrases[0, :4], np.stack([encode(0, a, b)[0] for a, _, b in trees[0]]), atol=1e-5)


@pytest.mark.parametrize("size", [1, 3])
def test_the_convolutions_gradients_are_jaxs_own(size):
    def gradients(convolve):
        def total(x, kernel):
            y = convolve(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            return jnp.sin(y).sum()

        return jax.jit(jax.grad(total, (0, 1)))(normal(0, 2, 4, 5, 3), normal(1, size, size, 3, 2))

    close(gradients(keeping_size), gradients(jax.lax.conv_general_dilated), atol=1e-4)
