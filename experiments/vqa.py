"""The four VQA methods, beside the same network without images."""

from pathlib import Path

import tyro

from cvljax import report, train
from cvljax.tasks import VQA
from experiments._results import save

METHODS = ("erm", "mixup", "posterior", "counterfactual")


def main(
    data: Path | None = None, preset: str = "cpu", seeds: int = 3, out: Path = Path("runs")
) -> None:
    """Train on the files under `data`, or on generated scenes. Finished runs are skipped."""
    name = f"vqa-{data.resolve().name if data else 'generated'}-{preset}"
    tasks = [VQA.from_preset(preset, method=method) for method in METHODS]
    summary = train.compare(tasks, out / name, seeds=seeds, data=data)
    blind = VQA.from_preset(preset, method="erm", blind=True)
    without_images = train.compare([blind], out / f"{name}-blind", seeds=seeds, data=data)
    summary["methods"]["erm, no image"] = without_images["methods"]["erm"]
    report.print_summary(summary)
    save(name, summary)


if __name__ == "__main__":
    tyro.cli(main)
