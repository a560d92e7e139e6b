"""A run's accuracy for each value of a table's column."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data import plain_name
from cvljax.tasks._apply import apply
from cvljax.tasks._data_settings import GroupSettings
from cvljax.train import Split
from cvljax.train._task import Rows

Cells = Mapping[str, str]
"""One example's further columns."""


def require_groups(task: GroupSettings, examples: Iterable[Cells]) -> None:
    names = dict.fromkeys(name for cells in examples for name in cells) if task.group_by else {}
    for column in task.group_by:
        if plain_name(column) not in names:
            found = (
                f"the columns are {', '.join(names)}" if names else "the data has no such column"
            )
            raise InputError(f"--group-by {column}: {found}.")


def group_title(column: str) -> str:
    return f"Accuracy by {column}, in percent"


def accuracy_tables(
    task: GroupSettings,
    accuracy: Callable[[Any, Any, Any], Any],
    model: Any,
    splits: Mapping[str, Split],
    cells: Callable[[Any], Sequence[Cells]],
    unit: str = "examples",
) -> dict[str, Rows]:
    """One table for each column of --group-by, from each split's `cells` and `accuracy`."""
    tables: dict[str, list[dict[str, Any]]] = {column: [] for column in task.group_by}
    for split in [name for name in splits if name != "train" and tables]:
        scores = apply(accuracy, task, model, splits[split])
        for column, rows in tables.items():
            groups = collections.defaultdict(list)
            for example, score in zip(cells(splits[split]), scores, strict=True):
                groups[example.get(plain_name(column), "")].append(score)
            rows += [
                {"split": split, "value": x, unit: len(own), "accuracy": float(np.mean(own))}
                for x, own in sorted(groups.items())
            ]
    return {group_title(column): rows for column, rows in tables.items()}
