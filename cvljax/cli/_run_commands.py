"""The commands that use a stored run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from cvljax import train
from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax._io.storage import write_text
from cvljax._io.terminal import inert
from cvljax.cli import _flags, _settings
from cvljax.cli._audit_command import show
from cvljax.report._export import to_csv
from cvljax.report._summary import as_table
from cvljax.report._text import print_result, print_tables
from cvljax.train._config import movable, stored_task
from cvljax.train._evaluate import query_type


def _with_replacements(
    command: str, kind: type[train.Task], options: Any, arguments: list[str]
) -> tuple[Any, dict[str, Any]]:
    arguments = _settings.join_data_flags(kind, arguments)
    flags = options, _flags.replacements(kind, movable(kind))
    options, given = _flags.parse(
        f"cvljax {command} RUN", f"For a run of {kind.name}.", *flags, arguments
    )
    return options, {name: value for name, value in vars(given).items() if value is not None}


def _prepare_out(out: Path) -> None:
    """Fail now, not after the work."""
    if out.is_dir():
        raise InputError(f"--out must name a file, but {out} is a folder.")
    out.parent.mkdir(parents=True, exist_ok=True)


def evaluate(kind: type[train.Task], run: Path, arguments: list[str]) -> None:
    options, paths = _with_replacements("evaluate", kind, _flags.Evaluate(), arguments)
    result = train.evaluate(kind, run, data=options.data, devices=options.devices, **paths)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        print_result(run, result, result["tables"])


def audit(kind: type[train.Task], run: Path, arguments: list[str]) -> None:
    options, paths = _with_replacements("audit", kind, _flags.Audit(), arguments)
    _prepare_out(options.out)
    limits = {name: getattr(options, name) for name in ("data", "split", "budget", "seed")}
    show(train.audit(kind, run, **limits, **paths), options)


def _parse(command: str, kind: type[train.Task], options: Any, arguments: list[str]) -> Any:
    defaults, description = query_type(kind, command)(), f"For a run of {kind.name}."
    options, query = _flags.parse(
        f"cvljax {command} RUN", description, options, defaults, arguments
    )
    if options.out is not None:
        _prepare_out(options.out)
    return options, dataclasses.asdict(query)


def predict(kind: type[train.Task], run: Path, arguments: list[str]) -> None:
    options, query = _parse("predict", kind, _flags.Predict(), arguments)
    rows = train.predict(kind, run, data=options.data, **query)
    as_json = options.json or (options.out and options.out.suffix.lower() == ".json")
    own = None if as_json else stored_task(kind, RunFolder(run)).format(rows)
    if separator := options.out and {".csv": ",", ".tsv": "\t"}.get(options.out.suffix.lower()):
        own = None if options.json else to_csv(rows, separator)
    text = own or "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
    if options.out is not None:
        write_text(options.out, text)
        print(f"Wrote {len(rows):,} rows to {options.out}")
    elif options.json or own:
        print(text, end="")
    elif rows:
        print_tables([as_table(str(run), rows)])


def explain(kind: type[train.Task], run: Path, arguments: list[str]) -> None:
    options, query = _parse("explain", kind, _flags.Explain(), arguments)
    for section in train.explain(kind, run, options.out, data=options.data, **query):
        print(inert("\n  ".join([section.title, *section.text])))
        for listing in section.listings.values():
            print(inert(f"\n{listing}\n"))
    print(f"Page: {options.out}")
