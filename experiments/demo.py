"""Both halves of the library on generated data, in a few minutes on two cores."""

import itertools
import multiprocessing
import os
import textwrap
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from cvljax import report, train
from cvljax.report._summary import Table, figure_text
from cvljax.report._text import print_tables
from cvljax.tasks import VQA, SemisupVAE

SEEDS = 2
SMALL_VQA = {"steps": 1000, "eval_every": 250, "examples": 4000, "learning_rate": 0.01}
SMALL_VQA |= {"hidden": 48, "embedding": 16, "region_width": 0, "dropout": 0.0}
SMALL_VAE = {"steps": 600, "eval_every": 200, "examples": 4800, "warm_steps": 300, "hidden": 64}

Results = dict[str, dict[str, Any]]
"""For each method, its metrics by split."""


def compare(tasks: Sequence[train.Task], out: Path) -> Results:
    summary = train.compare(tasks, out, seeds=SEEDS, verbose=False)
    print(f"{tasks[0].name}: done", flush=True)
    return {method: found["metrics"] for method, found in summary["methods"].items()}


def table(vqa: Results, vae: Results) -> Table:
    def row(label: str, results: Results, split: str, metric: str) -> list[str]:
        return [label, *(figure_text(method[split][metric], metric) for method in results.values())]

    rows = [
        row("VQA: accuracy when the usual answers change, %", vqa, "test", "accuracy"),
        row("VQA: validation accuracy, where they do not, %", vqa, "val", "accuracy"),
        row("VAE: accuracy on the digit, %", vae, "test", "accuracy"),
        row("VAE: decoder calls per image", vae, "test", "decoder_calls"),
    ]
    title = f"Mean ± standard deviation over {SEEDS} seeds"
    return Table(title, ["", "Ordinary training", "With cvljax"], rows)


def meaning(vqa: Results, vae: Results) -> list[str]:
    def change(results: Results, split: str) -> float:
        ordinary, ours = (method[split]["accuracy"]["mean"] for method in results.values())
        return ours - ordinary

    calls = vae["sparsemax"]["test"]["decoder_calls"]["mean"]
    return [
        "VQA: a model can guess a question's usual answer without looking at the image. The "
        "`rival` objective asks for another answer under another image. Here it changes "
        f"accuracy by {change(vqa, 'test'):+.1f} points when the guess stops working, and by "
        f"{change(vqa, 'val'):+.1f} while it works.",
        "VAE: the exact loss sums over all 10 digits that an unlabelled image could be. Sparsemax "
        f"gives most of them a probability of zero, so the exact sum has {calls:.1f} terms. "
        f"Accuracy changes by {change(vae, 'test'):+.1f} points.",
    ]


def main() -> None:
    # A new folder each time, or a second demo would only read the first one's results.
    out = next(path for n in itertools.count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    halves = {
        out / "vqa": [VQA(method=method, **SMALL_VQA) for method in ("erm", "rival")],
        out / "vae": [SemisupVAE(method=method, **SMALL_VAE) for method in ("dense", "sparsemax")],
    }
    print("Training VQA models on generated scenes, and VAEs on generated digits.", flush=True)
    # Most of the time goes on compiling, which uses one core. Each process would claim a GPU.
    os.environ["JAX_PLATFORMS"] = "cpu"
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        vqa, vae = pool.map(compare, halves.values(), halves)

    report.write_report(sorted(out.glob("*/*-seed*")), out / "report.html")
    print(f"Curves and examples: {(out / 'report.html').resolve().as_uri()}")
    print_tables([table(vqa, vae)], "\n\n".join(textwrap.fill(x, 88) for x in meaning(vqa, vae)))


if __name__ == "__main__":
    main()
