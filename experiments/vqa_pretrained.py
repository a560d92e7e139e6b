"""Ordinary training on frozen encoders, beside the same questions without their images."""

import dataclasses
import functools
from pathlib import Path

import tyro

from cvljax.tasks import VQA
from experiments import _rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_rows.Options):
    data: Path
    where: tuple[str, ...] = ()
    """The records to keep, such as q_lang=en."""
    preset: str = "pretrained"
    seeds: int = 5


def main(options: Options) -> None:
    erm = {"method": "erm", "where": options.where}
    rows: _rows.Rows = {"erm": erm, "question-only": {**erm, "model": "question-only"}}
    make = functools.partial(VQA.from_preset, options.preset)
    _rows.run_rows("vqa", make, rows, options.data, options, lambda runs: {})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
