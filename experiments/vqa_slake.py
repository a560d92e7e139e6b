"""Every method on SLAKE's images under a changed prior, at equal compute.

Each method's strength is chosen on two skewed splits of SLAKE's training images, by its cost in
distribution alone. SLAKE-CP is scored with that choice.
"""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import tyro

from cvljax.tasks import VQA, split_by_priors
from experiments import _rows

SPLITS: dict[str, dict[str, Any]] = {
    "skewed": {"prior": 0.85},
    "extreme": {"prior": 0.98, "by": "question_type", "favour": ["yes"]},
}
# The updates of rival, which are about 30 epochs of each. The others get as much time.
BUDGETS = {"skewed": 800, "extreme": 800, "slake-cp": 1600}
# A step's cost in ordinary steps, from experiments.vqa_benchmark --preset pretrained. +P and +C
# have the mean of their two kinds of step.
COSTS = {
    "discount": 1.89,
    "erm": 1.0,
    "counterfactual": 2.05,
    "posterior": 1.21,
    "mixup": 1.44,
    "randimg": 1.28,
    "product": 1.11,
    "lmh": 1.16,
    "q-adv": 1.18,
    "rubi": 1.14,
    "cf-vqa": 1.26,
    "css": 1.74,
    "rival": 1.27,
}
# Each method's setting, and its values from the strongest down.
LADDERS: dict[str, tuple[str, tuple[float, ...]]] = {
    "rival": ("strength", (0.5, 0.25, 0.125)),
    "randimg": ("strength", (2.0, 1.0, 0.5)),
    "discount": ("strength", (1.5, 0.75, 0.4)),
    "counterfactual": ("lam", (100.0, 10.0, 1.0)),
    "posterior": ("clip", (30.0, 10.0, 3.0)),
    "mixup": ("prior", (1.0, 0.4, 0.1)),
    "product": ("strength", (1.0, 0.5, 0.25)),
    "lmh": ("strength", (0.1, 0.03, 0.01)),
    "q-adv": ("strength", (0.3, 0.1, 0.03)),
    "rubi": ("strength", (2.0, 1.0, 0.5)),
    "cf-vqa": ("strength", (1.0, 0.5, 0.25)),
    "css": ("strength", (1.0, 0.3, 0.1)),
}
# Their defaults get a row too, since the choice may be worse under the shift.
DEFAULTS = {"randimg": 1.0, "discount": 0.75}
MOST_COST, TUNING_SEEDS = 2.0, 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    stage: tyro.conf.Positional[Literal["tune", "develop", "test"]]
    """Choose the strengths; also run every seed on the two splits; or also score SLAKE-CP."""
    data: Path
    """The folder that holds slake and slake-cp."""
    methods: tuple[str, ...] = ("erm", *LADDERS)
    seeds: int = 5
    out: Path = Path("runs")
    """Where the splits and the run folders go. Finished runs are skipped."""


def folder_of(name: str, options: Options) -> Path:
    if name not in SPLITS:
        return options.data / name
    if not (folder := options.out / f"slake-{name}").exists():
        split_by_priors(
            options.data / "slake/train.json", folder, where=["q_lang=en"], **SPLITS[name]
        )
    return folder


# Every method is tuned against the same rows of erm, which need be read only once.
@functools.cache
def run(name: str, method: str, value: float | None, seeds: int, options: Options) -> list[float]:
    """Train a row, and give each seed's accuracy in distribution."""
    steps = round(BUDGETS[name] * COSTS["rival"] / COSTS[method])
    # One validation, at the end, chooses no weights, so it measures the cost without bias.
    row = {"method": method, "steps": steps, "eval_every": steps}
    row |= {} if value is None else {LADDERS[method][0]: value}
    label = method if value is None else f"{method} {value:g}"
    files = {"images": options.data / "slake/imgs.zip"}
    files |= {} if name in SPLITS else {"natural": options.data / name / "val.json"}
    done, _ = _rows.run_rows(
        "vqa",
        functools.partial(VQA.from_preset, "pretrained", **files),
        {label: row},
        folder_of(name, options),
        _rows.Options(preset="pretrained", seeds=seeds, out=options.out),
        lambda runs: {},
    )
    return list(done[label]["metrics"]["val"]["accuracy"]["values"][:seeds])


def choose(ladder: Sequence[float], accuracies: Callable[[str, Any], Iterable[float]]) -> float:
    """The strongest value that costs at most MOST_COST points, or else the weakest.

    `accuracies` gives those of a split's seeds for a value, or for None those of erm.
    """

    def mean(value: float | None) -> float:
        return statistics.fmean(x for name in SPLITS for x in accuracies(name, value))

    least = mean(None) - MOST_COST
    return next((x for x in ladder[:-1] if mean(x) >= least), ladder[-1])


def tune(method: str, options: Options) -> float | None:
    def accuracies(name: str, value: float | None) -> list[float]:
        return run(name, "erm" if value is None else method, value, TUNING_SEEDS, options)

    return None if method == "erm" else choose(LADDERS[method][1], accuracies)


def main(options: Options) -> None:
    if unknown := set(options.methods) - set(COSTS):
        raise SystemExit(f"There is no method {unknown.pop()}. Choose from {', '.join(COSTS)}.")
    sets = {"tune": (), "develop": SPLITS, "test": BUDGETS}[options.stage]
    for method in options.methods:
        value = tune(method, options)
        print(f"Chosen for {method}: {value}", flush=True)
        for name, each in itertools.product(sets, {value, DEFAULTS.get(method, value)}):
            run(name, method, each, options.seeds, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
