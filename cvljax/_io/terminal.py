"""Progress bars and notes. They go to standard error, which leaves standard output to results."""

import contextlib
import re
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from rich.table import Column

# Users' text, such as a file name with brackets, must not be read as markup.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def inert(text: str) -> str:
    """With control characters spelled out, so that users' text cannot command the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda x: ascii(x[0])[1:-1], text)


def say(text: str) -> None:
    _console.print(inert(text))


@contextlib.contextmanager
def progress_bar(
    title: str, total: int | None, start: int = 0, *, show: bool = True
) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes the amount done and a short status."""
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=12),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        # On a narrow terminal, the status alone is cut.
        progress.TextColumn(
            "{task.fields[status]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        ),
        console=_console,
        expand=True,
        disable=not show,
        refresh_per_second=4,
    ) as bar:
        line = bar.add_task(title, total=total, completed=start, status="")
        yield lambda done, status: bar.update(line, completed=done, status=status)
