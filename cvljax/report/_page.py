"""The HTML report."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax.report._audit import SURVIVAL, Audit, for_page
from cvljax.report._curves import Log, cost_curves, curves
from cvljax.report._findings import findings
from cvljax.report._glossary import legend
from cvljax.report._plots import Picture, animate, embed, save
from cvljax.report._regions import HEAT
from cvljax.report._summary import (
    Table,
    as_table,
    caption,
    number,
    seconds_per_step,
    summarize,
    tables,
)
from cvljax.report._templates import write


def write_report(runs: Iterable[str | os.PathLike[str]], path: str | os.PathLike[str]) -> None:
    """Write one self-contained HTML file with the tables and curves of finished runs.

    Each task gets a section, in which each method is averaged over its seeds.
    """
    by_task: dict[str, list[RunFolder]] = {}
    for run in map(RunFolder, map(Path, runs)):
        by_task.setdefault(run.config()["task"], []).append(run)
    if not by_task:
        raise InputError("A report needs at least one run.")
    write(Path(path), "page.html", sections=[_section(group) for group in by_task.values()])


@dataclasses.dataclass(frozen=True)
class Section:
    """One part of a task's `explain` page. All text is shown as text.

    Attributes:
        title: The heading.
        text: Paragraphs.
        tables: Rows of JSON values, by title.
        figures: Matplotlib figures, by title.
        listings: Drawings in text, by title, which the terminal shows in place of the figures.
        animations: RGB frames `(frames, height, width, 3)`, by title.
        words: Words with their effects in percentage points, which are shown as a heat map.
        legend: What the tables' columns mean, by their names.
    """

    title: str
    text: Sequence[str] = ()
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = dataclasses.field(default_factory=dict)
    figures: Mapping[str, Figure] = dataclasses.field(default_factory=dict)
    listings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    animations: Mapping[str, NDArray[np.uint8]] = dataclasses.field(default_factory=dict)
    words: Sequence[tuple[str, float]] = ()
    legend: Mapping[str, str] = dataclasses.field(default_factory=dict)


def _write_figures(sections: Sequence[Section], path: Path) -> None:
    """One SVG file per figure. The second is NAME-2.svg."""
    figures = [figure for section in sections for figure in section.figures.values()]
    if not figures:
        raise InputError(f"There is no figure to write to {path}. Name an HTML file.")
    paths = [path, *(path.with_stem(f"{path.stem}-{n + 1}") for n in range(1, len(figures)))]
    path.parent.mkdir(parents=True, exist_ok=True)
    for figure, target in zip(figures, paths, strict=True):
        save(figure, target)


def _explained(section: Section, title: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    table = as_table(title, rows)
    return table._replace(
        legend={x: section.legend[x] for x in table.header if x in section.legend}
    )


def write_page(title: str, sections: Sequence[Section], path: Path) -> None:
    if path.suffix.lower() == ".svg":
        _write_figures(sections, path)
        return
    parts = [
        {
            **vars(section),
            "tables": [_explained(section, *each) for each in section.tables.items() if each[1]],
            "figures": [(embed(k, x), x.get_figwidth() < 2) for k, x in section.figures.items()],
            "words": _shaded(section.words),
            "animations": [animate(*each) for each in section.animations.items()],
        }
        for section in sections
    ]
    write(path, "explanation.html", title=title, sections=parts)


def _shaded(words: Sequence[tuple[str, float]]) -> list[tuple[str, str, str]]:
    # Effects of a point or two should look as small as they are.
    most, colours = max([10, *(abs(effect) for _, effect in words)]), matplotlib.colormaps[HEAT]
    return [(x, f"{y:+z.1f}", to_hex(colours(0.5 + 0.25 * y / most))) for x, y in words]


def _settings(runs: list[RunFolder]) -> Table:
    """Those that had an effect."""
    used: dict[str, dict[str, Any]] = {}
    for config in (run.config() for run in runs):
        settings = {**config["settings"], "steps": config["steps"]}
        idle = {"method", *config.get("unused", ())}
        used[config["method"]] = {
            name: ", ".join(map(str, x)) if isinstance(x, list) else x
            for name, x in settings.items()
            if name not in idle and x not in (None, [], "")
        }
    names = dict.fromkeys(name for each in used.values() for name in each)
    rows = [[name, *(str(each.get(name, "")) for each in used.values())] for name in names]
    meaning = "`cvljax train TASK --help` explains each. Those that had no effect are left out."
    return Table("Settings", ["setting", *used], rows, {"setting": meaning})


def _section(runs: list[RunFolder]) -> dict[str, Any]:
    summary = summarize(run.path for run in runs)
    logs: dict[str, list[Log]] = {}
    for run in runs:
        logs.setdefault(run.config()["method"], []).append(run.rows())
    audits: dict[str, tuple[str, Any]] = {}
    chosen, warnings = [], []
    pictures: dict[tuple[str, str], Picture] = {}
    own: dict[str, dict[str, Table]] = {}
    for run in runs:
        result, pace = run.result(), seconds_per_step(run.rows())
        label = f"{result['method']}, seed {result['seed']}"
        facts = [str(result[key]) for key in ("method", "seed", "steps", "selected_step")]
        chosen.append([*facts, "" if pace is None else number(pace)])
        warnings += [f"{label}: {warning}" for warning in result.get("warnings", ())]
        for title, content in result.get("tables", {}).items():
            if content and not (title == SURVIVAL and "audit" in result):
                own.setdefault(title, {}).setdefault(result["method"], as_table(label, content))
        if "audit" in result and (audit := run.audit()) and result["method"] not in audits:
            audits[result["method"]] = label, for_page(Audit(**audit))
        for title, png in run.pictures().items():
            picture = Picture(f"{title}: {label}", f"data:image/png;base64,{png}")
            pictures.setdefault((title, result["method"]), picture)
    scored = [name for table in tables(summary) for name in (table.title, *table.header)]
    scored += [row[0] for table in tables(summary) for row in table.rows]
    explained = legend(name for name in scored if name not in logs)
    logged = (name for seeds in logs.values() for log in seeds for row in log for name in row)
    header = ["method", "seed", "steps", "step scored", "seconds per step"]
    return {
        "task": summary["task"],
        "methods": list(logs),
        "runs": len(runs),
        "findings": findings([run.result() for run in runs], [run.path for run in runs]),
        "legend": explained,
        "logged": legend(x for x in dict.fromkeys(logged) if x not in (*explained, "split")),
        "audits": dict(audits.values()),
        "data": runs[0].config()["data"],
        "caption": caption(summary),
        "tables": tables(summary),
        "warnings": warnings,
        "own": {title: list(by_method.values()) for title, by_method in own.items()},
        "curves": cost_curves(logs) + curves(logs),
        "pictures": list(pictures.values()),
        "banded": len(runs) > len(logs),
        "details": [Table("Runs", header, chosen, legend(header)), _settings(runs)],
    }
