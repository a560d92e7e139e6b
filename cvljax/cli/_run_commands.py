"""The commands that use a stored run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from cvljax import report, train
from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax._io.storage import write_text
from cvljax._io.terminal import inert
from cvljax.cli import _flags, _settings
from cvljax.report._export import to_csv
from cvljax.report._summary import as_table, summarize_results
from cvljax.report._text import print_tables
from cvljax.train._config import movable, stored_task
from cvljax.train._evaluate import query_type


def evaluate(kind: type[train.Task], run: Path, arguments: list[str]) -> None:
    arguments = _settings.join_data_flags(kind, arguments)
    flags = _flags.Evaluate(), _flags.replacements(kind, movable(kind))
    options, given = _flags.parse(
        "cvljax evaluate RUN", f"For a run of {kind.name}.", *flags, arguments
    )
    paths = {name: value for name, value in vars(given).items() if value is not None}
    result = train.evaluate(kind, run, data=options.data, devices=options.devices, **paths)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        report.print_summary(summarize_results([result]))
        print_tables(as_table(*each) for each in result["tables"].items() if each[1])


def _parse(command: str, kind: type[train.Task], options: Any, arguments: list[str]) -> Any:
    defaults, description = query_type(kind, command)(), f"For a run of {kind.name}."
    options, query = _flags.parse(
        f"cvljax {command} RUN", description, options, defaults, arguments
    )
    if options.out is not None:
        # Fail now, not after the work.
        if options.out.is_dir():
            raise InputError(f"--out must name a file, but {options.out} is a folder.")
        options.out.parent.mkdir(parents=True, exist_ok=True)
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
