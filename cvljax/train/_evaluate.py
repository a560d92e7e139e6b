"""Use a stored run. Nothing here writes to its folder, or needs another process."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from cvljax._io.errors import InputError, MissingError
from cvljax._io.run_folder import FORMAT, RunFolder
from cvljax._io.storage import Location
from cvljax._io.terminal import say
from cvljax.report import Section
from cvljax.report._audit import Audit
from cvljax.report._findings import located
from cvljax.report._page import write_page
from cvljax.train._advice import advice
from cvljax.train._batches import Loaded, load
from cvljax.train._config import movable, stored_task
from cvljax.train._hosts import own_copy
from cvljax.train._saving.checkpoints import (
    Checkpoints,
    Damaged,
    Position,
    from_arrays,
    require_fitting,
)
from cvljax.train._scores import examine, score
from cvljax.train._steps import Stepper, Weights, make_mesh
from cvljax.train._task import Task, Trained


def _restore(task: Task, run: RunFolder, mesh: Mesh) -> tuple[Stepper, Weights, Position]:
    checkpoints = Checkpoints(run.checkpoints)
    if not (steps := checkpoints.steps()):
        first = "Remove result.json, and repeat" if run.has("result") else "Repeat"
        raise InputError(
            f"{run.checkpoints} holds no checkpoint. {first} the command that trains it."
        )
    try:
        position, parts = checkpoints.read(steps[-1], ("last", "best"))
    except Damaged as error:
        raise InputError(
            f"{error}\nRepeat the command that trains it, which goes on from the checkpoint before."
        ) from None
    stepper = Stepper(task, run.info(), mesh)
    arrays = parts["last" if position.last_is_best else "best"]
    like = stepper.initial_state(0).weights
    require_fitting(arrays, like, run.checkpoints)
    return stepper, from_arrays(arrays, like), position


def load_model(task_type: type[Task], run: Location) -> Any:
    """The model of a run of `task_type`, with its chosen weights."""
    return Run(task_type, run).model


class Run:
    """A stored run, from `load_run`. Its weights are read once, and its calls compiled once.

    Attributes:
        task: The run's settings.
        model: Its model, with the chosen weights.
    """

    def __init__(self, task_type: type[Task], run: Location, data: Location | None = None) -> None:
        folder = RunFolder(Path(run).expanduser())
        self.task, self._name = stored_task(task_type, folder), folder.path.resolve().name
        stepper, weights, _ = _restore(self.task, folder, make_mesh(1, alone=True))
        self.model, place = stepper.model(weights), data or folder.config()["data"]["path"]
        self._trained = Trained(self.model, folder.info(), place and Path(place).expanduser())

    def _ask(self, command: str, query: dict[str, Any]) -> Any:
        kind = query_type(type(self.task), command)
        try:
            asked = kind(**query)
        except TypeError as error:
            names = ", ".join(field.name for field in dataclasses.fields(kind))
            raise InputError(f"{command} takes {names} for {self.task.name}: {error}.") from None
        return getattr(self.task, command)(self._trained, asked)

    def predict(self, **query: Any) -> list[dict[str, Any]]:
        """As `cvljax.train.predict`."""
        return [dict(row) for row in self._ask("predict", query)]

    def explain(self, out: Location, **query: Any) -> list[Section]:
        """As `cvljax.train.explain`."""
        sections = list(self._ask("explain", query))
        write_page(f"{self.task.name}: {self._name}", sections, Path(out).expanduser())
        return sections


def load_run(task_type: type[Task], run: Location, *, data: Location | None = None) -> Run:
    """A run of `task_type`, to ask many times. `data` is where its data is now, if it has moved."""
    return Run(task_type, run, data)


def query_type(task_type: type[Task], command: str) -> type:
    if command not in task_type.queries:
        raise InputError(f"The task {task_type.name} has no {command} command.")
    return task_type.queries[command]


def predict(
    task_type: type[Task], run: Location, *, data: Location | None = None, **query: Any
) -> list[dict[str, Any]]:
    """What `cvljax predict` prints, as rows. `query` holds the task's flags for that command.

    `data` is where the run's data is now, if the task needs it and it has moved.
    """
    return Run(task_type, run, data).predict(**query)


def explain(
    task_type: type[Task],
    run: Location,
    out: Location,
    *,
    data: Location | None = None,
    **query: Any,
) -> list[Section]:
    """Write the page of `cvljax explain` to `out`, and return its content. See `predict`.

    If `out` is NAME.svg, only the figures are written: there, to NAME-2.svg, and so on.
    """
    return Run(task_type, run, data).explain(out, **query)


def _load(
    task_type: type[Task], folder: RunFolder, data: Location | None, verbose: bool, paths: Any
) -> tuple[Task, Loaded]:
    """The run's task, and its own data or other data."""
    task, stored = stored_task(task_type, folder, **paths), folder.config()["data"]
    fields, loaded = dataclasses.fields(task), None
    inside: Any = {f.name: None for f in fields if f.metadata.get("inside") and f.name not in paths}
    is_other = data is not None and str(Path(data).expanduser().resolve()) != stored["path"]
    if is_other and any(getattr(task, name) for name in inside):
        # Other data's own images come before the run's, which may have the same names.
        with contextlib.suppress(MissingError):
            loaded = load(own := dataclasses.replace(task, **inside), data, folder.info())
            task = own
    loaded = loaded or load(task, stored["path"] if data is None else data, folder.info())
    if verbose:
        for note in loaded.notes:
            say(note)
        if loaded.fingerprint != stored["fingerprint"].partition("+")[0]:
            say("This is not the data that the run was trained with.")
    return task, loaded


