"""Tables for the terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from cvljax.report._summary import caption, tables


def print_summary(summary: dict[str, Any]) -> None:
    """Print the tables of a `summarize` result on standard output."""
    # A fixed width: a narrow terminal should wrap lines, never cut digits.
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    for table in tables(summary):
        shown = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, name in enumerate(table.header):
            shown.add_column(name, justify="right" if index else "left")
        for row in table.rows:
            shown.add_row(*row)
        console.print(f"\n{summary['task']}: {table.title}", style="bold")
        console.print(shown)
    console.print(f"\n{caption(summary)}")
