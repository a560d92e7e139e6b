import functools
import io
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy import stats
from scipy.special import expit, softmax

from cvljax.nn import BAN, ResNet18, UpDn
from cvljax.nn._layers import GRU
from cvljax.nn._resnet import _download
from cvljax.tasks.latent._pixels import pixel_loss
from cvljax.tasks.latent._semisup_model import SemiSupervisedVAE
from cvljax.train import InputError
from tests.helpers import close, normal

# DAQUAR's images of ImageNet's dining table, studio couch, library and microwave.
ROOMS = {1355: 532, 1295: 831, 110: 624, 845: 651}


def test_gru_matches_a_plain_loop():
    gru, x = GRU(2, 3, rngs=nnx.Rngs(0)), normal(0, 4, 2)
    state = np.zeros(3)
    for word in x[:3]:
        new, old = np.split(gru.from_input(word), 3), np.split(gru.from_state(state), 3)
        reset, update = expit(new[0] + old[0]), expit(new[1] + old[1])
        state = update * state + (1 - update) * np.tanh(new[2] + reset * old[2])
    close(gru(x[None], np.arange(4)[None] < 3)[0], state)


@pytest.mark.parametrize("network", [UpDn, functools.partial(BAN, glimpses=2)])
def test_a_vqa_network_ignores_padding(network):
    @jax.jit
    def logits(words, regions):
        model = network(5, 4, 3, embedding=2, hidden=8, rngs=nnx.Rngs(0))
        return model(words, jnp.isfinite(words[..., 0]), regions, jnp.isfinite(regions[..., 0]))

    words, regions = normal(0, 2, 3, 2), normal(1, 2, 4, 3)
    padded = [np.pad(x, ((0, 0), (1, 2), (0, 0)), constant_values=np.nan) for x in (words, regions)]
    expected = logits(words, regions)
    assert np.abs(expected).max() > 1e-3
    close(logits(*padded), expected)


def test_ban_follows_the_equations_of_its_paper():
    model = nnx.jit(lambda: BAN(5, 4, 3, embedding=2, hidden=6, glimpses=2, rngs=nnx.Rngs(0)))()
    words, regions = normal(0, 1, 3, 2), normal(1, 1, 4, 3)
    masks = np.ones((1, 3), bool), np.ones((1, 4), bool)

    def linear(layer, x):
        # The norms start as those of the directions.
        return x @ np.float64(layer.direction[...]) + np.float64(layer.bias[...])

    def relu(layer, x):
        return np.maximum(linear(layer, x), 0)

    x, y = np.float64(nnx.jit(BAN.read)(model, words, masks[0])[0]), regions[0]
    u, v = relu(model.word_key, x), relu(model.region_key, y)
    for p, glimpse in zip(np.float64(model.maps[...]), model.glimpses, strict=True):
        attention = softmax([[p @ (word * region) for region in v] for word in u])
        pairs = zip(relu(glimpse.question, x).T, relu(glimpse.image, y).T, strict=True)
        x = x + linear(glimpse.project, np.array([a @ attention @ b for a, b in pairs]))
    found = nnx.jit(BAN.__call__)(model, words, masks[0], regions, masks[1])
    close(found[0], linear(model.answer, relu(model.joint, x.sum(0))), atol=1e-5)


def test_the_vaes_bound_matches_scipys_densities():
    model = SemiSupervisedVAE(4, 2, style=1, hidden=3, rngs=nnx.Rngs(1))
    x, label, noise = np.float32([1, 0, 1, 1]), np.float32([0, 1]), np.float32([0.7])
    mean, log_std = np.float64(model.encoder(np.concatenate([x, label])))
    style = stats.norm(mean, np.exp(log_std))
    divergence = style.expect(lambda h: style.logpdf(h) - stats.norm.logpdf(h))
    logits = model.decoder(np.concatenate([mean + np.exp(log_std) * noise, label]))
    expected = divergence - stats.bernoulli(expit(logits)).logpmf(x).sum()
    close(model.negative_elbo(x, 1, noise), expected)


def test_the_pretrained_resnet_recognises_rooms(shared):
    archive = zipfile.ZipFile(shared("data/daquar/images.zip"))
    try:
        head = load_file(_download())
    except InputError as error:
        pytest.skip(str(error))
    model = ResNet18.pretrained()
    # The standard 11,689,512, less the classifier.
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == 11_176_512
    pictures = [Image.open(io.BytesIO(archive.read(f"image{i}.jpg"))) for i in ROOMS]
    features = nnx.jit(ResNet18.__call__)(model, np.stack([p.resize((224, 224)) for p in pictures]))
    logits = features.mean((1, 2)) @ head["fc.weight"].T + head["fc.bias"]
    assert logits.argmax(-1).tolist() == list(ROOMS.values())


def test_other_weights_are_refused(tmp_path):
    save_file({"conv1.weight": np.zeros(1, np.float32)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="is not a ResNet-18"):
        ResNet18.pretrained(tmp_path / "other.safetensors")


def test_the_pixel_loss_and_its_gradients_are_the_cross_entropys(style):
    levels = np.random.default_rng(0).integers(0, 7, (3, 4))
    args = normal(0, 3, 4, 2, scale=30), normal(1, 2, 7, scale=5), normal(2, 7)

    def plain(codes, kernel, bias, levels):
        return -jax.nn.log_softmax(codes @ kernel + bias)[np.arange(4), levels].sum()

    def gradients(loss):
        each = jax.vmap(loss, in_axes=(0, None, None, 0))
        return jax.jit(jax.value_and_grad(lambda *a: each(*a, levels) @ np.arange(3.0), (0, 1, 2)))

    close(gradients(pixel_loss)(*args), gradients(plain)(*args), atol=1e-3)
