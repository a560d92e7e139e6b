"""Time SparseMAP against lp-sparsemap and an earlier commit.

lp-sparsemap needs Python 3.9, so its timings come from a file: a JSON object with the ms per
instance for each case of `--write-cases`. Run both on one idle machine. It exits with status 1 if a
target is missed.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cvljax
from cvljax.structures import DependencyTree, Matching, Sequence, Structure, from_parts
from experiments._results import RESULTS, save
from experiments._timing import check_targets, race

BATCH = 64
ROOT = Path(__file__).parent.parent
STRUCTURES: dict[str, Structure] = {
    "tree": DependencyTree(),
    "projective": DependencyTree(projective=True, single_root=True),
    "sequence": Sequence(),
    "matching": Matching(),
}
# KIND_LENGTH_DEVIATION. A sequence has ten tags.
RACED = ["tree_10_1", "tree_20_1", "tree_20_5", "tree_40_1", "tree_40_5"]
RACED += ["projective_20_1", "sequence_20_1"]


def make_case(name: str, batch: int = BATCH) -> tuple[Structure, Any]:
    kind, length, deviation = name.split("_")
    rng, n = np.random.default_rng(0), int(length)

    def draw(*shape: int) -> np.ndarray:
        return rng.normal(0, float(deviation), (batch, *shape)).astype(np.float32)

    return STRUCTURES[kind], (draw(n, 10), draw(n - 1, 10, 10)) if kind == "sequence" else draw(
        n, n
    )


def write_case_file(path: Path) -> None:
    arrays = {}
    for name in RACED:
        _, scores = make_case(name)
        keys = (name, f"transition_{name}")
        arrays |= dict(zip(keys, jax.tree.leaves(scores), strict=False))
    np.savez(path, **arrays)


def time_sparsemap(name: str, batch: int = BATCH) -> dict[str, Any]:
    structure, scores = make_case(name, batch)
    scores = jax.device_put(scores)

    def forward(scores: Any) -> cvljax.Mixture:
        return cvljax.sparsemap(scores, structure)

    def differentiable(scores: Any) -> Any:
        mixture = forward(scores)
        return mixture.probs, mixture.marginals

    compiled, seconds = {}, {}

    def prepare(label: str, fn: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        jax.clear_caches()
        start = time.perf_counter()
        compiled[label] = jax.jit(fn).lower(*args).compile()
        seconds[label] = time.perf_counter() - start
        return functools.partial(compiled[label], *args)

    outputs, pull_back = jax.vjp(differentiable, scores)
    calls = {
        "forward": prepare("forward", forward, scores),
        "backward": prepare("backward", lambda fn, seeds: fn(seeds), pull_back, outputs),
    }
    # The best round, as for lp-sparsemap.
    ms = race(calls, 20 if name in RACED and batch == BATCH else 2, min)
    mixture, memory = calls["forward"](), [fn.memory_analysis() for fn in compiled.values()]
    return {
        "ms_per_instance": ms["forward"] / batch,
        "backward_share": ms["backward"] / sum(ms.values()),
        "compile_seconds": seconds,
        "scratch_mb": max(each.temp_size_in_bytes for each in memory) / 1e6,
        "output_mb": memory[0].output_size_in_bytes / 1e6,
        "exact": float(mixture.exact.mean()),
        "mean_support": float(mixture.support_size.mean()),
        "mean_steps": float(mixture.steps.mean()),
    }


def time_flat_scores(baseline: str, rounds: int = 3) -> dict[str, dict[str, float]]:
    """The best figures of `_fresh_process`, for this checkout and for a commit, in turn."""
    runs: dict[str, list[dict[str, float]]] = {"now": [], "baseline": []}
    script = [sys.executable, "-P", str(ROOT / "experiments" / "_fresh_process.py")]
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", baseline, "cvljax"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for name, folder in [("now", str(ROOT)), ("baseline", old)] * rounds:
            more = {"PYTHONPATH": folder, "JAX_ENABLE_COMPILATION_CACHE": "false"}
            runs[name].append(json.loads(subprocess.check_output(script, env=os.environ | more)))
    return {name: {k: min(r[k] for r in each) for k in each[0]} for name, each in runs.items()}


def warm_share(name: str) -> float:
    """The steps after a change of 1% of the scores' standard deviation, over a cold start's."""
    structure, scores = make_case(name)
    rng = np.random.default_rng(1)
    moved = jax.tree.map(lambda x: np.float32(x + rng.normal(0, x.std() / 100, x.shape)), scores)
    cold = cvljax.sparsemap(moved, structure)
    warm = cvljax.sparsemap(moved, structure, start=cvljax.sparsemap(scores, structure))
    np.testing.assert_allclose(
        *(jax.tree.leaves(m.marginals)[0] for m in (warm, cold)), atol=1e-3, equal_nan=False
    )
    return float(warm.steps.sum() / cold.steps.sum())


def labelled_parts(scores: jax.Array) -> tuple[jax.Array, ...]:
    """As in the manual."""
    tree = DependencyTree()
    heads, words = tree.to_outcome(tree.argmax(scores.max(-1))), jnp.arange(len(scores))
    return heads, words, scores[heads, words].argmax(-1)


def time_labels(size: int = 40, batch: int = 8) -> dict[str, float]:
    """The ms per instance of a user's labelled tree, and of the built-in unlabelled one."""
    scores = jnp.float32(np.random.default_rng(0).normal(size=(batch, size, size, size)))
    cases = {
        "labelled": (from_parts(labelled_parts, ndim=3), scores),
        "unlabelled": (DependencyTree(), scores[..., 0]),
    }
    solve = jax.jit(cvljax.sparsemap, static_argnums=1)
    calls = {name: functools.partial(solve, x, kind) for name, (kind, x) in cases.items()}
    if not all(call().exact.all() for call in calls.values()):
        sys.exit("A tree was not solved exactly.")
    return {name: ms / batch for name, ms in race(calls, 7, min).items()}


