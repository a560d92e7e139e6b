"""A table whose rows have fixed settings: nothing is tuned, and every row gets the same seeds."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cvljax import report, train
from cvljax._io.run_folder import RunFolder
from experiments._pool import each_result
from experiments._results import RESULTS, machine

Rows = dict[str, dict[str, Any]]
More = Callable[[list[RunFolder]], dict[str, Any]]
"""Further figures, from a row's finished runs."""

_CURVES: tuple[str, ...] = ("step", "u_image", "u_question", "u_text", "weight", "loss_variance")
_CURVES += ("loss_variance_ordinary", "loss_variance_reweighted")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    preset: str = "cpu"
    steps: int | None = None
    """Another budget than the preset's."""
    seeds: int = 3
    rows: tuple[str, ...] = ()
    """The rows to run; all by default."""
    out: Path = Path("runs")
    """Where the run folders go. Finished runs are skipped, and tables share them."""
    workers: int = 1
    """How many rows train at once."""


def _run_row(
    task: train.Task, data: Path | None, folder: Path, seeds: int, more: More
) -> dict[str, Any]:
    quiet: Any = {"verbose": False, "checkpoint_every": 5000, "log_every": 100}
    row = train.compare([task], folder, seeds=seeds, data=data, **quiet)["methods"][task.method]
    runs = [RunFolder(folder / f"{task.method}-seed{seed}") for seed in row["seeds"]]
    logs = [[line for line in run.rows() if line["split"] == "train"] for run in runs]
    training = {
        name: [
            round(statistics.fmean(line[name] for line in lines), 4)
            for lines in zip(*logs, strict=True)
        ]
        for name in _CURVES
        if name in logs[0][0]
    }
    return {"machine": machine(), **row, "training": training, **more(runs)}


def run_rows(
    task: str,
    make: Callable[..., train.Task],
    rows: Rows,
    data: Path | None,
    options: Options,
    more: More,
) -> tuple[Rows, Path]:
    """Train `make(**row)` for each row. Returns the rows with results, and the runs' folder."""
    if unknown := set(options.rows) - set(rows):
        raise SystemExit(f"There is no row {unknown.pop()}. Choose from {', '.join(rows)}.")
    name = f"{task}-{data.resolve().name if data else 'generated'}-{options.preset}"
    name += f"-{options.steps}" if options.steps else ""
    budget, jobs = {"steps": options.steps} if options.steps else {}, {}
    for label in options.rows or rows:
        own = make(**{**budget, **rows[label]})
        folder = options.out / name / label.replace(" ", "-")
        jobs[label] = functools.partial(_run_row, own, data, folder, options.seeds, more)
    path, table = RESULTS / f"{name}.json", {}
    for label, row in each_result(jobs, options.workers):
        table = json.loads(path.read_text()) if path.exists() else {}
        if len(row["seeds"]) >= len(table.get(label, {}).get("seeds", ())):
            table[label] = {"settings": rows[label], **row}
        lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(table[k])}" for k in sorted(table))
        path.write_text(f"{{\n{lines}\n}}\n")
        print(f"Wrote {label} to {path}", flush=True)
    done = {label: table[label] for label in rows if label in table}
    report.print_summary({"task": name, "methods": done})
    return done, options.out / name
