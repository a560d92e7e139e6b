"""UpDn and BAN on frozen encoders, with and without the paper's method, and the question alone."""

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
    for model in ("updn", "ban"):
        for method in ("erm", "counterfactual", "counterfactual-tuned"):
            row = {"method": method, "model": model, "mix": "encoding"}
            rows.setdefault(f"{model} {method}".removeprefix("updn "), erm | row)
    make = functools.partial(VQA.from_preset, options.preset)
    _rows.run_rows("vqa", make, rows, options.data, options, lambda runs: {})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
