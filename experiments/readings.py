"""Readings of the paper's method on cheap stand-ins, judged on validation data alone.

In each cell (a data set, with all or a tenth of its training examples), four trials of erm choose
the learning rate and weight decay. From there every row has four trials of its own on seed 0, and
repeats the best on two more seeds.
"""

import dataclasses
import functools
import json
import math
import statistics
from pathlib import Path
from typing import Any, Literal

import tyro
from flax import nnx

from cvljax.tasks import VQA, ImageClassification, Sentiment
from cvljax.train._batches import load
from experiments._results import RESULTS, machine
from experiments._trials import Knobs, Trials

Name = Literal["sst", "cifar", "slake", "scenes"]
SEEDS = 3
# Factors on the learning rate and the weight decay: first for all, and then for erm alone.
SHARED = [(1, 1), (0.4, 1), (2.5, 1), (1, 5)]
FURTHER = [(0.6, 1), (1.6, 1), (1, 3), (1, 1 / 3)]
PRIORS = [0.1, 0.2, 0.4, 1.0]
# Half of the eight corners, so that each value meets both values of the other two settings.
CORNERS = [
    {"lam": 1, "clip": 10, "window": 10},
    {"lam": 1, "clip": 2, "window": 1},
    {"lam": 10, "clip": 2, "window": 10},
    {"lam": 10, "clip": 10, "window": 1},
]
READINGS: dict[str, dict[str, Any]] = {
    "printed": {},
    "mixed loss": {"loss_on": "mixed"},
    "mixed counts": {"counts": "mixed"},
    "live numerator": {"weight_gradient": True},
    "normalised": {"normalize": True},
    "variance penalty": {},
    "floored mixed loss": {"loss_on": "mixed", "normalize": True, "floor": 0.7},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    name: tyro.conf.Positional[Name]
    data: Path | None = None
    """scenes are generated, and their shifted test split is scored too. It chooses nothing."""
    glove: Path | None = None
    """sst: the word vectors."""
    fractions: tuple[float, ...] = (1.0, 0.1)
    rows: tuple[str, ...] = ("erm", "mixup", *READINGS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmallImages(ImageClassification):
    """narrow without its last convolution, which would see 2 by 2 pixels."""

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Any:
        model = super().build(info, rngs)
        model.layers = nnx.data(list(model.layers)[:-1])
        model.head = nnx.Linear(64, len(info["labels"]), rngs=rngs)
        return model


def stand_in(options: Options, fraction: float) -> Any:
    shared: Any = {"method": "erm", "fraction": fraction}
    if options.name == "cifar":
        return SmallImages(image_size=16, shift=1, steps=1000, eval_every=250, **shared)
    if options.name == "sst":
        sizes: Any = {"hidden": 32, "batch_size": 64, "steps": 500, "eval_every": 50, "buckets": 1}
        return Sentiment(glove=options.glove, phrases=False, max_words=32, **sizes, **shared)
    if options.name == "scenes":
        return VQA(**shared)
    sizes = {"hidden": 128, "region_width": 64, "steps": 600, "eval_every": 150}
    return VQA.from_preset("pretrained", where=("q_lang=en",), mix="encoding", **sizes, **shared)


def study(options: Options, fraction: float, table: dict[str, Any], path: Path) -> None:
    task = stand_in(options, fraction)
    data = load(task, options.data)
    trials = Trials(task, data, shifted=options.name == "scenes")
    cell = table.setdefault(f"fraction {fraction:g}", {})

    def trial(row: str, knobs: Knobs, seed: int = 0) -> dict[str, float]:
        label = " ".join([f"{row}:", *(f"{k}={v:.3g}" for k, v in knobs.items()), f"seed={seed}"])
        if label not in cell:
            cell[label] = trials.run(row if row in ("erm", "mixup") else READINGS[row], knobs, seed)
            path.write_text(json.dumps(table, indent=1) + "\n")
            print(label, cell[label], flush=True)
        return dict(cell[label])

    def best(row: str, candidates: list[Knobs]) -> Knobs:
        return max(candidates, key=lambda knobs: trial(row, knobs)["accuracy"])

    def scaled(knobs: Knobs, factors: list[Any]) -> list[Knobs]:
        return [{k: knobs[k] * x for k, x in zip(knobs, each, strict=True)} for each in factors]

    usual = {"learning_rate": task.learning_rate, "weight_decay": task.weight_decay}
    base = best("erm", scaled(usual, SHARED))
    rows = {
        "erm": [base, *scaled(base, FURTHER)],
        "mixup": [{**base, "prior": prior} for prior in PRIORS],
        **{row: [{**base, **corner} for corner in CORNERS] for row in READINGS},
    }
    for knobs in rows["variance penalty"]:
        # Theorem 4's own factor on the standard deviation, for a single model at 95%.
        knobs["variance_penalty"] = math.sqrt(18 * math.log(200) / len(data.splits["train"]))
    for row in options.rows:
        runs = list(map(functools.partial(trial, row, best(row, rows[row])), range(SEEDS)))
        print(f"{options.name}, fraction {fraction:g}, {row}: {summary(runs)}", flush=True)


def summary(runs: list[dict[str, float]]) -> str:
    """The accuracies, and an arrow for each of u and the variance that moves by over a tenth."""
    each = {name: [run[name] for run in runs] for name in runs[0]}
    mean = {name: statistics.fmean(values) for name, values in each.items()}
    scores = [name for name in ("accuracy", "shifted") if name in each]
    parts = [f"{mean[name]:.1f} ± {statistics.stdev(each[name]):.1f}" for name in scores]
    for name in ("u", "variance"):
        if f"last {name}" in mean:
            ratio = mean[f"last {name}"] / mean[f"first {name}"]
            parts.append(name[0] + ("↓" if ratio < 0.9 else "↑" if ratio > 1.1 else "→"))
    return " ".join(parts)


def main(options: Options) -> None:
    path = RESULTS / f"readings-{options.name}.json"
    table = json.loads(path.read_text()) if path.exists() else {"machine": machine()}
    for fraction in options.fractions:
        study(options, fraction, table, path)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
