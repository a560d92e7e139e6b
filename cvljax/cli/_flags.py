"""The flags of each command. A task's own settings are added to them from its fields."""

import dataclasses
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cvljax._io.errors import InputError

Options = TypeVar("Options")
Settings = TypeVar("Settings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Common:
    data: Path | None = None
    """A folder with the data set's files, at any depth. Without it, data is generated."""
    out: Path | None = None
    """Where results go; a folder under runs/ by default. Repeat a command to resume it."""
    preset: str = "cpu"
    """quick (seconds), cpu (minutes on two cores) or paper (the published settings)."""
    devices: int | None = None
    """How many devices this process uses; all by default. On a CPU it makes virtual ones."""
    coordinator: str | None = None
    """With several hosts: HOST:PORT, at which process 0 listens."""
    processes: int | None = None
    """With several hosts: how many processes run this command."""
    process_index: int | None = None
    """With several hosts: this one's number, from 0. Only process 0 uses --out."""
    log_every: int = 50
    """Steps between the training rows of metrics.jsonl."""
    checkpoint_every: int | None = None
    """Steps between checkpoints; by default one per validation."""
    quiet: bool = False
    """Show no notes and no progress bars."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(Common):
    seed: int = 0
    """Fixes the initial weights, the order of the examples and all noise."""
    profile: bool = False
    """Write a profiler's trace of ten early steps to the run's folder profile."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compare(Common):
    methods: tuple[str, ...] = ()
    """The methods to run; all of the task's by default."""
    seeds: int = 3
    """The number of seeds per method."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate:
    data: Path | None = None
    """Other data, or where the run's is now."""
    devices: int | None = None
    """How many devices share each batch; all by default."""
    json: bool = False
    """Print JSON, shaped like result.json."""


def replacements(kind: type, names: Iterable[str]) -> Any:
    """Flags for those of a task's settings that may differ from a stored run's."""
    # Imported late, so that `make gpu-check` can collect the tasks' tests without it.
    import tyro

    hints, annotate = typing.get_type_hints(kind), typing.cast(Any, Annotated)
    explained = tyro.conf.arg(help="In place of the run's own setting; see `cvljax train TASK -h`.")
    fields = [(name, annotate[hints[name] | None, explained], None) for name in sorted(names)]
    return dataclasses.make_dataclass("Replacements", fields)()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict:
    data: Path | None = None
    """Where the run's data is now."""
    out: Path | None = None
    """A file to write the result to: NAME.json, NAME.csv, NAME.tsv, or the task's own format."""
    json: bool = False
    """Give JSON in place of a table or the task's own format."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explain:
    data: Path | None = None
    """Where the run's data is now."""
    out: Path = Path("explanation.html")
    """The page to write, or NAME.svg for its figures alone; the second is then NAME-2.svg."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit:
    data: Path | None = None
    """The examples to ask, best with their answers. For a run, by default its own data."""
    out: Path = Path("audit.html")
    """The page to write."""
    split: tuple[str, ...] = ()
    """The splits to audit together; by default all but train."""
    budget: int | None = None
    """The most inputs to ask the model, saved answers included. An example takes 3 at least."""
    seed: int = 0
    """Draws the replacements."""
    json: bool = False
    """Print the findings and all figures as JSON."""

    def __post_init__(self) -> None:
        if self.budget is not None and self.budget < 10:
            raise InputError(f"budget must be at least 10, not {self.budget}.")
        if self.seed < 0:
            raise InputError(f"seed must not be negative, as {self.seed} is.")


def parse(
    program: str, description: str, options: Options, settings: Settings, arguments: list[str]
) -> tuple[Options, Settings]:
    """Override two dataclasses' fields from one flat list of flags."""
    import tyro

    if taken := sorted(set(vars(options)) & set(vars(settings))):
        raise InputError(f"A task's setting may not be named {taken[0]}, like the command's flag.")
    flat = tyro.conf.arg(name="")
    annotate: Any = Annotated
    both: Any = tuple[annotate[type(options), flat], annotate[type(settings), flat]]  # type: ignore[misc]
    parsed: tuple[Options, Settings] = tyro.cli(
        both, default=(options, settings), args=arguments, prog=program, description=description
    )
    return parsed
