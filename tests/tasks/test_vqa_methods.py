"""The vqa task's networks and baselines, against their formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

from cvljax import sparsemax
from cvljax.tasks import VQA
from cvljax.tasks._optimizer import learning_rate
from cvljax.tasks.vqa._expert import Expert
from cvljax.tasks.vqa._model import Answered
from cvljax.train import InputError
from cvljax.train._batches import Layout, load, make_batch
from cvljax.train._steps import Stepper, make_mesh
from tests.helpers import close, normal

TINY = {"hidden": 8, "fusion": 6, "embedding": 4, "region_width": 5, "examples": 40}


def model_and_batch(**settings):
    task = VQA(**TINY, **settings)
    data = task.load(None, None)
    batch = data.splits["train"][np.arange(3)]
    batch["region_mask"][0, 3:] = False
    return nnx.jit(lambda: task.build(data.info, nnx.Rngs(0)))(), batch


@pytest.mark.wide
@pytest.mark.parametrize("settings", [{}, {"answer_loss": "sigmoid", "model": "pythia"}])
def test_a_latent_region_is_summed_out_exactly(settings):
    model, batch = model_and_batch(attention="latent-region", **settings)
    squash = jax.nn.sigmoid if settings else jax.nn.softmax

    @nnx.jit
    def both(model):
        inputs = model.encode(batch)
        question, (regions, keys, real) = inputs["question"][0], inputs["image"]
        probs = sparsemax(model.network.attend(question, keys), where=real)
        each = jax.vmap(lambda v: squash(model.network.classify(question, v)), 1, 1)(regions)
        return squash(model(inputs).logits), jnp.einsum("br,bra->ba", probs, each)

    close(*both(model), atol=1e-5)


def test_a_latent_set_keeps_to_its_budget_and_skips_padding():
    model, batch = model_and_batch(attention="latent-set", budget=2)
    seen = nnx.jit(lambda model: model(model.encode(batch)))(model)
    close(jnp.exp(seen.logits).sum(1), np.ones(3))
    assert not seen.regions[0, 3:].any()
    assert seen.regions.sum(1).max() <= 2 + 1e-5
    assert seen.calls.min() > 1


def test_mixing_the_keys_is_the_same_as_mixing_the_regions():
    model, batch = model_and_batch(model="pythia")
    other = {**batch, "regions": batch["regions"][::-1]}
    mixed = {**batch, "regions": 0.3 * batch["regions"] + 0.7 * other["regions"]}

    @nnx.jit
    def both(model):
        ours, theirs, whole = (model.encode(x, words=True) for x in (batch, other, mixed))
        image = [
            0.3 * a + 0.7 * b for a, b in zip(ours["image"][:2], theirs["image"], strict=False)
        ]
        found = model({**ours, "image": (*image, batch["region_mask"])}).logits
        return found, model.network(*whole["question"], whole["image"][0], batch["region_mask"])

    close(*both(model), atol=1e-5)


def test_the_experts_losses_and_where_their_gradients_go():
    expert, answer = Expert(4, 2, 3, False, nnx.Rngs(0)), np.array([0, 2])
    seen = Answered(normal(0, 2, 3), None, None, normal(1, 2, 4), normal(2, 2, 2), None)

    def loss(logits):
        return -jax.nn.log_softmax(logits)[np.arange(2), answer]

    def entropy(logits):
        return stats.entropy(special.softmax(logits, 1), axis=1)

    def question_gradient(fn):
        return jax.grad(lambda q: fn(seen._replace(question=q)).sum())(seen.question)

    alone = expert.head(seen.question)
    bias = np.log(special.softmax(alone, 1) + 0.05)
    close(expert.product(seen, loss, 0.5), loss(seen.logits + 0.5 * bias) + loss(alone))
    assert not question_gradient(lambda x: expert.product(x, loss, 0.5)).any()
    bias *= special.softplus(expert.gate(np.hstack([seen.question, seen.image])))
    close(
        expert.learned_mixin(seen, loss, 2),
        loss(seen.logits + bias) + loss(alone) + 2 * entropy(bias),
    )
    binary = Expert(4, 2, 3, True, nnx.Rngs(0))
    odds = np.log((special.expit(alone) + 0.05) / (special.expit(-alone) + 0.05))
    odds *= special.softplus(expert.gate(np.hstack([seen.question, seen.image])))
    penalty = stats.bernoulli.entropy(special.expit(odds)).mean(1)
    close(binary.learned_mixin(seen, lambda logits: 0, 2), 2 * penalty)
    gained = entropy(alone) - entropy(seen.logits)
    close(expert.adversary(seen, loss, 3, 2), loss(seen.logits) + loss(alone) - 2 * gained)
    plain = question_gradient(lambda x: loss(expert.head(x.question)))
    close(question_gradient(lambda x: expert.adversary(x, loss, 3, 0)), -3 * plain)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "lmh", "answer_loss": "sigmoid"},
        {"method": "q-adv", "attention": "sparsemax"},
        {"method": "posterior", "model": "question-only"},
        {"method": "randimg", "attention": "latent-set"},
    ],
    ids=lambda settings: settings["method"],
)
def test_other_pairings_give_one_loss_per_row(settings):
    task = VQA(**TINY, **settings)
    data, key = load(task, None), jax.random.key(0)
    stepper, batch = (
        Stepper(task, data.info, make_mesh(1)),
        make_batch(data.splits["train"], np.arange(4), Layout(4)),
    )
    state = jax.eval_shape(stepper._first_state, key, {})
    gradients, totals, *_ = jax.eval_shape(stepper.gradients, state, key, batch)
    assert {"loss", "accuracy", "loss_variance"} <= set(totals)
    assert ("expert" in gradients) == (task.method in ("lmh", "q-adv"))


def test_pythias_published_schedule():
    task = VQA.from_preset("paper-pythia")
    rates = [learning_rate(task, step) for step in (0, 1000, 14_999, 15_000, 21_500)]
    close(rates, [0.002, 0.01, 0.01, 0.001, 1e-6], atol=0)


def test_smaller_fractions_are_parts_of_larger_ones_with_the_same_test_split():
    loaded = [VQA(examples=400, fraction=share).load(None, None).splits for share in (0.1, 0.5, 1)]
    assert [len(splits["train"]) for splits in loaded] == [40, 200, 400]
    for small, large in itertools.pairwise(loaded):
        assert all(question in large["train"].questions for question in small["train"].questions)
        assert small["test"].questions == large["test"].questions


def test_the_audit_flags_a_model_that_sees_no_image():
    task = VQA(**{**TINY, "examples": 400}, method="erm", model="question-only")
    data = task.load(None, None)
    (rows,) = task.tables(task.build(data.info, nnx.Rngs(0)), data.splits).values()
    assert [(row["new image"], row["shortcut"]) for row in rows] == [(100, "yes")] * 3


def test_embeddings_start_from_word_vectors(tmp_path):
    (tmp_path / "vectors.txt").write_text("the 1 2 3\ncube 4 5 6\nunused 0 0 0\n")
    task = VQA(**TINY, method="erm", glove=tmp_path / "vectors.txt")
    data = load(task, None)
    stepper = Stepper(task, data.info, make_mesh(1))
    table = stepper.model(stepper.initial_state(0, data.initial).weights).network.embed.embedding[
        ...
    ]
    assert table[data.info["words"].index("cube")].tolist() == [4, 5, 6]
    assert np.isfinite(table).all()
    assert "2 of" in data.notes[0]
    with pytest.raises(InputError, match="has embed of shape"):
        stepper.initial_state(0, {"embed": table})
