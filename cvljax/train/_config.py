"""A run's config.json, and the rule for what may change when the run resumes."""

import dataclasses
import json
import os
import typing
from pathlib import Path
from typing import Any, TypeVar

import flax
import jax

import cvljax
from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax.train._batches import Loaded
from cvljax.train._task import Task

T = TypeVar("T", bound=Task)


def _locations(kind: type[Task]) -> set[str]:
    hints = typing.get_type_hints(kind)
    return {name for name, hint in hints.items() if Path in (hint, *typing.get_args(hint))}


def movable(kind: type[Task]) -> set[str]:
    """The settings that may differ from a stored run's."""
    marked = (field.name for field in dataclasses.fields(kind) if field.metadata.get("movable"))
    return {*_locations(kind), *marked}


def _settings(task: Task) -> dict[str, Any]:
    settings = {}
    for name, value in dataclasses.asdict(task).items():
        if value is not None and name in _locations(type(task)):
            value = os.fspath(Path(value).resolve())
        try:
            settings[name] = json.loads(json.dumps(value))
        except TypeError:
            raise InputError(
                f"The setting {name} cannot be stored: use a number, text, a path or a tuple."
            ) from None
    return settings


def fixed_settings(task: Task) -> dict[str, Any]:
    return {k: v for k, v in _settings(task).items() if k not in movable(type(task))}


def stored_task(kind: type[T], run: RunFolder, **locations: Any) -> T:
    """The run's task. A setting that did not exist when it was stored takes its default."""
    config = run.config()
    if config["task"] != kind.name:
        raise InputError(f"{run.path} holds a run of {config['task']}, not of {kind.name}.")
    settings = dict(config["settings"])
    if unknown := set(settings) - {field.name for field in dataclasses.fields(kind)}:
        raise InputError(
            f"{run.path / 'config.json'} has settings that {kind.name} lacks: "
            f"{', '.join(sorted(unknown))}."
        )
    paths = _locations(kind)
    if fixed := set(locations) - movable(kind):
        raise InputError(f"{kind.name} has no setting {', '.join(sorted(fixed))} that is a path.")
    for name, value in {**settings, **locations}.items():
        if isinstance(value, list):
            value = tuple(value)
        settings[name] = Path(value) if name in paths and value is not None else value
    try:
        return kind(**settings)
    except TypeError as error:
        raise InputError(f"{run.path / 'config.json'} has a bad setting: {error}.") from None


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
            raise InputError(
                f"{run.path} was trained on other data than {data.path or 'the generated set'} "
                f"holds now (it read {config['data']['path'] or 'generated data'}). "
                "Use that data, or another --out."
            )
        if task.steps > config["steps"]:
            run.forget_result()
        original = dataclasses.replace(task, steps=config["settings"]["steps"])
    else:
        original = task
    config = {
        "task": task.name,
        "class": f"{type(task).__module__}:{type(task).__qualname__}",
        "method": task.method,
        "seed": seed,
        "steps": task.steps,
        "settings": _settings(original),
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
