"""What an audit asks of a model that is slow or costs money."""

import jax
import numpy as np
import pytest
from PIL import Image

from cvljax import counterfactual as cf

KEY = jax.random.key(0)
INPUTS = {"question": [f"q{i % 7}" for i in range(60)], "image": [f"{i // 2}" for i in range(60)]}
LABELS = [str(i // 2 % 3) for i in range(60)]


class Model:
    def __init__(self, fails_at=None, failure=None):
        self.asked, self.fails_at, self.failure = [], fails_at, failure

    def __call__(self, x):
        if len(self.asked) == self.fails_at:
            return self.failure()
        self.asked += zip(x["question"], x["image"], strict=True)
        return [str(int(image) % 3) for image in x["image"]]


def audit(model, **options):
    return cf.audit(model, INPUTS, labels=LABELS, key=KEY, batch=8, **options)


def test_nothing_is_asked_twice_and_the_budget_holds():
    audit(whole := Model())
    assert len(whole.asked) == len(set(whole.asked))
    assert set(zip(*INPUTS.values(), strict=True)) <= set(whole.asked)
    for budget in (7, 50, 150):
        found = audit(model := Model(), budget=budget)
        assert budget - 3 < len(model.asked) <= budget
        assert model.asked == whole.asked[: len(model.asked)]
        assert found[0].accuracy.value == 1
    assert audit(Model(), budget=50)[0].examples < 60


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("failure", "kind"),
    [(interrupt, KeyboardInterrupt), (lambda: 1 / 0, ZeroDivisionError), (list, ValueError)],
)
def test_a_stopped_audit_loses_no_answer(failure, kind, tmp_path):
    expected, cache = audit(whole := Model()), tmp_path / "new" / "answers.jsonl"
    with pytest.raises(kind):
        audit(first := Model(24, failure), cache=cache)
    with cache.open("a") as file:
        file.write('\n{"model": "", "answers": {"cut sho')
    assert audit(second := Model(), cache=cache) == expected
    assert first.asked + second.asked == whole.asked
    assert audit(pytest.fail, cache=cache) == expected


def test_another_file_is_not_taken_for_the_cache(tmp_path):
    (table := tmp_path / "questions.csv").write_text("question,answer\n")
    with pytest.raises(ValueError, match="not a file of saved answers"):
        audit(Model(), cache=table)
    assert table.read_text() == "question,answer\n"


def test_a_predictor_on_arrays_is_compiled_once():
    shapes = []

    @jax.jit
    def predict(x):
        tokens, mask = x["question"]
        shapes.append((tokens.shape, mask.shape, x["image"].shape))
        return x["image"]

    rng = np.random.default_rng(0)
    images = rng.normal(size=(50, 3))
    inputs = {"question": (rng.integers(9, size=(50, 4)), np.ones((50, 4), bool)), "image": images}
    found = cf.audit(predict, inputs, labels=images.argmax(1), key=KEY, batch=32)
    assert shapes == [((32, 4), (32, 4), (32, 3))]
    assert found[0].accuracy.value == 1


@pytest.mark.parametrize("kind", ["picture", "array", "path"])
def test_lists_of_pictures_arrive_as_given_and_copies_count_as_one(kind, tmp_path):
    def make(shade):
        picture = Image.new("L", (4 + shade, 4), shade)
        if not (path := tmp_path / f"{shade}.png").exists():
            picture.save(path)
        return {"picture": picture, "array": np.asarray(picture), "path": path}[kind]

    images, asked = [make(row % 3) for row in range(30)], []

    def predict(x):
        assert all(any(each is own for own in images) for each in x["image"])
        shades = [int(np.max(Image.open(i) if kind == "path" else i)) for i in x["image"]]
        asked.extend(shades)
        return shades

    [found] = cf.audit(predict, {"question": ["what?"] * 30, "image": images}, key=KEY)
    assert (sorted(asked), found.survival) == ([0, 1, 2], 0)


@pytest.mark.parametrize(
    "given", [np.zeros(8), np.zeros((8, 1)), np.full((8, 2), np.nan), "yes", [None] * 8, ["a"] * 7]
)
def test_what_is_no_answer_is_refused(given):
    with pytest.raises(ValueError, match="predict"):
        audit(lambda x: given)
