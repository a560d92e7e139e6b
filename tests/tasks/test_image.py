import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from cvljax import train
from cvljax.tasks import ImageClassification
from cvljax.tasks._optimizer import learning_rate
from cvljax.tasks._smallest_change import smallest_change
from cvljax.train import InputError
from cvljax.train._batches import Layout, load, make_batch
from cvljax.train._steps import Stepper, make_mesh
from tests.helpers import close

SMALL = {"image_size": 16, "batch_size": 8, "steps": 40, "warm_steps": 0}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for channel, name in enumerate(("Red", "train", "blue")):
        (root / name).mkdir()
        for number in range(10):
            pixels = rng.integers(0, 100, (20, 24, 3)) + 150 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


def first_step(task, data, devices=1, size=6):
    batch = make_batch(data.splits["train"], 4 * np.arange(6), Layout(size))
    stepper = Stepper(task, data.info, make_mesh(devices))
    state, key = stepper.initial_state(0), stepper.key(0, "training")
    return jax.device_get(jax.jit(stepper.gradients)(state, key, batch))


@pytest.mark.wide
def test_the_ascent_leaves_the_batch_statistics_alone(photos):
    # With eps near 1 nothing is mixed in the end, so any weight but 1 comes from the statistics.
    settings = {"ordinary_steps": 0, "search_steps": 1, "eps": 0.999999, "lam": 0.0, **SMALL}
    data = load(ImageClassification(**SMALL), photos)
    plain = first_step(ImageClassification(**SMALL), data)
    grads, totals, buffers, _ = first_step(
        ImageClassification(method="counterfactual", prior=5.0, **settings), data
    )
    assert 0 < totals["u_image"][0] < 6
    close(totals["weight"], [6, 6], atol=1e-4)
    close((grads, buffers), (plain[0], plain[2]), atol=1e-4, rtol=1e-3)


@pytest.mark.wide
@pytest.mark.four_devices
@pytest.mark.parametrize("method", ImageClassification.methods)
def test_one_device_and_four_agree_with_batch_statistics(photos, method):
    task = ImageClassification(method=method, ordinary_steps=0, **SMALL)
    data = load(task, photos)
    close(first_step(task, data, 4, 8), first_step(task, data), atol=2e-4, rtol=2e-3)


@pytest.mark.wide
def test_the_tuned_method_intervenes(photos):
    task = ImageClassification(method="counterfactual-tuned", ordinary_steps=0, **SMALL)
    data = load(task, photos)
    totals, plain = (first_step(each, data)[1] for each in (task, ImageClassification(**SMALL)))
    assert totals["u_image"][0] < 0.9 * 6
    close(totals["weight"], [6, 6], atol=1e-4)
    assert abs(totals["loss"][0] / plain["loss"][0] - 1) > 0.01


@pytest.mark.wide
def test_from_folders_to_the_pixels_that_matter(photos, tmp_path):
    run, page = tmp_path / "run", tmp_path / "why.html"
    found = train.fit(ImageClassification(**SMALL), run, data=photos, devices=1, verbose=False)
    assert found["metrics"]["test"]["accuracy"] == 100
    rows = train.predict(ImageClassification, run, image=[photos / "blue", photos / "Red/3.png"])
    assert [row["label"] for row in rows] == ["blue"] * 10 + ["red"]
    (section,) = train.explain(ImageClassification, run, page, image=photos / "Red/3.png")
    assert "of which 2 change it" in section.text[1]
    assert "data:image/svg" in page.read_text()


@pytest.mark.wide
@pytest.mark.parametrize("network", ["vgg-19", "resnet-18", "resnet-101", "densenet-121"])
def test_the_full_networks_take_steps_that_lower_the_loss(photos, network):
    task = ImageClassification.from_preset("paper", network=network, learning_rate=1e-3, shift=0)
    data = load(task, photos)
    stepper = Stepper(task, data.info, make_mesh(1))
    state, key, losses = stepper.initial_state(0), stepper.key(0, "training"), []
    batch = make_batch(data.splits["train"], 6 * np.arange(4), Layout(4))
    for _ in range(3):
        state, totals = stepper.update(state, key, batch)
        losses.append(float(totals["loss"][0]))
    assert losses[2] < 0.98 * losses[0]


