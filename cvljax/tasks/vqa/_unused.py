"""Which of the vqa task's settings have no effect, given the others."""

from pathlib import Path
from typing import TYPE_CHECKING

from cvljax.tasks.vqa._data import reads_images

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA


def unused(task: "VQA", path: Path | None) -> set[str]:
    pictures = path is not None and reads_images(task)
    used_if = {
        "held_out regroup": path is not None,
        "image_size": pictures,
        "encoder": pictures and task.image_model is None,
        "image_model grid tune_image_layers": pictures and task.image_model is not None,
        "tune_text_layers": task.text_model is not None,
        "tuned_rate_share": task.tune_image_layers or task.tune_text_layers,
        "min_word_count": task.text_model is None and task.question_features is None,
        "embedding": task.glove is None,
        "attention attention_dropout region_width": task.model != "question-only",
        "budget": task.attention == "latent-set",
        "fusion": task.model == "pythia",
        "glimpses": task.model == "ban",
        "mean_words": task.model != "ban",
        "subtract_prior": False,
    }
    return {name for names, used in used_if.items() if not used for name in names.split()}
