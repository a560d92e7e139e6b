"""The VQA tables and figures, on generated scenes, on digit scenes or on your files."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import tyro

from cvljax._io.run_folder import RunFolder
from cvljax.report._audit import SURVIVAL
from cvljax.tasks import VQA
from experiments import _plots, _rows
from experiments._digit_scenes import write_digit_scenes
from experiments._rows import Rows

ERM, PLUS_C = {"method": "erm"}, {"method": "counterfactual"}
ABLATION: Rows = {
    "erm": ERM,
    "counterfactual image": {**PLUS_C, "intervene_on": "image"},
    "counterfactual question": {**PLUS_C, "intervene_on": "question"},
    "counterfactual": PLUS_C,
}
METHODS = ("erm", "mixup", "posterior", "counterfactual", "counterfactual-tuned", "discount")
PUBLISHED: Rows = {
    "question-only": {**ERM, "model": "question-only"},
    "erm": ERM,
    "q-adv": {"method": "q-adv"},
}
STRENGTHS = {
    "discount": (0.5, 0.75, 1.0, 1.5),
    "randimg": (0.5, 1.0, 2.0),
    "product": (0.5, 0.75, 1.0),
    "lmh": (0.0, 0.03),
}
# A step's cost in ordinary steps at the cpu preset, from experiments.vqa_benchmark.
COSTS = {"erm": 1.0, "discount": 1.8, "randimg": 1.2, "product": 1.2, "lmh": 1.2}
# LMH as published. The bound is text, since the results are JSON, which has no infinity.
UNBOUNDED = {"method": "lmh", "max_power": "inf"}
FRACTIONS = (0.1, 0.25, 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_rows.Options):
    table: tyro.conf.Positional[
        Literal["shift", "curve", "methods", "vqa-cp", "vqa-v2", "modalities", "fraction", "sparse"]
    ]
    data: Path | None = None
    """Your files, or the word digits; generated scenes by default."""
    images: Path | None = None
    """Where the images are, if not under --data."""
    regroup: bool = False
    """Pool the given splits and make new ones that share no image."""


def rows_of(table: str, steps: int) -> Rows:
    def equal_compute(method: str) -> dict[str, Any]:
        own = round(steps * COSTS["discount"] / COSTS[method])
        return {"method": method, "steps": own, "eval_every": max(own // 16, 1)}

    both = {"erm": ERM, "discount": {"method": "discount"}}
    curves = {
        f"{method} {strength}": {**equal_compute(method), "strength": strength}
        | (UNBOUNDED if method == "lmh" else {})
        for method, strengths in STRENGTHS.items()
        for strength in strengths
    }
    return {
        "shift": {**both, "rival": {"method": "rival"}},
        "curve": {
            "erm longer": equal_compute("erm"),
            **curves,
            **{method: {"method": method} for method in ("erm", "randimg", "product")},
        },
        "methods": {
            **{method: {"method": method} for method in METHODS},
            "erm blind": {**ERM, "blind": True},
        },
        "vqa-cp": {
            **PUBLISHED,
            **ABLATION,
            **{method: {"method": method} for method in ("randimg", "product", "lmh", "discount")},
            **{method: {"method": method} for method in ("rubi", "cf-vqa", "css", "rival")},
            "lmh unbounded": UNBOUNDED,
        },
        "vqa-v2": {
            **PUBLISHED,
            "pythia": {**ERM, "model": "pythia"},
            "pythia counterfactual": {**PLUS_C, "model": "pythia"},
        },
        "modalities": ABLATION,
        "fraction": {
            name if share == 1 else f"{name} of {share}": {"method": name, "fraction": share}
            for name in ("erm", "counterfactual", "discount")
            for share in (*FRACTIONS, 1.0)
        },
        "sparse": {
            f"{method} {kind}".removesuffix(" softmax"): {"method": method, "attention": kind}
            for kind in ("softmax", "sparsemax", "latent-region", "latent-set")
            for method in both
        },
    }[table]


def flagged(runs: list[RunFolder]) -> dict[str, Any]:
    audit = runs[0].result()["tables"][SURVIVAL]
    return {"flagged at seed 0": [each["type"] for each in audit if each["shortcut"] == "yes"]}


def main(options: Options) -> None:
    data = options.data
    if data == Path("digits") and not data.exists():
        data = options.out / "digits"
        if not (data / "features.tsv").exists():
            write_digit_scenes(data)
    rows = rows_of(options.table, options.steps or VQA.from_preset(options.preset).steps)

    def make(**settings: Any) -> VQA:
        if "max_power" in settings:
            settings["max_power"] = float(settings["max_power"])
        pythia = options.preset == "paper" and settings.get("model") == "pythia"
        preset = "paper-pythia" if pythia else options.preset
        return VQA.from_preset(preset, images=options.images, regroup=options.regroup, **settings)

    done, folder = _rows.run_rows("vqa", make, rows, data, options, flagged)
    if plot := _plots.VQA.get(options.table):
        plot(done, folder / f"{options.table}.svg")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
