import base64
import dataclasses
import functools
import io
import itertools
import json
import re

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from scipy.special import entr, log_softmax, logsumexp, softmax

import cvljax
from cvljax import latent, train
from cvljax.cli._main import _applicable, main
from cvljax.tasks import BitVectorVAE, SemisupVAE, SignalGame
from cvljax.tasks.latent._bit_model import BitVAE
from cvljax.tasks.latent._semisup_vae import _unlabelled
from cvljax.train._batches import Layout, load, make_batch
from cvljax.train._steps import Stepper, make_mesh
from tests.files import write_mnist
from tests.helpers import close, normal

KEY = jax.random.key(0)


def on_rows(count, fn):
    """Call `fn(step)` as the trainer would on one device."""
    keys, where = jax.random.split(KEY, count), np.ones(count, bool)
    return jax.jit(lambda: fn(train.Step(0, KEY, keys, where, (), None)))()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        pytest.param(kind, method, marks=() if method == "nvil" else pytest.mark.wide)
        for kind in (SignalGame, SemisupVAE, BitVectorVAE)
        for method in latent.METHODS
    ],
)
def test_every_task_takes_every_estimator(kind, method):
    settings = {SemisupVAE: {"examples": 60, "warm_steps": 0}, BitVectorVAE: {"examples": 60}}
    task = kind.from_preset("quick", method=method, **settings.get(kind, {}))
    data = load(task, None)
    stepper = Stepper(task, data.info, make_mesh(1))
    state, batch = (
        stepper.initial_state(0),
        make_batch(data.splits["train"], np.arange(4), Layout(4)),
    )
    grads, totals, _, carried = jax.device_get(jax.jit(stepper.gradients)(state, KEY, batch))
    assert all(0 < np.abs(grad).max() < np.inf for grad in jax.tree.leaves(grads))
    chex.assert_trees_all_equal_shapes_and_dtypes(carried, state.task)
    assert getattr(carried, "steps", 1) == 1

    calls, outcomes = np.divide(*totals["decoder_calls"]), 10 if kind is SemisupVAE else 16
    if "sparse" in method:
        assert 1 < calls <= (task.k if method == "k-sparsemax" else outcomes)
    else:
        assert calls == {"dense": outcomes, "sfe-plus": 2, "sum-and-sample": 2}.get(method, 1)
    assert ("certified" in totals) == ("sparse" in method)


@pytest.mark.parametrize("method", ["sparsemax", "dense"])
def test_the_vaes_unlabelled_term_is_the_sum_over_all_digits(method):
    task = SemisupVAE(method=method, hidden=8)
    x, noise = np.float32(normal(0, 5, 6) > 0), normal(1, 5, 8)

    def compute(step):
        model = task.build({"pixels": 6}, nnx.Rngs(0))
        each = jax.vmap(lambda z: model.negative_elbo(x, z.repeat(5), noise), out_axes=1)
        return _unlabelled(task, model, x, noise, step)[0], model.classifier(x), each(np.arange(10))

    found, scores, losses = on_rows(5, compute)
    probs = softmax(scores, -1) if method == "dense" else np.asarray(cvljax.sparsemax(scores))
    close(found.loss, np.sum(probs * losses - entr(probs), -1) + np.log(10))
    close(found.calls, (probs > 0).sum(-1))


@pytest.mark.wide
def test_the_vae_trains_on_idx_files_after_a_warm_start(tmp_path):
    write_mnist(tmp_path / "data", 120)
    flags = f"--data {tmp_path}/data --out {tmp_path}/run --log-every 20 --devices 1".split()
    assert main(["train", "semisup-vae", "--preset", "quick", *flags]) == 0
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    warm, first, second = (row for row in rows if row["split"] == "train")
    assert not {"decoder_calls", "support_median"} & set(warm)
    assert 1 <= first["support_p10"] <= first["decoder_calls"] <= first["support_p90"] <= 10
    assert warm["loss"] < second["loss"] < first["loss"]
    page = (tmp_path / "run/report.html").read_text()
    for title in ("support: median", "certified", "against decoder calls", "against wall time"):
        assert title in page
    (png,) = re.findall(r"data:image/png;base64,([^\"]*)", page)
    assert Image.open(io.BytesIO(base64.b64decode(png))).size == (12 * 4, 2 * 4)


