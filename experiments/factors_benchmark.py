"""Race factor graphs against lp-sparsemap. It exits with status 1 if a target is missed."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from cvljax import factors
from cvljax.structures import DependencyTree
from experiments._results import save
from experiments._timing import check_targets, race

BATCH, SIZE, BUDGET = 64, 20, 2
U = factors.variables(SIZE, SIZE)
DEPENDENTS = U[~np.eye(SIZE, dtype=bool)].reshape(SIZE, -1)
GRAPHS = {
    "matching": [factors.Xor(U), factors.AtMostOne(U.T)],
    "valency": [factors.Structured(U, DependencyTree()), factors.Budget(DEPENDENTS, BUDGET)],
}


def compare(name: str, python: Path) -> dict[str, Any]:
    graph = factors.FactorGraph(U, GRAPHS[name])
    scores = np.random.default_rng(0).normal(size=(BATCH, SIZE, SIZE)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "case.npz"), scores=scores, budget=BUDGET)
        subprocess.run(
            [python, Path(__file__).with_name("factors_peer.py"), name, path], check=True
        )
        peer = dict(np.load(path))

    solve = jax.jit(lambda x, start=None: factors.lp_sparsemap(x, graph, start=start))
    slope = jax.jit(jax.grad(lambda x: jnp.sum(solve(x).marginals ** 2)))
    calls = {"forward": solve, "with the gradient": slope}
    ms = race({k: functools.partial(fn, jnp.asarray(scores)) for k, fn in calls.items()}, 5, min)
    found, moved = solve(scores), scores + np.float32(0.01) * scores[::-1]
    with jax.enable_x64():
        exact = np.asarray(solve(np.float64(scores)).marginals)

    def shortfall(x: Any) -> float:
        return float(np.sum((exact - x) * (scores - (exact + x) / 2)) / BATCH)

    def figures(ms: float, marginals: Any) -> dict[str, float]:
        error = float(np.abs(marginals - exact).max())
        return {
            "ms per instance": float(ms),
            "error": error,
            "lower objective": shortfall(marginals),
        }

    return {
        "cvljax": figures(ms["forward"] / BATCH, np.asarray(found.marginals)),
        **{x: figures(peer[f"{x} ms"], peer[x]) for x in ("default", "tight")},
        "ms with the gradient": ms["with the gradient"] / BATCH,
        "converged": float(found.converged.mean()),
        "mean steps": float(found.steps.mean()),
        "a warm start's share": float(solve(moved, found).steps.sum() / solve(moved).steps.sum()),
    }


def main(python: Path) -> int:
    """Run the benchmark.

    Args:
        python: A Python 3.9 that has lp-sparsemap.
    """
    rows, figures = {name: compare(name, python) for name in GRAPHS}, []
    for name, row in rows.items():
        speedup = row["default"]["ms per instance"] / row["cvljax"]["ms per instance"]
        figures += [
            (f"{name}: speed-up", speedup, ">=", 2.0),
            (f"{name}: difference from float64", row["cvljax"]["error"], "<=", 1e-4),
        ]
    targets = check_targets(figures)
    save("factors-benchmark", {"targets": targets, **rows})
    return int(not all(target["met"] for target in targets.values()))


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
