"""Train several methods over several seeds."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError
from cvljax._io.run_folder import FORMAT, RunFolder, write_json
from cvljax._io.storage import Location
from cvljax._io.terminal import say
from cvljax.report import summarize, write_report
from cvljax.train import _hosts
from cvljax.train._batches import load
from cvljax.train._config import keep_older
from cvljax.train._fit import check_run, fit_loaded
from cvljax.train._loop import Logging
from cvljax.train._steps import Stepper, make_mesh
from cvljax.train._task import Task


def run_folders(out: Path, method: str, seeds: int) -> list[RunFolder]:
    return [RunFolder(out / f"{method}-seed{seed}") for seed in range(seeds)]


def compare(
    tasks: Sequence[Task],
    out: Location,
    *,
    seeds: int = 3,
    data: Location | None = None,
    devices: int | None = None,
    log_every: int = 50,
    checkpoint_every: int | None = None,
    verbose: bool = True,
) -> dict[str, Any]:
    """Run `fit` for each method and seed, and report each metric's mean and spread.

    Finished runs are kept and unfinished ones resume. The other arguments are those of `fit`.

    Args:
        tasks: One task per method.
        out: Receives a folder `METHOD-seedN` per run, comparison.json and report.html.
        seeds: The number of seeds, counted from 0.

    Returns:
        The content of comparison.json; see `cvljax.report.summarize`.
    """
    folder, mesh = Path(out).expanduser(), make_mesh(devices)
    logging = Logging(log_every, checkpoint_every, verbose and _hosts.is_first())
    methods = [task.method for task in tasks]
    if not tasks or len(set(methods)) < len(methods) or len({task.name for task in tasks}) > 1:
        raise InputError(f"compare needs different methods of one task, not {methods}.")
    if seeds < 1:
        raise InputError(f"seeds must be positive, not {seeds}.")
    if RunFolder(folder).has("config") or folder.is_file():
        raise InputError(f"{folder} is a single run or a file. Choose another --out.")
    runs = {method: run_folders(folder, method, seeds) for method in methods}
    tasks = [keep_older(task, runs[task.method], logging.verbose) for task in tasks]
    # Refuse now, not after hours of the earlier runs.
    for task in tasks:
        for seed in range(seeds):
            check_run(runs[task.method][seed], task, seed, data)

    told: set[str] = set()
    for task in tasks:
        loaded = _hosts.together(functools.partial(load, task, data))
        for note in loaded.notes:
            if logging.verbose and note not in told:
                say(note)
                told.add(note)
        stepper = Stepper(task, loaded.info, mesh)
        for seed in range(seeds):
            fit_loaded(stepper, runs[task.method][seed], loaded, seed, logging)

    def conclude() -> dict[str, Any]:
        paths = [run.path for own in runs.values() for run in own]
        summary = {"format": FORMAT, **summarize(paths)}
        write_json(folder / "comparison.json", summary)
        write_report(paths, folder / "report.html")
        return summary

    return _hosts.on_first(conclude)
