"""A run's accuracy for each value of a table's column."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data import plain_name
from cvljax.tasks._apply import apply
from cvljax.tasks._data_settings import GroupSettings
from cvljax.train import Split, Task
from cvljax.train._task import Rows

Cells = Mapping[str, str]
"""One example's further columns."""


def require_groups(task: GroupSettings, examples: Iterable[Cells]) -> None:
    if task.choose_weights == "worst-group" and not task.group_by:
        raise InputError("--choose-weights worst-group needs --group-by, the column of the groups.")
    names = dict.fromkeys(name for cells in examples for name in cells) if task.group_by else {}
    for column in task.group_by:
        if plain_name(column) not in names:
            found = (
                f"the columns are {', '.join(names)}" if names else "the data has no such column"
            )
            raise InputError(f"--group-by {column}: {found}.")


def group_title(column: str) -> str:
    return f"Accuracy by {column}, in percent"


def score_groups(
    task: Task,
    accuracy: Callable[[Any, Any, Any], Any],
    model: Any,
    split: Split,
    cells: Sequence[Cells],
    columns: Sequence[str],
) -> Rows:
    """`Task.score_groups`, from a function that gives each row's accuracy."""
    scores = apply(accuracy, task, model, split, verbose=False) if columns else []
    rows = []
    for column in columns:
        groups = collections.defaultdict(list)
        for example, score in zip(cells, scores, strict=True):
            groups[example.get(plain_name(column), "")].append(score)
        rows += [
            {"column": column, "value": x, "examples": len(own), "accuracy": float(np.mean(own))}
            for x, own in sorted(groups.items())
        ]
    return rows


def accuracy_tables(
    task: GroupSettings, model: Any, splits: Mapping[str, Split], unit: str = "examples"
) -> dict[str, Rows]:
    """One table for each column of --group-by."""
    tables: dict[str, list[dict[str, Any]]] = {column: [] for column in task.group_by}
    for split in [name for name in splits if name != "train" and tables]:
        for row in task.score_groups(model, splits[split]):
            own = {"value": row["value"], unit: row["examples"], "accuracy": row["accuracy"]}
            tables[row["column"]].append({"split": split, **own})
    return {group_title(column): rows for column, rows in tables.items()}