def test_other_folders_are_all_for_testing(photos, tmp_path):
    task = ImageClassification(**SMALL)
    data = load(task, photos)
    assert data.info["labels"] == ["blue", "red", "train"]
    assert [len(split) for split in data.splits.values()] == [24, 3, 3]
    assert len({row for split in data.splits.values() for row in split.rows}) == 30
    assert load(task, photos, data.info).fingerprint == data.fingerprint
    shutil.copytree(photos / "Red", tmp_path / "red")
    other = load(task, tmp_path, data.info)
    assert list(other.splits) == ["test"]
    assert other.splits["test"][np.arange(2)]["label"].tolist() == [1, 1]
    assert other.notes[1] == "8 images are left out: the run was trained on them."
    with pytest.raises(InputError, match="has one class, red"):
        load(task, tmp_path)
    shutil.copytree(photos / "Red", tmp_path / "pink")
    with pytest.raises(InputError, match="the class 'pink', which the training split lacks"):
        load(task, tmp_path, data.info)


def test_a_fraction_keeps_every_class_and_the_other_splits(photos):
    whole, half, least = (
        load(ImageClassification(fraction=share, **SMALL), photos).splits
        for share in (1, 0.5, 0.01)
    )
    for part, count in ((half, 4), (least, 1)):
        assert np.bincount(part["train"].labels[part["train"].rows]).tolist() == [count] * 3
        assert set(part["train"].rows) < set(whole["train"].rows)
        assert part["test"].rows.tolist() == whole["test"].rows.tolist()
    with pytest.raises(InputError, match="fraction must be in"):
        ImageClassification(fraction=0)


def test_copies_of_an_image_stay_in_one_split(photos, tmp_path):
    for path in shutil.copytree(photos, tmp_path / "twice").glob("*/?.png"):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    splits = load(ImageClassification(**SMALL), tmp_path).splits.values()
    pictures = [{x.tobytes() for x in split[np.arange(len(split))]["pixels"]} for split in splits]
    assert list(map(len, pictures)) == [24, 3, 3]


def test_cifar_keeps_its_pixels_and_its_names(tmp_path):
    records = np.random.default_rng(0).integers(0, 256, (20, 3073), np.uint8)
    records[:, 0] = np.arange(20) % 10
    for name in ("data_batch_1.bin", "test_batch.bin"):
        (tmp_path / name).write_bytes(records.tobytes())
    names = list("jihgfedcba")
    (tmp_path / "batches.meta.txt").write_text("\r\n".join(names) + "\n\n")
    data = load(ImageClassification(), tmp_path)
    batch = data.splits["test"][np.arange(20)]
    found = {
        (data.info["labels"][label], pixels.transpose(2, 0, 1).tobytes())
        for label, pixels in zip(batch["label"], batch["pixels"], strict=True)
    }
    assert found == {(names[record[0]], record[1:].tobytes()) for record in records}
    (tmp_path / "batches.meta.txt").write_text("\n".join(names[1:]))
    with pytest.raises(InputError, match="must name 10 different classes"):
        load(ImageClassification(), tmp_path)


def test_the_paper_preset_has_the_published_schedule():
    task = ImageClassification.from_preset("paper")
    epoch = 45_000 / task.batch_size
    assert (task.batch_size, task.search_steps, round(task.steps / epoch)) == (128, 10, 250)
    close(
        learning_rate(task, (epoch * np.array([0, 99.9, 100.1, 250])).round()),
        [0.1, 0.1, 0.001, 0.001],
    )


def test_the_smallest_change_of_a_linear_model():
    class Linear(nnx.Module):
        pass

    def logits(model, x, rest):
        return jnp.stack([x[..., 0] @ jnp.array([1.0, 2.0, 1.0]), 0 * x[:, 0, 0]], axis=1)

    own = jnp.ones((3, 1))
    partners = jnp.array([[2.0, 2, 2], [0, -1, 1], [0, -2.5, -9]])[..., None]
    real = jnp.array([[True] * 3, [True] * 3, [True, True, False]])
    change = smallest_change(logits, Linear(), own, (), partners, real)
    # The last partner lowers the score of 4 by 1 + 7, so half of the way is enough.
    assert (change.partner, change.flipped, change.answer) == (2, 2, 1)
    close((change.u, change.effects), (0.5, [0.5, 3.5, 0]), atol=3e-3)
    assert change.replaced.tolist() == [False, True, False]
    assert smallest_change(logits, Linear(), own, (), partners * 0 + 2, real) is None
