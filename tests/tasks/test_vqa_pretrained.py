"""The vqa task on frozen encoders, which are tiny ones here, and on a user's own features."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from cvljax import train
from cvljax.cli import main
from cvljax.nn import TextTransformer, VisionTransformer
from cvljax.tasks import VQA
from cvljax.train import InputError
from cvljax.train._batches import load, make_batch
from cvljax.train._steps import Stepper, make_mesh
from tests.pretrained import noise, tensors_of, write_model

SMALL = {"hidden": 16, "embedding": 8, "region_width": 8, "batch_size": 16, "image_size": 32}
COLOUR, THERE = "What color is it?", "Is it?"
TUNED, ROWS = {"tune_image_layers": 1, "tune_text_layers": 1}, np.arange(4)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("data"), ["question,answer,image"]
    for image in range(30):
        colour = ("red", "blue")[image % 2]
        Image.new("RGB", (40, 30), colour).save(folder / f"{image}.png")
        rows += [f"{COLOUR},{colour},{image}.png", f"{THERE},yes,{image}.png"]
    (folder / "questions.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {"weights": "dinov2", "text_weights": "bert"}
    return {flag: write_model(root / family, family) for flag, family in folders.items()}


def make(frozen, **settings):
    return VQA.from_preset("pretrained", **{"method": "erm", **SMALL, **frozen, **settings})


def other_weights(folder, family):
    return write_model(folder, family, {name: -x for name, x in tensors_of(family).items()})


def test_the_features_are_the_encoders_own(tmp_path, frozen):
    pixels = noise(32, 32)[0]
    for name in range(3):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    for name, split in enumerate(["train", "val", "test"]):
        rows = f"question,answer,image\n{COLOUR},red,{name}.png\n{THERE},no,{name}.png"
        (tmp_path / f"{split}.csv").write_text(rows)
    examples = make(frozen, grid=2).load(tmp_path, None).splits["train"]
    batch, run = examples[np.arange(2)], nnx.jit(lambda model, *inputs: model(*inputs))
    patches, pooled = jax.device_get(
        run(VisionTransformer.pretrained(frozen["weights"]), pixels[None])
    )
    top_right = patches.reshape(8, 8, -1)[:4, 4:].mean((0, 1))
    np.testing.assert_allclose(batch["regions"][0, [1, 4]], [top_right, pooled[0]], atol=1e-5)
    assert examples.regions.boxes[[1, 4]].tolist() == [[0.5, 0, 1, 0.5], [0, 0, 1, 1]]
    text = TextTransformer.pretrained(frozen["text_weights"])
    ids, mask = text.tokenize([COLOUR, THERE])
    np.testing.assert_array_equal(batch["tokens"] != 0, mask)
    expected = np.asarray(run(text, ids, mask).tokens)
    np.testing.assert_allclose(batch["word_features"][mask], expected[mask], atol=1e-5)


def test_the_cache_knows_a_model_by_its_files(tmp_path, data, frozen, monkeypatch):
    first = make(frozen).load(data, None)
    for flag, family in [("weights", "dinov2"), ("text_weights", "bert")]:
        other = make(frozen, **{flag: other_weights(tmp_path / family, family)})
        assert other.load(data, None).fingerprint != first.fingerprint
        with pytest.raises(InputError, match=r"The run .* transformer \w+ .*, but"):
            other.load(data, first.info)
    (write_model(tmp_path, "dinov2") / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0, 0, 0]})
    )
    regions = make(frozen, weights=tmp_path).load(data, None).splits["val"].regions
    assert not np.allclose(regions.features, first.splits["val"].regions.features, atol=0.01)
    for kind in (VisionTransformer, TextTransformer):
        monkeypatch.delattr(kind, "pretrained")
    copies = {"weights": write_model(tmp_path, "dinov2")}
    copies["text_weights"] = write_model(tmp_path / "bert", "bert")
    assert make(copies).load(data, first.info).fingerprint == first.fingerprint


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method} for method in VQA.methods),
        *({"attention": kind} for kind in ("sparsemax", "latent-region", "latent-set")),
        {"model": "pythia", "mean_words": False},
        {"model": "ban"},
        {"model": "question-only"},
    ],
    ids=str,
)
@pytest.mark.wide
def test_every_method_and_network_has_a_step(data, frozen, settings):
    task = make(frozen, **settings)
    loaded = load(task, data)
    stepper = Stepper(task, loaded.info, make_mesh(1))
    batch = make_batch(loaded.splits["train"], np.arange(16), stepper.layout)
    key = stepper.key(0, "training")
    state = jax.eval_shape(stepper._first_state, key, {})
    jax.eval_shape(stepper.gradients, state, key, batch)
    assert "blocks" not in str(jax.tree.structure(state))


def test_the_mean_of_the_words_may_come_before_their_embedding(data, frozen):
    task = make(frozen)
    loaded = task.load(data, None)

    @jax.jit
    def both(batch):
        model = task.build(loaded.info, nnx.Rngs(0))
        return [model.question(model.encode(batch, words=words)) for words in (True, False)]

    np.testing.assert_allclose(*both(loaded.splits["train"][np.arange(4)]), atol=1e-5)


def first_state(task, data):
    loaded = load(task, data)
    stepper = Stepper(task, loaded.info, make_mesh(1))
    return stepper, stepper.initial_state(0, loaded.initial), loaded.splits["train"]


@pytest.mark.wide
@pytest.mark.parametrize(("family", "layers"), [("dinov2", 1), ("siglip", 2)])
def test_tuned_layers_start_as_the_frozen_ones(tmp_path, data, frozen, family, layers):
    files = {**frozen, "weights": write_model(tmp_path, family)}
    task = make(files, tune_image_layers=layers, tune_text_layers=layers)
    stepper, state, examples = first_state(task, data)
    found = nnx.jit(lambda tuned, x: tuned(x))(stepper.model(state.weights).tuned, examples[ROWS])
    expected = make(files).load(data, None).splits["train"][ROWS]
    real = expected["tokens"] != 0
    assert not real.all()
    np.testing.assert_array_equal(found["region_mask"], expected["region_mask"])
    np.testing.assert_allclose(found["regions"], expected["regions"], atol=1e-4)
    np.testing.assert_allclose(
        np.asarray(found["word_features"])[real], expected["word_features"][real], atol=1e-4
    )


@pytest.mark.wide
def test_only_the_last_layers_are_trained_and_at_their_own_rate(data, frozen):
    task = make(frozen, **TUNED, tuned_rate_share=0.1, weight_decay=0.0, max_gradient_norm=np.inf)
    stepper, state, examples = first_state(task, data)
    before = jax.tree.map(np.array, state.weights.params)
    batch = make_batch(examples, np.arange(16), stepper.layout)
    after = stepper.update(state, stepper.key(0, "training"), batch)[0].weights.params
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), before, after)
    # Adam's first step moves a weight by the learning rate.
    for part, share in [("network", 1), ("image", 0.1), ("text", 0.1)]:
        own = moved[part] if share == 1 else moved["tuned"][part]
        assert max(jax.tree.leaves(own)) == pytest.approx(share * task.learning_rate, rel=0.01)
    assert len(moved["tuned"]["text"]["blocks"]) == 1


@pytest.mark.wide
@pytest.mark.parametrize("settings", [{}, TUNED], ids=["frozen", "tuned"])
def test_a_run_answers_about_a_new_photograph(tmp_path, data, frozen, capsys, settings):
    task = make(frozen, steps=100, learning_rate=0.01, dropout=0.0, **settings)
    run = str(tmp_path / "run")
    result = train.fit(task, run, data=data, devices=1, verbose=False)
    assert result["metrics"]["test"]["accuracy"] == 100
    Image.new("RGB", (50, 70), (5, 5, 250)).save(photo := tmp_path / "new.png")
    ask = ["--question", "what COLOR is it ?", "--image", str(photo)]
    assert main(["predict", run, *ask, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["answer"] == "blue"
    (asked := tmp_path / "new.csv").write_text(
        "image,question\n2.png,what color is it?\n2.png,is it?"
    )
    assert main(["predict", run, "--questions", str(asked), "--json"]) == 0
    assert [row["answer"] for row in json.loads(capsys.readouterr().out)] == ["red", "yes"]
    assert main(["explain", run, *ask, "--out", str(tmp_path / "why.html")]) == 0
    assert "the answer is blue" in (tmp_path / "why.html").read_text("utf-8")
    other = other_weights(tmp_path / "other", "dinov2")
    assert main(["predict", run, *ask, "--weights", str(other)]) == 2
    assert "was trained on transformer" in capsys.readouterr().err


def test_questions_with_features_of_ones_own(tmp_path, data):
    def given(name, **arrays):
        np.savez(tmp_path / name, **{"questions": [THERE, "Why?", f"{COLOUR} "], **arrays})
        task = make({}, blind=True, question_features=tmp_path / f"{name}.npz")
        return task.load(data, None).splits["train"][np.arange(2)]

    assert given("rows", features=[[1, 2], [3, 4], [0, 0]])["word_features"].tolist() == [
        [[0, 0]],
        [[1, 2]],
    ]
    batch = given("tokens", features=[[[1], [0], [0]], [[2], [2], [2]], [[0], [3], [0]]])
    assert (batch["tokens"] != 0).tolist() == [[True, True], [True, False]]
    assert batch["word_features"][batch["tokens"] != 0].tolist() == [[0], [3], [1]]
    for number, (arrays, message) in enumerate(
        [
            ({}, "arrays questions and features"),
            ({"features": np.ones((2, 4))}, r"shape \(3, width\)"),
            ({"features": np.full((3, 4), np.nan)}, "NaN"),
            ({"features": np.ones((1, 4)), "questions": [THERE]}, "such as “What color"),
        ]
    ):
        with pytest.raises(InputError, match=message):
            given(str(number), **arrays)


def test_settings_that_conflict_are_refused(tmp_path, data, frozen):
    for settings in ({"encoder": "scratch"}, {"glove": tmp_path}, {"text_model": None}):
        with pytest.raises(InputError, match=r"--(image|text)-model"):
            make(frozen, **settings)
    with pytest.raises(InputError, match=r"(?s)lacks config.json.*with --text-weights"):
        make(frozen, text_weights=tmp_path).load(data, None)
    with pytest.raises(InputError, match="--grid 9"):
        make(frozen, grid=9).load(data, None)


def test_what_cannot_be_tuned_is_refused(tmp_path, data, frozen):
    siglip = write_model(tmp_path, "siglip")
    for message, settings in {
        "is 3, but --image-model has 2": {"tune_image_layers": 3},
        "this run has blank regions": {"tune_image_layers": 1, "blind": True},
        "needs a BERT": {"tune_text_layers": 1, "text_weights": siglip},
        "no --question-features": {"tune_text_layers": 1, "question_features": tmp_path},
    }.items():
        with pytest.raises(InputError, match=message):
            make(frozen, **settings).load(data, None)


def test_the_presets_method_is_rival_with_the_rivals_of_the_training_set(data, frozen):
    task = VQA.from_preset("pretrained", **SMALL, **frozen)
    assert (task.method, task.choose_weights) == ("rival", "last")
    loaded = task.load(data, None)
    examples, names = loaded.splits["train"], np.array(loaded.info["answers"])
    rows = examples[np.arange(len(examples))]["rivals"]
    found = {
        (q.consensus, *names[row > 0]) for q, row in zip(examples.questions, rows, strict=True)
    }
    assert found == {("red", "blue"), ("blue", "red"), ("yes",)}
    assert "50% of the training answers have a rival by wording, such as" in loaded.notes[-1]


def test_questions_that_never_repeat_get_rivals_by_their_type(tmp_path):
    rows = [f"Is it number {n}?,{('yes', 'no')[n % 2]},{n}" for n in range(30)]
    (tmp_path / "questions.csv").write_text("\n".join(["question,answer,image", *rows]))
    for n in range(30):
        np.savez(tmp_path / f"{n}.npz", x=np.ones((2, 3)), bbox=np.ones((2, 4)))
    loaded, by_wording = VQA(method="rival").load(tmp_path, None), {"rivals_by": "wording"}
    assert "by question_type" in loaded.notes[-1]
    assert "'no' for 'yes'" in loaded.notes[-1]
    with pytest.raises(InputError, match="Leave --rivals-by out"):
        VQA(method="rival", **by_wording).load(tmp_path, None)
    # Scoring needs no rivals.
    assert VQA(method="rival", **by_wording).load(tmp_path, loaded.info).splits
