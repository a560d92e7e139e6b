"""The HTML report."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from cvljax._errors import InputError
from cvljax._run_folder import RunFolder, write_text
from cvljax.report._curves import Log, cost_curves, curves
from cvljax.report._plots import Picture
from cvljax.report._summary import Table, caption, seconds_per_step, summarize, tables


def write_report(runs: Iterable[str | os.PathLike[str]], path: str | os.PathLike[str]) -> None:
    """Write one self-contained HTML file with the tables and curves of finished runs.

    Each task gets a section, in which each method is averaged over its seeds.
    """
    by_task: dict[str, list[RunFolder]] = {}
    for run in map(RunFolder, map(Path, runs)):
        by_task.setdefault(run.config()["task"], []).append(run)
    if not by_task:
        raise InputError("A report needs at least one run.")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cvljax.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    sections = [_section(group) for group in by_task.values()]
    write_text(Path(path), templates.get_template("page.html").render(sections=sections))


def _section(runs: list[RunFolder]) -> dict[str, Any]:
    summary = summarize(run.path for run in runs)
    logs: dict[str, list[Log]] = {}
    settings: dict[str, dict[str, Any]] = {}
    for run in runs:
        config = run.config()
        logs.setdefault(config["method"], []).append(run.rows())
        settings[config["method"]] = {**config["settings"], "steps": config["steps"]}
    names = dict.fromkeys(name for each in settings.values() for name in each if name != "method")
    rows = [[name, *(str(each.get(name, "")) for each in settings.values())] for name in names]
    chosen, warnings = [], []
    pictures: dict[tuple[str, str], Picture] = {}
    for run in runs:
        result, pace = run.result(), seconds_per_step(run.rows())
        label = f"{result['method']}, seed {result['seed']}"
        facts = [str(result[key]) for key in ("method", "seed", "steps", "selected_step")]
        chosen.append([*facts, "" if pace is None else f"{pace:.3g}"])
        warnings += [f"{label}: {warning}" for warning in result.get("warnings", ())]
        for title, png in run.pictures().items():
            picture = Picture(f"{title}: {label}", f"data:image/png;base64,{png}")
            pictures.setdefault((title, result["method"]), picture)
    return {
        "task": summary["task"],
        "data": runs[0].config()["data"],
        "caption": caption(summary),
        "tables": tables(summary),
        "warnings": warnings,
        "curves": cost_curves(logs) + curves(logs),
        "pictures": list(pictures.values()),
        "banded": len(runs) > len(logs),
        "details": [
            Table(
                "Runs",
                ["method", "seed", "steps", "step chosen on val", "seconds per step"],
                chosen,
            ),
            Table("Settings", ["setting", *settings], rows),
        ],
    }
