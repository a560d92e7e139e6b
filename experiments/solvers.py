"""The four solvers' error against their calls of the MAP oracle, as docs/solvers.svg."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import cvljax
from cvljax.solvers import ActiveSet, FrankWolfe
from cvljax.structures import DependencyTree
from experiments._results import save

STEPS = [0, 2, 6, 14, 24, 34, 44, 60, 90, 160, 300, 550, 1000]
FIGURE = Path(__file__).parent.parent / "docs" / "solvers.svg"


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    scores = np.random.default_rng(0).normal(size=(32, 20, 20))
    best = cvljax.sparsemap(scores, DependencyTree())
    if not best.exact.all():
        raise SystemExit("The reference solution is not exact.")

    def errors(name: str, steps: int) -> list[float]:
        solver = ActiveSet(max_steps=steps)
        if name != "active set":
            solver = FrankWolfe(name, max_steps=steps)
        found = cvljax.sparsemap(scores, DependencyTree(), solver=solver)
        distances = np.linalg.norm(found.marginals - best.marginals, axis=(1, 2))
        return np.percentile(distances, [25, 50, 75]).tolist()

    names = ("active set", "pairwise", "away", "vanilla")
    quartiles = {name: [errors(name, steps) for steps in STEPS] for name in names}
    # The call that measures the last gap does not move the mixture, so it is left out.
    calls = [steps + 1 for steps in STEPS]
    save("solvers", {"oracle_calls": calls, "error_quartiles": quartiles})

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", ylim=(1e-8, 10))
    for name, rows in quartiles.items():
        low, median, high = np.maximum(rows, 1e-16).T
        axes.plot(calls, median, marker=".", label=name)
        axes.fill_between(calls, low, high, alpha=0.2, linewidth=0)
    axes.set(xlabel="calls of the MAP oracle", ylabel="distance from the exact marginals")
    axes.legend(frameon=False)
    figure.savefig(FIGURE, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
