"""The commands that fetch, convert and split data."""

import argparse
from pathlib import Path
from typing import Any

from cvljax.data._fetch.catalogue import CATALOGUE
from cvljax.data._prepare import CONVERTERS


def add_commands(commands: Any) -> None:
    def add(name: str, purpose: str, run: Any) -> Any:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(act=run)
        return command

    command = add("download", "fetch a public data set from its official address", _download)
    command.add_argument("name", metavar="NAME", help=", ".join(CATALOGUE))
    command.add_argument("--out", type=Path, help="the folder for it; data/NAME by default")
    command.add_argument("--mirror", help="an address under which the same files are served")

    command = add("prepare", "turn a data set's files into a TFDS data set", _prepare)
    public = ", ".join(name for name, entry in CATALOGUE.items() if entry.kind)
    kinds = ", ".join(CONVERTERS)
    command.add_argument("name", metavar="NAME", help=f"{public}; for your own, {kinds}")
    command.add_argument("--data", type=Path, help="its files; data/NAME by default")
    command.add_argument("--out", type=Path, help="a TFDS data folder; prepared by default")
    command.add_argument("--images", type=Path, help="vqa: the images or features, if elsewhere")
    _add_table_flags(command)

    purpose = "split VQA data so that each type of question has other answers in test"
    command = add("split", purpose, _split)
    command.add_argument("data", metavar="DATA", type=Path, help="questions and their answers")
    command.add_argument("--out", type=Path, required=True, help="a new folder for the splits")
    command.add_argument("--share", type=float, default=1 / 3, help="what is held out; a third")
    command.add_argument("--seed", type=int, default=0, help="chooses among the possible splits")
    command.add_argument(
        "--prior",
        type=float,
        help="split by image instead, into train, test and natural, and give the favoured answers "
        "this share of train, such as 0.85",
    )
    command.add_argument(
        "--by",
        choices=("wording", "question_type", "answer_type"),
        default="wording",
        help="with --prior: which questions favour the same answers; wording",
    )
    command.add_argument(
        "--favour",
        nargs="+",
        action="extend",
        default=[],
        metavar="ANSWER",
        help="with --prior: answers to favour wherever they occur, in place of a random half",
    )
    _add_table_flags(command)


def _add_table_flags(command: Any) -> None:
    flags = {
        "--where": ("COLUMN=VALUE", "keep only the records of a table that match"),
        "--columns": ("ROLE=NAME", "the columns that have no usual name, such as text=tweet"),
    }
    for flag, (form, purpose) in flags.items():
        command.add_argument(
            flag, nargs="+", action="extend", default=[], metavar=form, help=purpose
        )


def _download(options: argparse.Namespace) -> None:
    from cvljax.data import download

    print(download(options.name, options.out, mirror=options.mirror))


def _prepare(options: argparse.Namespace) -> None:
    from cvljax.data import prepare

    chosen = {name: getattr(options, name) for name in ("images", "where", "columns")}
    print(prepare(options.name, options.data, options.out, **chosen))


def _split(options: argparse.Namespace) -> None:
    from cvljax.tasks import split_by_priors

    names = ("share", "seed", "where", "columns", "prior", "by", "favour")
    chosen = {name: getattr(options, name) for name in names}
    sizes = split_by_priors(options.data, options.out, **chosen)
    *first, last = (f"{size:,} {name}" for name, size in sizes.items())
    print(f"Wrote {', '.join(first)} and {last} questions.")
    print(f"Plot: {options.out / 'priors.svg'}")
