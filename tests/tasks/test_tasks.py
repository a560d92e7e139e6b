import huggingface_hub
import jax
import numpy as np
import pytest

from cvljax.tasks import TASKS, VQA, BitVectorVAE, SemisupVAE, SignalGame
from cvljax.train import InputError
from cvljax.train._batches import Layout, load, make_batch
from cvljax.train._steps import Stepper, make_mesh
from tests.files import write_images, write_vqa_cp
from tests.helpers import close

SMALL = {"hidden": 16, "embedding": 4, "region_width": 8, "batch_size": 16}


@pytest.mark.parametrize("kind", TASKS.values())
def test_every_preset_makes_every_method(kind):
    for method in kind.methods:
        steps = [kind.from_preset(p, method=method).steps for p in ("quick", "cpu", "paper")]
        assert steps == sorted(set(steps))


@pytest.mark.wide
@pytest.mark.four_devices
@pytest.mark.parametrize(
    "task",
    [
        VQA(attention="latent-region", examples=64, **SMALL),
        VQA(method="counterfactual", ordinary_steps=0, search_steps=2, examples=64, **SMALL),
        SemisupVAE(method="sparsemax", warm_steps=0, examples=60, hidden=8),
        SignalGame.from_preset("quick", method="nvil"),
        BitVectorVAE.from_preset("quick", method="sparsemap"),
    ],
    ids=lambda task: task.name,
)
def test_one_device_and_four_give_the_same_loss_and_gradients(task):
    data, found = load(task, None), []
    for devices, size in ((1, 10), (4, 12)):
        batch = make_batch(data.splits["train"], np.arange(10), Layout(size))
        if "unlabelled" in batch.examples:
            # Blank images tie all ten classes, so the first device has by far the most support.
            batch.examples["unlabelled"][:3] = 0
        stepper = Stepper(task, data.info, make_mesh(devices))
        state, key = stepper.initial_state(0), stepper.key(0, "training")
        found.append(jax.device_get(jax.jit(stepper.gradients)(state, key, batch)))
    assert max(np.abs(g).max() for g in jax.tree.leaves(found[0][0])) > 0.01
    close(found[1], found[0], atol=1e-4, rtol=1e-4)


def test_missing_images_and_weights_say_what_to_do(tmp_path, monkeypatch):
    def offline(*args):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    write_vqa_cp(tmp_path)
    with pytest.raises(InputError, match="--images, or pass --blind"):
        VQA().load(tmp_path, None)
    assert not VQA(blind=True).load(tmp_path, None).splits["val"][np.arange(3)]["regions"].any()
    (tmp_path / "notes.tsv").write_text("who\twhen\n")
    write_images(tmp_path / "images.zip", range(39))
    with pytest.raises(InputError, match=r"lacks 1 of the 40 images.*The first is 39"):
        VQA().load(tmp_path, None)
    write_images(tmp_path / "images.zip")
    with pytest.raises(InputError, match=r"(?s)could not be fetched.*--encoder scratch"):
        VQA().load(tmp_path, None)


def test_long_questions_are_not_cut_silently():
    assert "cut to 4 words" in VQA(max_words=4, examples=20).load(None, None).notes[0]
