import huggingface_hub
import numpy as np
import pytest

from cvljax.tasks import TASKS, VQA
from cvljax.train import InputError
from tests.files import write_images, write_vqa_cp


@pytest.mark.parametrize("kind", TASKS.values())
def test_every_preset_makes_every_method(kind):
    for method in kind.methods:
        steps = [kind.from_preset(p, method=method).steps for p in ("quick", "cpu", "paper")]
        assert steps == sorted(set(steps))


def test_missing_images_and_weights_say_what_to_do(tmp_path, monkeypatch):
    def offline(*args, revision):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, revision: None)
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
