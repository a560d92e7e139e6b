"""The settings that choose among the files and records under `--data`."""

import dataclasses
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax.data import Selection
from cvljax.train import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSettings(Task):
    """For the tasks that read tables. Both may move, since the fingerprint guards what is read."""

    where: tuple[str, ...] = dataclasses.field(default=(), metadata={"movable": True})
    """Keep only a table's records that match each COLUMN=VALUE, such as q_lang=en."""
    columns: tuple[str, ...] = dataclasses.field(default=(), metadata={"movable": True})
    """The columns that have no usual name, as ROLE=COLUMN, such as text=tweet label=stars."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class NaturalSettings(Task):
    """For the tasks that can score a further file."""

    natural: Path | None = None
    """A file or folder to score as a further test split, named natural. It chooses nothing."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupSettings(Task):
    """For the tasks that score each row of a table as right or wrong."""

    group_by: tuple[str, ...] = dataclasses.field(default=(), metadata={"movable": True})
    """Columns of the table, by each of whose values the accuracy is reported too."""


def check_fraction(fraction: float) -> None:
    if not 0 < fraction <= 1:
        raise InputError(f"fraction must be in (0, 1], not {fraction}.")


def selection(task: Task) -> Selection:
    """What the task's settings say about its data, for those that it has."""
    names = [field.name for field in dataclasses.fields(Selection)]
    return Selection(**{name: getattr(task, name) for name in names if hasattr(task, name)})
