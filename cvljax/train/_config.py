"""A run's config.json, and the rule for what may change when the run resumes."""

import contextlib
import dataclasses
import json
import math
import os
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import flax
import jax

import cvljax
from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax._io.terminal import say
from cvljax.train import _hosts
from cvljax.train._batches import Loaded
from cvljax.train._task import Task, alternatives, preset_names

T = TypeVar("T", bound=Task)


def _holds(hint: Any, kind: Any) -> bool:
    """Whether the type is `kind`, or has it at any depth, as a union or a tuple may."""
    return hint == kind or any(_holds(part, kind) for part in typing.get_args(hint))


def _hints(kind: type[Task]) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def movable(kind: type[Task]) -> set[str]:
    """The settings that may differ from a stored run's."""
    marked = (field.name for field in dataclasses.fields(kind) if field.metadata.get("movable"))
    return {*(name for name, hint in _hints(kind).items() if _holds(hint, Path)), *marked}


def _to_json(value: Any, hint: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json(item, hint) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_to_json(item, hint) for item in value]
    if isinstance(value, os.PathLike) or (isinstance(value, str) and Path in alternatives(hint)):
        return os.fspath(Path(value).resolve())
    # JSON has no infinity, so it is stored as the command line spells it.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _from_json(value: Any, hint: Any) -> Any:
    if isinstance(value, list):
        return tuple(_from_json(item, hint) for item in value)
    if isinstance(value, dict):
        return {key: _from_json(item, hint) for key, item in value.items()}
    is_text = not _holds(hint, float) and any(_holds(hint, kind) for kind in (str, Path, value))
    return float(value) if value in ("inf", "-inf", "nan") and not is_text else value


def _settings(task: Task) -> dict[str, Any]:
    settings, hints = {}, _hints(type(task))
    for name, value in dataclasses.asdict(task).items():
        try:
            settings[name] = json.loads(json.dumps(_to_json(value, hints[name]), allow_nan=False))
        except (TypeError, ValueError):
            raise InputError(
                f"The setting {name} cannot be stored: use a number, text, a path or a tuple."
            ) from None
    return settings


def fixed_settings(task: Task) -> dict[str, Any]:
    free = movable(type(task))
    if task.choose_weights == "worst-group":
        free.discard("group_by")
    return {name: value for name, value in _settings(task).items() if name not in free}


def differences(task: Task) -> dict[str, list[str]]:
    """For each preset, the task's settings that differ from it. Runs do not store their preset."""
    found, own = {}, fixed_settings(task)
    for name in preset_names(type(task)):
        # A user's preset need not suit every method, nor give every setting.
        with contextlib.suppress(InputError, TypeError):
            usual = _settings(task.from_preset(name, method=task.method))
            found[name] = [key for key, value in own.items() if usual[key] != value]
    return found


def _chosen(task: Task) -> list[str]:
    """The settings that are not today's defaults."""
    chosen = min(differences(task).values(), key=len, default=list(fixed_settings(task)))
    return [*chosen, *["method"] * (task.method != task.methods[0])]


def _first_stored(runs: Sequence[RunFolder]) -> tuple[int, dict[str, Any]] | None:
    """In every process, the index and the config of the first of these runs that exists."""
    stored = ((index, run.config()) for index, run in enumerate(runs) if run.has("config"))
    return _hosts.on_first(lambda: next(stored, None))


def left_to_defaults(task: Task, runs: Sequence[RunFolder]) -> list[str]:
    """In every process, the stored task's settings that its first command did not choose."""
    if (found := _first_stored(runs)) is None:
        return []
    config = found[1]
    settings = fixed_settings(task)
    if config["steps"] != config["settings"]["steps"]:
        del settings["steps"]
    if "chosen" in config:
        return [name for name in settings if name not in config["chosen"]]
    # An older run does not say. A release may tune a number, but no switch or choice has changed.
    older = _when_absent(type(task))
    return [name for name, x in settings.items() if type(x) in (int, float) or name in older]


def _when_absent(kind: type[Task]) -> dict[str, Any]:
    fields = dataclasses.fields(kind)
    return {field.name: field.metadata["absent"] for field in fields if "absent" in field.metadata}


def _stored_settings(kind: type[Task], run: RunFolder, config: dict[str, Any]) -> dict[str, Any]:
    if config["task"] != kind.name:
        raise InputError(f"{run.path} holds a run of {config['task']}, not of {kind.name}.")
    settings, hints = config["settings"], _hints(kind)
    if unknown := set(settings) - set(hints):
        raise InputError(
            f"{run.path / 'config.json'} has settings that {kind.name} lacks: "
            f"{', '.join(sorted(unknown))}."
        )
    return _when_absent(kind) | {name: _from_json(x, hints[name]) for name, x in settings.items()}