@pytest.mark.parametrize("method", ["k-sparsemax", pytest.param("gumbel", marks=pytest.mark.wide)])
def test_the_bit_vaes_figures_match_enumeration(method):
    task = BitVectorVAE(method=method, bits=4, hidden=8, samples=3000, k=3)
    images = np.random.default_rng(0).integers(0, 256, (3, 6), np.uint8)
    every = np.float32(list(itertools.product([0, 1], repeat=4)))

    def compute(step):
        model, batch = task.build({"pixels": 6}, nnx.Rngs(0)), {"image": images}
        logits = model.levels(model.decoder(every).reshape(16, 6, 5))
        held_out = task.evaluate(model, batch, step).metrics
        scores = model.encoder(np.float32(images / 255))
        return (
            logits,
            scores,
            task.assess(model, batch, step),
            held_out["rate"],
            held_out["distortion"],
        )

    logits, scores, assessed, rate, distortion = on_rows(3, compute)
    log_p = log_softmax(np.float64(logits), -1)[:, np.arange(6), images].sum(-1).T
    exact = logsumexp(log_p, -1) - 4 * np.log(2)
    close(-assessed["bits_per_dim"] * 6 * np.log(2), exact, atol=0.06)
    if method == "k-sparsemax":
        totals = np.asarray(scores) @ every.T
        q = np.asarray(cvljax.sparsemax(totals, where=totals >= np.sort(totals)[:, -3:-2]))
        close(
            (rate, distortion), (4 * np.log(2) - entr(q).sum(-1), -(q * log_p).sum(-1)), atol=1e-4
        )


def test_the_score_penalty_fades_and_stays_out_of_validation():
    images = {"image": np.random.default_rng(0).integers(0, 256, (3, 6), np.uint8)}
    plain = BitVectorVAE(method="dense", bits=2, hidden=8, steps=100)
    slow = dataclasses.replace(plain, score_penalty=0.5)

    def compute(step):
        model = plain.build({"pixels": 6}, nnx.Rngs(0))

        def added(name, number):
            at = dataclasses.replace(step, number=number)
            more, less = (getattr(task, name)(model, images, at).loss for task in (slow, plain))
            return more - less

        squares = (model.encoder(np.float32(images["image"] / 255)) ** 2).sum(1)
        return squares, [added("loss", n) for n in (0, 40, 90)], added("evaluate", 0)

    squares, training, held_out = on_rows(3, compute)
    close(
        (training, held_out), ([0.5 * squares, 0.25 * squares, 0 * squares], 0 * squares), atol=1e-4
    )


def test_methods_that_do_not_apply_are_refused_or_left_out(tmp_path, capsys):
    assert main(["train", "bit-vae", "--method", "dense", "--out", str(tmp_path / "run")]) == 2
    assert "These do: k-sparsemax" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    kept = _applicable([BitVectorVAE(method=method, budget=4) for method in latent.METHODS], None)
    assert {task.method for task in kept} == set(latent.METHODS) - {"dense", "sparsemax"}
    assert "Leaving out dense" in capsys.readouterr().err


@pytest.mark.wide
def test_the_players_learn_and_a_collapse_is_reported(tmp_path, capsys):
    task = SignalGame.from_preset("quick", steps=400, learning_rate=0.05, eval_every=100)
    result = train.fit(task, tmp_path, devices=1)
    assert result["metrics"]["test"]["accuracy"] > 60
    assert not result["warnings"]
    rows = [{"split": "train", "step": step, "one_outcome": 99.5} for step in (100, 101)]
    assert "collapsed early: by step 100 of 400" in task.review(rows)[0]
    assert not task.review(rows[1:])
    assert not SignalGame(method="k-sparsemax", k=1).review(rows)
    assert not SemisupVAE().review(rows)


def test_reconstructions_keep_to_the_budget():
    @functools.partial(jax.jit, static_argnums=1)
    def picture(scores, budget):
        model = BitVAE(4, 3, hidden=8, rngs=nnx.Rngs(0))
        model.encoder = lambda x: scores
        return model.reconstruct(np.zeros(4, np.float32), budget)

    close(picture(np.float32([1, 3, 2]), 1), picture(np.float32([-1, 3, -2]), None))


def test_the_published_sender_has_the_published_shape():
    model = nnx.eval_shape(
        lambda: SignalGame.from_preset("paper").build({"features": 4096}, nnx.Rngs(0))
    )
    sizes = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model)))
    assert sizes == 2 * 4096 * 256 + 2 * 512 + 2 * 256 * 256
