"""The counterfactual paper's tables beyond VQA, and its figure of u and the loss's variance."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any, Literal

import tyro

from cvljax._io.run_folder import RunFolder
from cvljax.report._summary import seconds_per_step
from cvljax.tasks import EQA, ImageClassification, Sentiment
from experiments import _plots, _rows

METHODS = ("erm", "mixup", "posterior", "counterfactual", "counterfactual-tuned")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_rows.Options):
    table: tyro.conf.Positional[Literal["sst", "cifar", "figure", "eqa"]]
    """figure trains the rows of cifar that it needs."""
    data: Path | None = None
    """SST, CIFAR-10 or CIFAR-100, or your files. eqa generates houses by default."""
    glove: Path | None = None
    """sst: the word vectors. Without them, only the rows with random ones are run."""
    edits: Path | None = None
    """sst: edited reviews to score too."""
    networks: tuple[str, ...] = ()
    """cifar and figure: vgg-19, resnet-18, resnet-101, densenet-121; by default the preset's."""
    simulator: str = ""
    """eqa: the simulator of --data."""


def costs(runs: list[RunFolder]) -> dict[str, Any]:
    logs = [run.rows() for run in runs]
    return {
        "seconds_per_step": statistics.fmean(seconds_per_step(log) or 0 for log in logs),
        "longest_run_seconds": max(log[-1]["seconds"] for log in logs),
        "tables at seed 0": runs[0].result()["tables"],
    }


def sst(options: Options) -> None:
    def make(*, vectors: str, **settings: Any) -> Sentiment:
        tree = settings["model"] == "tree-lstm"
        preset = f"{options.preset}-tree" if tree and options.preset != "quick" else options.preset
        glove = options.glove if vectors == "glove" else None
        return Sentiment.from_preset(preset, glove=glove, edits=options.edits, **settings)

    rows = {
        f"{model} {vectors} {method}": {"model": model, "vectors": vectors, "method": method}
        for vectors in (("glove", "random") if options.glove else ("random",))
        for model in ("lstm", "tree-lstm")
        for method in METHODS
    }
    _rows.run_rows("sentiment", make, rows, options.data, options, costs)


def cifar(options: Options) -> None:
    def make(**settings: Any) -> ImageClassification:
        return ImageClassification.from_preset(options.preset, **settings)

    rows = {
        f"{network} {method}": {"network": network, "method": method}
        for network in options.networks or [make().network]
        for method in METHODS
        if options.table == "cifar" or method != "mixup"
    }
    done, folder = _rows.run_rows("image", make, rows, options.data, options, costs)
    if options.table == "figure":
        _plots.variance(done, folder / "figure.svg")


def eqa(options: Options) -> None:
    def make(**settings: Any) -> EQA:
        return EQA.from_preset(options.preset, simulator=options.simulator, **settings)

    rows: _rows.Rows = {method: {"method": method} for method in EQA.methods}
    rows["no question"] = {"method": "erm", "question": False}
    _rows.run_rows("eqa", make, rows, options.data, options, costs)


if __name__ == "__main__":
    given = tyro.cli(Options, description=__doc__)
    {"sst": sst, "cifar": cifar, "figure": cifar, "eqa": eqa}[given.table](given)
