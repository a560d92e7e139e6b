"""Layers that pick their algorithm by the platform that is compiled for."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export, lax

from cvljax import counterfactual as cf
from cvljax import nn
from cvljax.nn import _sparse_attention, sparse_attention
from cvljax.tasks.image._task import METHODS, ImageClassification
from cvljax.tasks.latent._pixels import pixel_loss
from tests.helpers import close


def program(fn, platform, *shapes):
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_only_a_cpu_takes_one_image_at_a_time(platform):
    def loss(codes, kernel):
        return jax.vmap(lambda x: pixel_loss(x, kernel, kernel[0], np.arange(4)))(codes).sum()

    text = program(jax.grad(loss), platform, (3, 4, 2), (2, 7))
    assert ("stablehlo.while" in text) == (platform == "cpu")


@pytest.mark.parametrize(("platform", "copies"), [("cpu", 3), ("cuda", 1)])
def test_only_a_cpu_writes_out_the_ascent(platform, copies):
    objective = METHODS["counterfactual"].make(ImageClassification(search_steps=3))
    loss = cf.make_loss(
        lambda w, x: {"image": x}, lambda w, x, _: jnp.sin(x["image"]).sum(1), objective
    )
    text = program(lambda x: loss(x, cf.init_state(), jax.random.key(0), x)[0], platform, (2, 3))
    # The cosine is in the ascent's gradient alone, and the step may be a function of its own.
    step = next(each for each in text.split("func.func") if "stablehlo.cosine" in each)
    calls = re.findall("call " + re.search(r"@[\w.]+", step)[0] + r"\(", text)
    assert max(len(calls), step.count("stablehlo.cosine")) == copies


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_only_a_cpu_splits_attention_of_a_middling_length(platform):
    shape = export.symbolic_shape("3, batch, 512, 2, 8")
    text = program(lambda x: sparse_attention(*x, alpha=1), platform, shape)
    assert ("x512x512xf32" in text) == (platform == "cuda")


def test_a_cpu_keeps_no_scores_for_the_accelerators_gradient():
    attend = jax.jit(lambda x: sparse_attention(*x, alpha=1))
    kept = jax.eval_shape(lambda x: jax.vjp(attend, x)[1], jnp.zeros((3, 1024, 2, 8)))
    largest = max(x.size for x in jax.tree.leaves(kept))
    assert (largest < 1024**2) == (jax.default_backend() == "cpu")


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_drops_the_same_weights_on_every_platform(monkeypatch, broadcast):
    monkeypatch.setattr(_sparse_attention, "block_rows", lambda shape, cpu: 5 if cpu else 99)
    # Equal scores and one-hot values make the output the mask.
    zeros, values = np.zeros((2, 16, 3, 1)), np.broadcast_to(np.eye(16)[:, None], (2, 16, 3, 16))
    options = {"dropout_rate": 0.25, "broadcast_dropout": broadcast, "alpha": 1}
    # A causal block draws for fewer keys.
    options["is_causal"] = not broadcast

    def kept(branch):
        monkeypatch.setattr(lax, "platform_dependent", lambda *args, **ways: ways[branch](*args))
        attend = jax.jit(lambda k: sparse_attention(zeros, zeros, values, dropout_rng=k, **options))
        return np.asarray(attend(jax.random.key(0))).swapaxes(1, 2).reshape(6, 16, 16) > 0

    masks = kept("cpu")
    np.testing.assert_array_equal(masks, kept("default"))
    close(masks[:, np.tri(16, dtype=bool)].mean(), 0.75, atol=0.1)
    assert len(np.unique(masks, axis=0)) == (1 if broadcast else 6)
    assert len(np.unique(masks[0, 8:, :8], axis=0)) > 4


def test_the_layers_results_can_be_serialised():
    experts = nn.SparseExperts(3, 4, 2, rngs=nnx.Rngs(0))
    others = [
        kind(*[0.0] * len(kind._fields)) for kind in (nn.Attended, nn.TreeEncoding, nn.TreeStates)
    ]
    x = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 3"), np.float32)
    exported = export.export(jax.jit(lambda x: (experts(x, has_aux=True), others)))(x)
    assert export.deserialize(exported.serialize()).out_tree == exported.out_tree
