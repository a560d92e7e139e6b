"""The vqa task's networks and baselines, against their formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

from cvljax import counterfactual as cf
from cvljax import sparsemax, train
from cvljax.tasks import VQA
from cvljax.tasks._optimizer import learning_rate
from cvljax.tasks.vqa._expert import CFVQA, Expert, RUBi
from cvljax.tasks.vqa._model import Answered, Model
from cvljax.tasks.vqa._prior import predictor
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
    gate = expert.gate(np.hstack([seen.question, seen.image]))
    bias = np.log(special.softmax(alone, 1) + 0.05) * 0.5 * special.expit(gate)
    close(expert.learned_mixin(seen, loss, 0, 0.5), loss(seen.logits + bias) + loss(alone))
    binary = Expert(4, 2, 3, True, nnx.Rngs(0))
    odds = np.log((special.expit(alone) + 0.05) / (special.expit(-alone) + 0.05))
    odds *= special.softplus(expert.gate(np.hstack([seen.question, seen.image])))
    penalty = stats.bernoulli.entropy(special.expit(odds)).mean(1)
    close(binary.learned_mixin(seen, lambda logits: 0, 2), 2 * penalty)
    gained = entropy(alone) - entropy(seen.logits)
    close(expert.adversary(seen, loss, 3, 2), loss(seen.logits) + loss(alone) - 2 * gained)
    plain = question_gradient(lambda x: loss(expert.head(x.question)))
    close(question_gradient(lambda x: expert.adversary(x, loss, 3, 0)), -3 * plain)

    rubi = RUBi(4, 3, nnx.Rngs(0))
    mask = rubi.question.head(seen.question)
    own = loss(rubi.question.classify(mask))
    close(rubi.loss(seen, loss, 2), loss(seen.logits * special.expit(mask)) + 2 * own)
    assert not question_gradient(lambda x: rubi.loss(x, loss, 2)).any()
    both = CFVQA(4, 2, 3, 1.0, nnx.Rngs(0))
    question, image = both.question.head(seen.question), both.image.head(seen.image)
    total, direct = special.log_expit(seen.logits + question + image), special.log_expit(question)
    own = loss(both.question.classify(question)) + loss(both.image.classify(image))
    own -= np.sum(special.softmax(total, 1) * special.log_softmax(direct, 1), 1)
    close((both.loss(seen, loss), both.debiased(seen)), (loss(total) + own, total - direct))
    assert not question_gradient(lambda x: both.loss(x, loss)).any()


def test_cf_vqa_predicts_without_the_direct_effect():
    model, batch = model_and_batch(method="cf-vqa")

    @nnx.jit
    def both(model):
        inputs = model.encode(batch)
        return model(inputs).logits, model.expert.debiased(Model.__call__(model, inputs))

    close(*both(model))


@pytest.mark.parametrize("answer_loss", ["softmax", "sigmoid"])
def test_the_prior_is_the_mean_prediction_over_the_training_images(answer_loss):
    task = VQA(**TINY, answer_loss=answer_loss, subtract_prior=0.7)
    data, sigmoid = task.load(None, None), answer_loss == "sigmoid"
    model, batch = model_and_batch(answer_loss=answer_loss)
    images, rows = data.splits["train"][np.arange(40)], np.arange(120)
    pairs = {name: x[rows % 40] for name, x in images.items()} | {
        "tokens": batch["tokens"][rows // 40]
    }
    logits = nnx.jit(lambda model, batch: model(model.encode(batch)).logits)
    each = np.reshape(logits(model, pairs), (3, 40, -1))
    prior = (special.expit(each) if sigmoid else special.softmax(each, -1)).mean(1)
    offsets = np.log(prior + 0.02) - (np.log(1.02 - prior) if sigmoid else 0)
    found = logits(predictor(task, model, data.splits["test"]), batch)
    close(found, logits(model, batch) - 0.7 * offsets, atol=1e-5)


def test_settings_that_cannot_work_are_refused():
    for message, settings in {
        "changes no training": {"subtract_prior": 0.5},
        "sees no image": {"subtract_prior": 0.5, "blind": True, "method": "erm"},
        "answer-loss softmax": {"method": "cf-vqa", "answer_loss": "sigmoid"},
        "at least 2": {"method": "randimg", "batch_size": 1},
        "max_power": {"max_power": 0.0},
    }.items():
        with pytest.raises(InputError, match=message):
            VQA(**settings).check(None)
    VQA(method="css", batch_size=1).check(None)


def test_a_subclass_trains_with_its_own_objective():
    class Logged(cf.ERM):
        def metrics(self, info, step):
            return {f"kept_{name}": u for name, u in info.u.items()}

    class Own(VQA):
        methods = ("own", *VQA.methods)

        def objective(self):
            return Logged()

    assert "kept_image" in traced_step(Own(**TINY))[1]


def traced_step(task):
    data, key = load(task, None), jax.random.key(0)
    stepper = Stepper(task, data.info, make_mesh(1))
    batch = make_batch(data.splits["train"], np.arange(4), Layout(4))
    state = jax.eval_shape(stepper._first_state, key, {})
    return jax.eval_shape(stepper.gradients, state, key, batch)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "lmh", "answer_loss": "sigmoid"},
        {"method": "q-adv", "attention": "sparsemax"},
        {"method": "posterior", "model": "question-only"},
        {"method": "randimg", "attention": "latent-set"},
        {"method": "css", "attention": "latent-region", "model": "pythia"},
        {"method": "counterfactual", "mix": "encoding", "model": "ban"},
        {"method": "lmh", "attention": "sparsemax", "model": "ban"},
        {"method": "discount", "model": "ban"},
    ],
    ids=lambda settings: settings["method"],
)
def test_other_pairings_give_one_loss_per_row(settings):
    gradients, totals, *_ = traced_step(task := VQA(**TINY, **settings))
    assert {"loss", "accuracy", "loss_variance"} <= set(totals)
    assert ("expert" in gradients) == (task.method in ("lmh", "q-adv"))


def test_the_tasks_ban_is_the_public_one_wherever_the_question_is_cut():
    model, batch = model_and_batch(model="ban", mean_words=True)

    @nnx.jit
    def answers(model):
        inputs = model.encode(batch, words=True)
        plain = model.network(*inputs["question"], *inputs["image"][::2])
        return plain, model(inputs), model(model.encode(batch))

    plain, from_words, from_states = answers(model)
    close((from_words.logits, from_states), (plain, from_words), atol=1e-5)
    close(from_words.regions.sum(1, where=batch["region_mask"]), np.ones(3))
    with pytest.raises(InputError, match="ban attends to pairs"):
        VQA(model="ban", attention="latent-set")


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
    audit = task.audit(
        train.Trained(task.build(data.info, nnx.Rngs(0)), data.info, None), data.splits
    )
    assert {each["inputs"]["image"]["survival"]["value"] for each in audit.groups} == {100}
    assert audit.verdict == "shortcut"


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
