"""Both halves of the library on generated data, in a few minutes on two cores."""

import itertools
from pathlib import Path

from cvljax import report, train
from cvljax.tasks import VQA, SemisupVAE

SEEDS = 3


def main() -> None:
    # A new folder each time: the point is to watch it train.
    out = next(path for n in itertools.count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    print("1. VQA on generated scenes. Each question's usual answer changes in the test split.")
    small = {"steps": 1000, "hidden": 48, "embedding": 16, "region_width": 0, "dropout": 0.0}
    small |= {"learning_rate": 0.01, "eval_every": 250}
    methods = ("erm", "counterfactual", "discount")
    tasks = [VQA(method=method, examples=4000, **small) for method in methods]
    report.print_summary(train.compare(tasks, out / "vqa", seeds=SEEDS))

    print("\n2. A VAE on generated digits. A dense sum over the digit would take 10 decoder calls.")
    vae = SemisupVAE(steps=800, warm_steps=400, eval_every=100, hidden=64, examples=4800)
    train.fit(vae, out / "semisup-vae")
    report.print_summary(report.summarize([out / "semisup-vae"]))

    runs = [out / "vqa" / f"{method}-seed{seed}" for method in methods for seed in range(SEEDS)]
    report.write_report([*runs, out / "semisup-vae"], out / "report.html")
    print(f"\nReport: {(out / 'report.html').resolve().as_uri()}")


if __name__ == "__main__":
    main()
