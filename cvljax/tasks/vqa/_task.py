"""Visual question answering, as in Abbasnejad et al. (2020) and beyond."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from cvljax.report import Section
from cvljax.tasks._optimized import Optimized
from cvljax.tasks.vqa import _audit, _explain, _predict
from cvljax.tasks.vqa._loss import VQALoss
from cvljax.train import Trained
from cvljax.train._task import Rows

# 30 epochs of VQA-CP v2's 438,000 questions, less the twentieth that is held out.
_PAPER = {
    "steps": 24_390,
    "eval_every": 813,
    "batch_size": 512,
    "algorithm": "adamax",
    "learning_rate": 2e-3,
    "final_rate_share": 1.0,
    "weight_decay": 0.0,
    "hidden": 1024,
    "fusion": 5000,
    "embedding": 300,
    "region_width": 0,
    "attention_dropout": 0.2,
    "region_dropout": 0.0,
    "dropout": 0.5,
    "answer_loss": "sigmoid",
    "image_size": 224,
    "held_out": 0.05,
    "max_words": 14,
    "min_word_count": 1,
    "min_answer_count": 9,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQA(Optimized, VQALoss):
    """Answer questions about images without leaning on the question alone."""

    name: ClassVar[str] = "vqa"
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {
            "steps": 40,
            "eval_every": 20,
            "batch_size": 32,
            "hidden": 32,
            "embedding": 16,
            "region_width": 16,
            "image_size": 64,
            "examples": 512,
            "fusion": 32,
            "search_steps": 2,
        },
        "paper": _PAPER,
        "paper-pythia": {
            **_PAPER,
            "model": "pythia",
            "steps": 22_000,
            "eval_every": 1000,
            "learning_rate": 0.01,
            "warm_steps": 1000,
            "rate_drops": (15_000, 18_000, 20_000, 21_000),
            "attention_dropout": 0.0,
            "dropout": 0.0,
        },
    }
    queries: ClassVar[Mapping[str, type]] = {
        "predict": _predict.Query,
        "explain": _explain.Query,
    }

    steps: int = 1600
    """The number of updates."""
    batch_size: int = 64
    """Questions per update, over all devices."""
    learning_rate: float = 3e-3
    """The first step's rate."""
    weight_decay: float = 0.1
    """On the matrices. It is decoupled for adam and adamax, and an L2 penalty for the others."""
    eval_every: int = 100
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    max_gradient_norm: float = 0.25
    """Longer gradients are scaled down to this."""

    def tables(self, model: Any, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
        if "val" not in splits:
            return {}
        return {_audit.TITLE: _audit.audit_rows(model, splits["val"], self.batch_size)}

    def predict(self, trained: Trained, query: _predict.Query) -> Rows:
        return _predict.predict(self, trained, query)

    def explain(self, trained: Trained, query: _explain.Query) -> list[Section]:
        return _explain.explain(self, trained, query)
