"""A published table: every method gets the same tuning, and then the same seeds."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cvljax import report, train
from cvljax._io.run_folder import RunFolder
from cvljax.report._summary import seconds_per_step
from cvljax.train._config import movable
from experiments._pool import each_result
from experiments._results import RESULTS, machine
from experiments._step_time import time_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    data: Path
    """The folder with the data set's files."""
    preset: str = "cpu"
    """With paper, each method has its published rate and nothing is tuned."""
    seeds: int = 3
    rows: tuple[str, ...] = ()
    """The rows to run; all by default. The others stay in the JSON file as they are."""
    out: Path = Path("runs")
    """Where the run folders go. Finished runs are skipped."""
    workers: int = 1
    """How many rows train at once. Above one, steps are timed afterwards, one row at a time."""


class Row(NamedTuple):
    task: train.Task
    candidates: Sequence[Mapping[str, float]]
    """The settings to choose from."""
    more: Callable[[list[RunFolder]], dict[str, Any]] | None = None
    """Further figures, from the finished runs."""


def rates(*values: float) -> list[dict[str, float]]:
    return [{"learning_rate": value} for value in values]


def run_table(name: str, rows: Mapping[str, Row], options: Options) -> None:
    """Tune each row on validation data with seed 0, and repeat its choice on the other seeds."""
    if unknown := set(options.rows) - set(rows):
        raise SystemExit(f"There is no row {unknown.pop()}. Choose from {', '.join(rows)}.")
    name = f"{name}-{options.preset}"
    path = RESULTS / f"{name}.json"

    def record(label: str, row: dict[str, Any]) -> None:
        # Read only now, so that commands on different rows can share the file.
        table = json.loads(path.read_text()) if path.exists() else {}
        seconds, size = row["seconds_per_step"], rows[label].task.batch_size
        table[label] = {**row, "examples_per_second": seconds and size / seconds}
        path.write_text(
            json.dumps({k: table[k] for k in (*rows, *table) if k in table}, indent=1) + "\n"
        )
        print(f"Wrote {label} to {path}")

    jobs, done = {}, {}
    for label in options.rows or rows:
        own = rows[label]
        if options.preset == "paper":
            own = own._replace(candidates=rates(own.task.learning_rate))
        jobs[label] = functools.partial(_run_row, own, options.out / name / label, options)
    for label, row in each_result(jobs, options.workers):
        done[label] = row if options.workers == 1 else {**row, "seconds_per_step": None}
        record(label, done[label])
    for label, row in done.items() if options.workers > 1 else ():
        task = rows[label].task
        run = options.out / name / label / row["chosen"] / f"{task.method}-seed0"
        record(label, {**row, "seconds_per_step": time_step(type(task), run)})


def _run_row(plan: Row, folder: Path, options: Options) -> dict[str, Any]:
    task, candidates, more = plan
    named = {" ".join(f"{k}={v}" for k, v in each.items()): each for each in candidates}

    def run(name: str, seeds: int) -> dict[str, Any]:
        own = dataclasses.replace(task, **named[name])
        shared: Any = {"data": options.data, "checkpoint_every": 5000}
        summary = train.compare([own], folder / name, seeds=seeds, **shared)
        return summary["methods"][task.method]

    tuning = {}
    # With nothing to choose, the seeds can share one compilation.
    for name in named if len(named) > 1 else ():
        try:
            tuning[name] = run(name, 1)["metrics"]["val"][task.select]["mean"]
        except train.Diverged as error:
            print(error)
    choose = max if task.maximize else min
    best = choose(tuning, key=tuning.__getitem__) if len(named) > 1 else next(iter(named))
    row = run(best, options.seeds)
    runs = [RunFolder(folder / best / f"{task.method}-seed{seed}") for seed in row["seeds"]]
    report.print_summary(report.summarize(run.path for run in runs))
    logs = [run.rows() for run in runs]
    settings = runs[0].config()["settings"]
    return {
        "chosen": best,
        "machine": machine(),
        "settings": {k: v for k, v in settings.items() if k not in movable(type(task))},
        f"tuning, by val {task.select}": {name: tuning.get(name) for name in named},
        "seconds_per_step": statistics.fmean(seconds_per_step(log) or 0 for log in logs),
        "training_calls": _training_calls(logs),
        "warnings": [warning for run in runs for warning in run.result()["warnings"]],
        **row,
        **(more(runs) if more else {}),
    }


def _training_calls(logs: list[list[dict[str, Any]]]) -> float | None:
    rows = [row for log in logs for row in log if row["split"] == "train"]
    calls = [row["decoder_calls"] for row in rows if "decoder_calls" in row]
    return statistics.fmean(calls) if calls else None
