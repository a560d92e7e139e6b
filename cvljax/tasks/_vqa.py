"""Visual question answering, as in Abbasnejad et al. (2020) and beyond."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import optax

from cvljax.report import Section
from cvljax.tasks import _vqa_audit, _vqa_explain, _vqa_predict
from cvljax.tasks._vqa_loss import VQALoss
from cvljax.train import Trained
from cvljax.train._task import Rows, require_positive, require_range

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
class VQA(VQALoss):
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
        "predict": _vqa_predict.Query,
        "explain": _vqa_explain.Query,
    }

    steps: int = 1600
    """The number of updates."""
    batch_size: int = 64
    """Questions per update, over all devices."""
    algorithm: Literal["adam", "adamax"] = "adam"
    """The optimiser."""
    learning_rate: float = 3e-3
    """The first step's rate."""
    final_rate_share: float = 0.02
    """The rate falls along a cosine to this share of itself; 1 keeps it constant."""
    warm_steps: int = 0
    """The steps over which the rate rises from a fifth of itself."""
    rate_drops: tuple[int, ...] = ()
    """The steps at which the rate falls to a tenth."""
    weight_decay: float = 0.1
    """Decoupled weight decay, on the matrices."""
    eval_every: int = 100
    """Steps between validations. The best accuracy chooses the weights that are reported."""
    max_gradient_norm: float = 0.25
    """Longer gradients are scaled down to this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_gradient_norm")
        require_range(self, 0, math.inf, "final_rate_share", "weight_decay", "warm_steps")

    def _rate(self, step: Any) -> Any:
        cosine = optax.cosine_decay_schedule(self.learning_rate, self.steps, self.final_rate_share)
        warm = optax.linear_schedule(0.2 if self.warm_steps else 1, 1, self.warm_steps or 1)
        drops = optax.piecewise_constant_schedule(1.0, dict.fromkeys(self.rate_drops, 0.1))
        return cosine(step) * warm(step) * drops(step)

    def optimizer(self) -> optax.GradientTransformation:
        update = {"adam": optax.adamw, "adamax": optax.adamaxw}[self.algorithm](
            self._rate,
            weight_decay=self.weight_decay,
            mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        )
        return optax.chain(optax.clip_by_global_norm(self.max_gradient_norm), update)

    def tables(self, model: Any, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
        if "val" not in splits:
            return {}
        return {_vqa_audit.TITLE: _vqa_audit.audit_rows(model, splits["val"], self.batch_size)}

    def predict(self, trained: Trained, query: _vqa_predict.Query) -> Rows:
        return _vqa_predict.predict(self, trained, query)

    def explain(self, trained: Trained, query: _vqa_explain.Query) -> list[Section]:
        return _vqa_explain.explain(self, trained, query)
