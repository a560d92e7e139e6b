"""Time lp-sparsemap 1.0 for factors_benchmark, in a Python 3.9 that has only it and NumPy."""

import sys
import time

import numpy as np
from lpsmap.ad3ext.tree import PFactorTree
from lpsmap.ad3qp.factor_graph import PFactorGraph


def solve(name: str, scores: np.ndarray, budget: int, tight: bool) -> tuple[float, np.ndarray]:
    """The seconds without set-up, and the marginals."""
    graph, size = PFactorGraph(), len(scores)
    graph.set_verbosity(0)
    if tight:
        graph.set_residual_threshold_ad3(1e-12)
        graph.set_max_iterations_ad3(10_000)
    u = np.array([graph.create_binary_variable() for _ in range(scores.size)]).reshape(size, size)
    if name == "matching":
        for row, column in zip(u, u.T):  # noqa: B905 (Python 3.9)
            graph.create_factor_logic("XOR", row.tolist())
            graph.create_factor_logic("ATMOSTONE", column.tolist())
    else:
        tree = PFactorTree()
        tree.initialize(False, True, size)
        # Its arcs are [modifier, head].
        graph.declare_factor(tree, u.T.ravel().tolist())
        for head, row in enumerate(u):
            graph.create_factor_budget(np.delete(row, head).tolist(), budget)
    graph.set_log_potentials(np.float64(scores.ravel()))
    start = time.perf_counter()
    marginals = graph.solve_qp_ad3()[1]
    return time.perf_counter() - start, np.reshape(marginals, scores.shape)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    given, found = dict(np.load(path)), {}
    for label in ("default", "tight"):
        runs = [solve(name, x, int(given["budget"]), label == "tight") for x in given["scores"]]
        found[f"{label} ms"] = 1000 * np.mean([seconds for seconds, _ in runs])
        found[label] = [marginals for _, marginals in runs]
    np.savez(path, **found)
