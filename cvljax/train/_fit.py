"""Train one task into one run folder."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from cvljax._io.run_folder import RunFolder
from cvljax._io.storage import Location
from cvljax._io.terminal import say
from cvljax.report import write_report
from cvljax.train import _hosts
from cvljax.train._batches import Loaded, load
from cvljax.train._config import check_settings, fixed_settings, keep_older, open_run
from cvljax.train._loop import Logging, Loop
from cvljax.train._saving.record import Record
from cvljax.train._scores import examine, score
from cvljax.train._steps import Stepper, make_mesh
from cvljax.train._task import Task


def fit(
    task: Task,
    out: Location,
    *,
    data: Location | None = None,
    seed: int = 0,
    devices: int | None = None,
    log_every: int = 50,
    checkpoint_every: int | None = None,
    verbose: bool = True,
    profile: bool = False,
) -> dict[str, Any]:
    """Train `task`, or resume it, and score the chosen weights: by default, the best on `val`.

    After `jax.distributed.initialize`, call it in every process. Only the first uses `out`.

    Args:
        task: The task, with its method and settings.
        out: The run folder. If it holds the same run, that run goes on.
        data: The folder to give `task.load`; `None` for generated data.
        seed: Fixes the initial weights, the order of the examples and all noise.
        devices: How many of each process's devices share a batch; all of them by default.
        log_every: Steps between the training rows of metrics.jsonl.
        checkpoint_every: Steps between checkpoints; by default one per validation.
        verbose: Whether to show notes and a progress bar, on standard error.
        profile: Whether to write a profiler's trace of ten early steps to `out`/profile.

    Returns:
        The content of result.json.

    Raises:
        InputError: A file or setting is wrong, or `out` holds another run or is in use.
        Interrupted: SIGINT or SIGTERM arrived. The run has been saved.
        Diverged: The loss or its gradient is not finite.
        OSError: The folder cannot be written. Its checkpoints are still whole.
    """
    run, mesh = RunFolder(Path(out).expanduser()), make_mesh(devices)
    logging = Logging(log_every, checkpoint_every, verbose and _hosts.is_first(), profile)
    task = keep_older(task, [run], logging.verbose)
    check_run(run, task, seed, data)
    loaded = _hosts.together(lambda: load(task, data))
    for note in loaded.notes if logging.verbose else ():
        say(note)
    return fit_loaded(Stepper(task, loaded.info, mesh), run, loaded, seed, logging)


def check_run(run: RunFolder, task: Task, seed: int, data: Location | None) -> None:
    """Refuse what can be refused before the data is read."""

    def check() -> None:
        check_settings(run, task, seed)
        if run.has("config"):
            with run.lock():
                pass

    _hosts.together(lambda: task.check(None if data is None else Path(data).expanduser()))
    _hosts.on_first(check)


def fit_loaded(
    stepper: Stepper, run: RunFolder, data: Loaded, seed: int, logging: Logging
) -> dict[str, Any]:
    task = stepper.task
    periods = {"log_every": logging.log_every, "checkpoint_every": logging.checkpoint_every}
    _hosts.require_same(seed=seed, data=data.fingerprint, **periods)
    _hosts.require_same(task=task.name, **fixed_settings(task))
    with contextlib.ExitStack() as stack:

        def start() -> int:
            stack.enter_context(run.lock())
            # Another process may have used the folder while this one read the data.
            check_settings(run, task, seed)
            return open_run(run, task, seed, data)

        record = Record(run)
        schedule = record.write(start)
        stack.enter_context(record)
        if not record.is_finished():
            if schedule != task.steps:
                stepper = stepper.with_schedule(schedule)
            loop = Loop(record, stepper, data, seed, logging)
            loop.run_until(task.steps)
            _conclude(record, loop, stepper, data, seed)

        def finish() -> dict[str, Any]:
            if not run.report.exists():
                write_report([run.path], run.report)
            return run.result()

        return record.write(finish)


def _conclude(record: Record, loop: Loop, stepper: Stepper, data: Loaded, seed: int) -> None:
    run, task, scores = record.run, stepper.task, score(stepper, loop.selected, data, seed)

    def write() -> None:
        model = stepper.model(_hosts.own_copy(loop.selected))
        examined, audit = examine(stepper, model, data, run.path)
        result = {
            "task": task.name,
            "method": task.method,
            "seed": seed,
            "steps": loop.position.step,
            "selected_step": loop.position.selected_step,
            "choose_weights": task.choose_weights,
            **scores,
            **examined,
            "warnings": list(task.review(run.rows())),
        }
        run.write_pictures(task.pictures(model, data.splits))
        if audit is not None:
            run.write("audit", dataclasses.asdict(audit))
        run.report.unlink(missing_ok=True)
        run.write("result", result)

    record.write(write)