def _make(kind: type[T], run: RunFolder, settings: dict[str, Any]) -> T:
    try:
        return kind(**settings)
    except TypeError as error:
        raise InputError(f"{run.path / 'config.json'} has a bad setting: {error}.") from None


def stored_task(kind: type[T], run: RunFolder, **locations: Any) -> T:
    """The run's task, with new values for some of the settings that may move."""
    settings = _stored_settings(kind, run, run.config())
    if fixed := set(locations) - movable(kind):
        raise InputError(f"{kind.name} has no setting {', '.join(sorted(fixed))} that is a path.")
    return _make(kind, run, settings | locations)


def find_stored(kind: type[T], runs: Sequence[RunFolder]) -> T | None:
    """In every process, the task of the first of these runs that exists, with its latest steps."""
    if (found := _first_stored(runs)) is None:
        return None
    run, config = runs[found[0]], found[1]
    return _make(kind, run, _stored_settings(kind, run, config) | {"steps": config["steps"]})


def keep_older(task: T, runs: Sequence[RunFolder], verbose: bool) -> T:
    """The task, but where it has the default of a setting that the runs predate, their value."""
    kind, older = type(task), _when_absent(type(task))
    if not older or (stored := find_stored(kind, runs)) is None:
        return task
    kept = {
        name: value
        for name, value in older.items()
        if getattr(stored, name) == value != getattr(task, name) == getattr(kind, name)
    }
    if verbose:
        tell_kept(task, kept)
    return dataclasses.replace(task, **kept)


def tell_kept(task: Task, kept: dict[str, Any]) -> None:
    """Name the stored settings that replace the defaults, if the method reads them."""
    unused = Task.unused_settings(task, None)
    if listed := [f"{name} = {value}" for name, value in kept.items() if name not in unused]:
        say(f"The stored run keeps its own settings: {', '.join(listed)}.")


def check_settings(run: RunFolder, task: Task, seed: int) -> None:
    """Refuse a folder that holds anything but an earlier start of this very run."""
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be in [0, 2**32), not {seed}.")
    if not run.has("config"):
        if run.path.is_file():
            raise InputError(f"{run.path} is a file, but a run needs a folder.")
        ours = ("checkpoints", "metrics.jsonl", "result.json", "report.html", "data.json")
        if taken := [name for name in ours if (run.path / name).exists()]:
            raise InputError(
                f"{run.path} has no config.json, but holds {', '.join(taken)}, which a run would "
                "overwrite. Choose another --out."
            )
        return
    config = run.config()
    before = {**_settings(stored_task(type(task), run)), "seed": config["seed"]}
    now = {**fixed_settings(task), "seed": seed}
    changes = [
        f"  {name} was {before[name]}, and is now {value}"
        for name, value in now.items()
        if name != "steps" and value != before[name]
    ]
    if task.steps < config["steps"]:
        changes.append(f"  steps was {config['steps']}, and may only grow, but is now {task.steps}")
    if changes:
        heading = f"{run.path} holds a run with other settings. Repeat them, or use another --out."
        raise InputError("\n".join([heading, *changes]))


def open_run(run: RunFolder, task: Task, seed: int, data: Loaded) -> int:
    """Create or update config.json. Returns the run's original number of steps."""
    if run.has("config"):
        config = run.config()
        if config["data"]["fingerprint"] != data.fingerprint:
            before, now = config["settings"], _settings(task)
            # A flag such as --where may move, but decides what is read.
            changes = "".join(
                f"\n  {name} was {before[name] or None}, and is now {now[name] or None}"
                for name in sorted(movable(type(task)) & before.keys())
                if before[name] != now[name]
            )
            raise InputError(
                f"{run.path} was trained on other data than {data.path or 'the generated set'} "
                f"holds now (it read {config['data']['path'] or 'generated data'}). "
                f"Use that data, or another --out.{changes}"
            )
        if task.steps > config["steps"]:
            run.forget_result()
        original = dataclasses.replace(task, steps=config["settings"]["steps"])
        chosen = {"chosen": config["chosen"]} if "chosen" in config else {}
    else:
        original, chosen = task, {"chosen": _chosen(task)}
    config = {
        "task": task.name,
        "class": f"{type(task).__module__}:{type(task).__qualname__}",
        "method": task.method,
        "seed": seed,
        "steps": task.steps,
        "settings": _settings(original),
        **chosen,
        "unused": sorted(task.unused_settings(data.path)),
        "data": {
            "path": data.path and os.fspath(data.path),
            "fingerprint": data.fingerprint,
            "examples": {name: len(split) for name, split in data.splits.items()},
            "notes": data.notes,
        },
        "versions": {module.__name__: module.__version__ for module in (cvljax, jax, flax)},
    }
    run.write("config", config)
    run.write("data", {"info": data.info})
    return original.steps
