"""Use a stored run. Nothing here writes to its folder."""

from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from cvljax._errors import InputError
from cvljax._run_folder import FORMAT, RunFolder
from cvljax._terminal import say
from cvljax.train._batches import Location, load
from cvljax.train._checkpoints import Checkpoints, Position
from cvljax.train._config import stored_task
from cvljax.train._steps import Stepper, Weights, make_mesh
from cvljax.train._task import Task


def _restore(task: Task, run: RunFolder, mesh: Mesh) -> tuple[Stepper, Weights, Position]:
    if run.checkpoints.is_dir():
        with Checkpoints(run.checkpoints, read_only=True) as checkpoints:
            if position := checkpoints.position():
                stepper = Stepper(task, run.info(), mesh)
                like = stepper.initial_state(0).weights
                return stepper, checkpoints.selected(position, like), position
    first = "Remove result.json, and repeat" if run.has("result") else "Repeat"
    raise InputError(f"{run.checkpoints} holds no checkpoint. {first} the command that trains it.")


def load_model(task_type: type[Task], run: Location) -> Any:
    """The model of a run of `task_type`, with the weights that did best on validation."""
    folder = RunFolder(Path(run).expanduser())
    stepper, weights, _ = _restore(stored_task(task_type, folder), folder, make_mesh(1))
    return stepper.model(weights)


def evaluate(
    task_type: type[Task],
    run: Location,
    *,
    data: Location | None = None,
    devices: int | None = None,
    verbose: bool = True,
    **paths: Location,
) -> dict[str, Any]:
    """Score a run's chosen weights on every split but `train`.

    Args:
        task_type: The class of the run's task.
        run: The run folder. The run need not have finished.
        data: Other data, or the same data in another place; by default what the run read.
        devices: How many devices share each batch; all of them by default.
        verbose: Whether to show notes on the data, on standard error.
        paths: New values for the task's settings that are paths, such as `images`.

    Returns:
        A dictionary shaped like result.json.
    """
    folder = RunFolder(Path(run).expanduser())
    task, config = stored_task(task_type, folder, **paths), folder.config()
    stepper, weights, position = _restore(task, folder, make_mesh(devices))
    loaded = load(task, config["data"]["path"] if data is None else data, folder.info())
    if verbose:
        for note in loaded.notes:
            say(note)
        if loaded.fingerprint != config["data"]["fingerprint"]:
            say("This is not the data that the run was trained with.")
    return {
        "format": FORMAT,
        **{name: config[name] for name in ("task", "method", "seed")},
        "steps": position.step,
        "selected_step": position.selected_step,
        "metrics": stepper.report(weights, loaded, config["seed"]),
        "warnings": list(task.review(folder.rows(position.rows))),
    }
