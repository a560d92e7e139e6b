"""Tables for the terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.console import Console

from cvljax._io.run_folder import RunFolder
from cvljax._io.terminal import inert
from cvljax.report._audit import SURVIVAL, in_words
from cvljax.report._findings import findings
from cvljax.report._summary import Table, as_table, caption, summarize_results, tables


def print_tables(shown: Iterable[Table], note: str = "") -> None:
    # A fixed width: a narrow terminal should wrap lines, never cut digits.
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    for table in shown:
        grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, name in enumerate(table.header):
            grid.add_column(inert(name), justify="right" if index else "left")
        for row in table.rows:
            grid.add_row(*(inert(re.sub(r"\n(n = [\d,]+)$", r" (\1)", cell)) for cell in row))
        console.print(inert(f"\n{table.title}"), style="bold")
        console.print(grid)
    if note:
        console.print(f"\n{note}")


def print_summary(summary: dict[str, Any]) -> None:
    """Print the tables of a `summarize` result on standard output."""
    titled = (t._replace(title=f"{summary['task']}: {t.title}") for t in tables(summary))
    print_tables(titled, caption(summary))


def _print_findings(results: list[dict[str, Any]], folders: Sequence[Path]) -> None:
    sentences, advice, _ = findings(results, folders)
    print(f"\n{in_words(sentences, advice)}")


def print_result(folder: Path, result: dict[str, Any], own: Mapping[str, Any]) -> None:
    """One run's scores, those of its `own` tables, and last what it all comes to."""
    print_summary(summarize_results([result]))
    print_tables(as_table(title, rows) for title, rows in own.items() if rows and title != SURVIVAL)
    _print_findings([result], [folder])


def print_comparison(runs: Sequence[RunFolder]) -> None:
    print_summary(summarize_results(results := [run.result() for run in runs]))
    _print_findings(results, [run.path for run in runs])
