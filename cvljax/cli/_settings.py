"""What follows from which of a task's settings a command names, and which it leaves out."""

import argparse
import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any

from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax._io.terminal import say
from cvljax.tasks import TASKS
from cvljax.train import Task
from cvljax.train._config import (
    check_settings,
    differences,
    find_stored,
    fixed_settings,
    left_to_defaults,
    tell_kept,
)
from cvljax.train._hosts import is_first, on_first

_DATA_FLAGS = {
    "where": "reads no table whose records could be chosen",
    "columns": "reads no table whose columns could be named",
    "natural": "cannot score a further file",
}


def _names(kind: type[Task]) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def named_in(arguments: Sequence[str]) -> set[str]:
    """The names that the flags set; `--no-mirror` sets mirror."""
    flags = (re.match(r"--([\w-]+)(=|$)", argument) for argument in arguments)
    names = {flag[1].replace("-", "_") for flag in flags if flag}
    return names | {name.removeprefix("no_") for name in names}


def join_data_flags(kind: type[Task], arguments: list[str]) -> list[str]:
    """Refuse those that the task lacks, and let a second `--where` add to the first."""
    if lacking := named_in(arguments) & (set(_DATA_FLAGS) - _names(kind)):
        name = min(lacking)
        others = ", ".join(each.name for each in TASKS.values() if name in _names(each))
        raise InputError(f"{kind.name} {_DATA_FLAGS[name]}. {_flag(name)} is for {others}.")
    repeatable = argparse.ArgumentParser("cvljax", add_help=False, allow_abbrev=False)
    for field in dataclasses.fields(kind):
        if field.name in _DATA_FLAGS and field.default == ():
            repeatable.add_argument(_flag(field.name), action="extend", nargs="*")
    found, rest = repeatable.parse_known_args(arguments)
    for name, values in vars(found).items():
        rest += [] if values is None else [_flag(name), *values]
    return rest


def warn_of_ignored(kind: type[Task], methods: Sequence[str], given: Collection[str]) -> None:
    """Warn of each flag that some method reads, but none of these."""
    table = kind.method_settings
    if not is_first() or not set(methods) <= set(table):
        return
    for name in sorted(given):
        readers = [method for method, settings in table.items() if name in settings]
        if readers and not set(readers) & set(methods):
            say(
                f"Warning: {_flag(name)} has no effect on training with {', '.join(methods)}. "
                f"It is for {', '.join(readers)}."
            )


def resumed(task: Task, preset: str, given: Collection[str], runs: Sequence[RunFolder]) -> Task:
    """The task with any stored run's values for the settings that both leave to their defaults.

    One that the run chose must be given again, or a command without --blind would pass a blind
    run off as its own. Paths stay as they are, and steps only grow.
    """
    if (stored := find_stored(type(task), runs)) is None:
        return task
    names = [name for name in left_to_defaults(stored, runs) if name not in given]
    kept = _kept(task, stored, preset, names)
    task = dataclasses.replace(task, **kept)

    # The trainer checks too, but cannot tell a flag that names the default from no flag.
    def check() -> None:
        for run in (run for run in runs if run.has("config")):
            check_settings(run, task, run.config()["seed"])

    on_first(check)
    if is_first():
        tell_kept(task, kept)
    return task


def _kept(task: Task, stored: Task, preset: str, names: Collection[str]) -> dict[str, Any]:
    distance = {name: len(each) for name, each in differences(stored).items()}
    # A run that is nearer to another preset had that one.
    if distance.get(preset, 0) > min(distance.values(), default=0):
        return {}
    before, now = fixed_settings(stored), fixed_settings(task)
    changed = [name for name in names if name != "steps" and before[name] != now[name]]
    longer = ["steps"] if "steps" in names and stored.steps > task.steps else []
    return {name: getattr(stored, name) for name in [*changed, *longer]}