def main(
    peer: Path = RESULTS / "lp-sparsemap.json",
    baseline: str = "5a36ce8",
    write_cases: Path | None = None,
) -> int:
    """Run the benchmark.

    Args:
        peer: lp-sparsemap's timings. The default ones hold only on the machine of the results.
        baseline: The commit to compare flat scores and compilation with.
        write_cases: Only write the raced scores to this .npz file.
    """
    if write_cases:
        write_case_file(write_cases)
        return 0
    theirs = json.loads(peer.read_bytes())
    if missing := [name for name in RACED if name not in theirs]:
        sys.exit(f"{peer} has no timing for {', '.join(missing)}.")
    rows = {name: time_sparsemap(name) for name in RACED}
    speedups = {name: theirs[name] / row["ms_per_instance"] for name, row in rows.items()}
    shares = [row["backward_share"] for row in rows.values()]
    flat, labels = time_flat_scores(baseline), time_labels()
    change = {key: value / flat["baseline"][key] for key, value in flat["now"].items()}
    warm = {name: warm_share(name) for name in RACED}
    targets = check_targets(
        [
            ("speed-up over lp-sparsemap", statistics.geometric_mean(speedups.values()), ">=", 5),
            ("the least speed-up", min(speedups.values()), ">=", 2),
            ("speed-up on flat scores", 1 / change["marginals, ms_per_instance"], ">=", 3),
            ("share of the compile time", change["marginals, compile_seconds"], "<=", 0.5),
            ("a warm start's greatest share of steps", max(warm.values()), "<=", 1 / 3),
            ("a labelled tree's cost", labels["labelled"] / labels["unlabelled"], "<=", 10),
            ("the backward pass's mean share", statistics.fmean(shares), "<=", 0.2),
            ("the least share of exact answers", min(r["exact"] for r in rows.values()), ">=", 1),
        ]
    )
    result = {
        "targets": targets,
        "raced": {name: {**row, "speedup": speedups[name]} for name, row in rows.items()},
        "flat scores": flat,
        "a warm start's share of steps": warm,
        "40 words and 40 labels, ms per instance": labels,
        "100 words": time_sparsemap("tree_100_1"),
        "ten times the batch": time_sparsemap("tree_40_1", 10 * BATCH),
    }
    save("sparsemap-benchmark", result)
    return int(not all(target["met"] for target in targets.values()))


if __name__ == "__main__":
    # `make gpu-check` imports this module, where tyro may be absent.
    import tyro

    sys.exit(tyro.cli(main))
