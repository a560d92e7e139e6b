"""A vqa run's accuracy for each value of a column."""

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cvljax.tasks._apply import apply
from cvljax.tasks.vqa._data import Examples, value_of
from cvljax.tasks.vqa._loss import evaluate
from cvljax.tasks.vqa._model import Model
from cvljax.train._task import Rows

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA


def _accuracy(task: "VQA", model: Model, batch: Any) -> Any:
    return evaluate(task, model, batch).metrics["accuracy"]


def accuracy_tables(task: "VQA", model: Model, splits: Mapping[str, Examples]) -> dict[str, Rows]:
    """One table for each column of --group-by."""
    tables: dict[str, list[dict[str, Any]]] = {column: [] for column in task.group_by}
    for split in [name for name in splits if name != "train" and tables]:
        scores = apply(_accuracy, task, model, splits[split])
        for column, rows in tables.items():
            groups = collections.defaultdict(list)
            for question, score in zip(splits[split].questions, scores, strict=True):
                groups[value_of(question, column) or ""].append(score)
            rows += [
                {"split": split, "value": x, "questions": len(own), "accuracy": float(np.mean(own))}
                for x, own in sorted(groups.items())
            ]
    return {f"Accuracy by {column}, in percent": rows for column, rows in tables.items()}