def audit(
    task_type: type[Task],
    run: Location,
    out: Location | None = None,
    *,
    data: Location | None = None,
    split: Sequence[str] = (),
    budget: int | None = None,
    seed: int = 0,
    verbose: bool = True,
    **paths: Any,
) -> Audit:
    """Audit a run for shortcuts, as `cvljax audit RUN` does.

    Args:
        task_type: The class of the run's task.
        run: The run folder.
        out: The page to write, if any.
        data: As for `evaluate`.
        split: The splits to audit together; by default all but `train`.
        budget: The most inputs to ask the model.
        seed: Draws the replacements.
        verbose: As for `evaluate`.
        paths: As for `evaluate`, such as `group_by`.
    """
    if task_type.audit is Task.audit:
        raise InputError(f"An audit needs a pair of inputs, which the task {task_type.name} lacks.")
    folder = RunFolder(Path(run).expanduser())
    if data is not None and "natural" in movable(task_type) and "natural" not in split:
        paths = {"natural": None, **paths}
    task, loaded = _load(task_type, folder, data, verbose, paths)
    trained = Trained(load_model(task_type, run), loaded.info, loaded.path)
    names = [split] if isinstance(split, str) else split
    if (found := task.audit(trained, loaded.splits, names=names, budget=budget, seed=seed)) is None:
        raise InputError("An audit needs examples that differ.")
    subject = f"{folder.path.resolve().name} ({found.subject}), on {' and '.join(found.splits)}"
    next_steps = located(advice(task, found, folder.path, loaded.path), folder.path)
    found = dataclasses.replace(found, subject=subject, advice=next_steps)
    if out is not None:
        found.write(out)
    return found


def evaluate(
    task_type: type[Task],
    run: Location,
    *,
    data: Location | None = None,
    devices: int | None = None,
    verbose: bool = True,
    **paths: Location,
) -> dict[str, Any]:
    """Score a run's chosen weights on every split but `train`, or on all of new data.

    Args:
        task_type: The class of the run's task.
        run: The run folder. The run need not have finished.
        data: Other data, or the same data in another place; by default what the run read.
        devices: How many devices share each batch; all of them by default.
        verbose: Whether to show notes on the data, on standard error.
        paths: New values for the task's settings that may move, such as `images`.

    Returns:
        A dictionary shaped like result.json.
    """
    folder = RunFolder(Path(run).expanduser())
    (task, loaded), config = _load(task_type, folder, data, verbose, paths), folder.config()
    stepper, weights, position = _restore(task, folder, make_mesh(devices, alone=True))
    return {
        "format": FORMAT,
        **{name: config[name] for name in ("task", "method", "seed")},
        "steps": position.step,
        "selected_step": position.selected_step,
        "choose_weights": task.choose_weights,
        **score(stepper, weights, loaded, config["seed"]),
        **examine(stepper, stepper.model(own_copy(weights)), loaded, folder.path)[0],
        "warnings": list(task.review(folder.rows(position.rows))),
    }
