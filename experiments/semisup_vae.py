"""The semi-supervised VAE on MNIST: sparsemax against the dense sum."""

from pathlib import Path

import tyro

from cvljax import report, train
from cvljax.tasks import SemisupVAE
from experiments._results import save


def main(data: Path, preset: str = "cpu", seeds: int = 3, out: Path = Path("runs")) -> None:
    """Train both methods on the IDX files under `data`. Finished runs are skipped."""
    name = f"semisup-vae-mnist-{preset}"
    tasks = [SemisupVAE.from_preset(preset, method=method) for method in SemisupVAE.methods]
    summary = train.compare(tasks, out / name, seeds=seeds, data=data)
    report.print_summary(summary)
    save(name, summary)


if __name__ == "__main__":
    tyro.cli(main)
