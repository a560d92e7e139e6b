"""Tables for the terminal."""

from collections.abc import Iterable
from typing import Any

import rich.table
from rich import box
from rich.console import Console

from cvljax._io.terminal import inert
from cvljax.report._summary import Table, caption, tables


def print_tables(shown: Iterable[Table], note: str = "") -> None:
    # A fixed width: a narrow terminal should wrap lines, never cut digits.
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    for table in shown:
        grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, name in enumerate(table.header):
            grid.add_column(inert(name), justify="right" if index else "left")
        for row in table.rows:
            grid.add_row(*map(inert, row))
        console.print(inert(f"\n{table.title}"), style="bold")
        console.print(grid)
    if note:
        console.print(f"\n{note}")


def print_summary(summary: dict[str, Any]) -> None:
    """Print the tables of a `summarize` result on standard output."""
    titled = (t._replace(title=f"{summary['task']}: {t.title}") for t in tables(summary))
    print_tables(titled, caption(summary))
