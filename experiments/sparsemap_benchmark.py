"""Time SparseMAP against lp-sparsemap, and MAP and marginals against SynJax if it is installed.

lp-sparsemap needs Python 3.9, so its timings come from a file: a JSON object with the ms per
instance for each case of `--write-cases`. Run both on one idle machine. It exits with status 1
if a target is missed.
"""

import functools
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import cvljax
from cvljax.structures import DependencyTree, Matching, Sequence, Structure
from experiments._results import RESULTS, save
from experiments._timing import check_targets, race

BATCH = 64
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


def through_synjax(kind: str, operation: str, scores: Any) -> jax.Array:
    """SynJax's answer, in our layout."""
    # SynJax's run-time type checks need an older typeguard than tyro does.
    with mock.patch("typeguard.typechecked", lambda fn: fn):
        import synjax

    if kind == "matching":
        return synjax.AlignmentCRF(scores, alignment_type="non_monotone_one_to_one").argmax()
    if kind == "sequence":
        edges = jnp.pad(scores[1], ((0, 0), (1, 0), (0, 0), (0, 0))) + scores[0][:, :, None]
        return getattr(synjax.LinearChainCRF(edges), operation)().sum(2)
    with_root = jnp.concatenate([jnp.diagonal(scores, 0, 1, 2)[:, None], scores], axis=1)
    trees = synjax.SpanningTreeCRF(
        jnp.pad(with_root, ((0, 0), (0, 0), (1, 0))),
        directed=True,
        projective=kind == "projective",
        single_root_edge=kind == "projective",
    )
    arcs = getattr(trees, operation)()[:, :, 1:]
    return jnp.where(jnp.eye(scores.shape[-1], dtype=bool), arcs[:, :1], arcs[:, 1:])


def time_oracles() -> dict[str, Any]:
    rows = {}
    for name in ("tree_40_1", "projective_20_1", "sequence_20_1", "matching_20_1"):
        structure, scores = make_case(name)
        kind = name.partition("_")[0]
        for operation in ("argmax",) if kind == "matching" else ("argmax", "marginals"):
            fns = {"cvljax": getattr(structure, operation)}
            if importlib.util.find_spec("synjax"):
                fns["synjax"] = functools.partial(through_synjax, kind, operation)
            calls = {
                k: functools.partial(jax.jit(f), jax.device_put(scores)) for k, f in fns.items()
            }
            answers = [jax.tree.leaves(call())[0] for call in calls.values()]
            np.testing.assert_allclose(answers[0], answers[-1], atol=1e-3)
            rows[f"{name} {operation}"] = {k: ms / BATCH for k, ms in race(calls, 7, min).items()}
    return rows


def main(peer: Path = RESULTS / "lp-sparsemap.json", write_cases: Path | None = None) -> int:
    """Run the benchmark.

    Args:
        peer: lp-sparsemap's timings. The default ones hold only on the machine of the results.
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
    targets = check_targets(
        [
            ("speed-up over lp-sparsemap", statistics.geometric_mean(speedups.values()), ">=", 2),
            ("the least speed-up", min(speedups.values()), ">=", 1),
            ("the backward pass's mean share", statistics.fmean(shares), "<=", 0.2),
            ("the least share of exact answers", min(r["exact"] for r in rows.values()), ">=", 1),
        ]
    )
    result = {
        "targets": targets,
        "raced": {name: {**row, "speedup": speedups[name]} for name, row in rows.items()},
        "100 words": time_sparsemap("tree_100_1"),
        "ten times the batch": time_sparsemap("tree_40_1", 10 * BATCH),
        "oracles, ms per instance": time_oracles(),
    }
    save("sparsemap-benchmark", result)
    return int(not all(target["met"] for target in targets.values()))


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
