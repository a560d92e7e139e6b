"""A task's advice, as commands that can be copied."""

import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cvljax._io.run_folder import RunFolder
from cvljax.report._audit import Audit
from cvljax.report._findings import RUN
from cvljax.train._config import differences, movable, stored_task
from cvljax.train._task import Task


def _flags(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        values = value if isinstance(value, tuple) else [] if isinstance(value, bool) else [value]
        words += [flag, *map(str, values)]
    return words


def _training(kind: type[Task], run: RunFolder, changes: Mapping[str, Any]) -> list[str]:
    """The run's own command with these changes, into a new folder."""
    task, config = stored_task(kind, run), run.config()
    preset, chosen = min(differences(task).items(), key=lambda x: len(x[1]), default=("cpu", []))
    moved = [f.name for f in dataclasses.fields(kind) if f.name in movable(kind)]
    chosen += [name for name in moved if getattr(task, name) != getattr(kind, name, None)]
    if changes.get("method", task.method) != task.method:
        chosen = [name for name in chosen if name not in kind.method_settings.get(task.method, ())]
    settings = {"data": config["data"]["path"], "preset": None if preset == "cpu" else preset}
    settings = {name: value for name, value in settings.items() if value is not None}
    settings |= {name: getattr(task, name) for name in [*chosen, "method"]} | dict(changes)
    out = f"{RUN}-{next(iter(changes.values()))}"
    name = task.name if config["class"].startswith("cvljax.") else config["class"]
    return [name, *_flags({**settings, "out": out})]


def advice(task: Task, audit: Audit | None, run: Path, data: Path | None) -> list[list[str]]:
    """Pairs of a reason and a command. `data` is what the audit read."""
    folder, found = RunFolder(run.resolve()), []
    config = folder.config()
    for reason, command, flags in task.advise(audit):
        if command == "audit" and data is not None and str(data) != config["data"]["path"]:
            flags = {"data": data, **flags}
        if command == "train":
            words = _training(type(task), folder, flags)
        else:
            words = [RUN, *_flags(flags)]
        # The command line cannot find a task that a script or a notebook defines.
        if not command or not config["class"].startswith("__main__:"):
            found.append([reason, command and shlex.join(["cvljax", command, *words])])
    return found
