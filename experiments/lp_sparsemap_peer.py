"""Time lp-sparsemap 1.0 for sparsemap_benchmark, in a Python 3.9 that has only it and NumPy.

Usage: python experiments/lp_sparsemap_peer.py CASES.npz > experiments/results/lp-sparsemap.json
"""

import json
import sys
import time

import numpy as np
from lpsmap.ad3ext.sequence import PFactorSequence
from lpsmap.ad3ext.tree import PFactorTree
from lpsmap.ad3qp.factor_graph import PFactorGraph


def solve(name: str, unary: np.ndarray, pairs: np.ndarray) -> tuple[float, np.ndarray]:
    """The seconds without set-up, and the marginals."""
    graph, is_sequence = PFactorGraph(), name.startswith("sequence")
    factor = PFactorSequence() if is_sequence else PFactorTree()
    if is_sequence:
        factor.initialize([unary.shape[1]] * len(unary))
    else:
        factor.initialize(name.startswith("projective"), True, len(unary))
    graph.declare_factor(factor, [graph.create_binary_variable() for _ in range(unary.size)])
    # Its arcs are [modifier, head].
    scores = (unary if is_sequence else unary.T).ravel().tolist(), pairs.ravel().tolist()
    start = time.perf_counter()
    marginals, _ = factor.solve_qp(*scores, max_iter=1000)
    seconds, marginals = time.perf_counter() - start, np.reshape(marginals, unary.shape)
    return seconds, marginals if is_sequence else marginals.T


def mean_ms(name: str, cases: dict[str, np.ndarray]) -> float:
    pairs = cases.get(f"transition_{name}", np.zeros((len(cases[name]), 0)))
    best = [min(solve(name, x, pairs[i])[0] for _ in range(3)) for i, x in enumerate(cases[name])]
    return 1000 * float(np.mean(best))


if __name__ == "__main__":
    given = dict(np.load(sys.argv[1]))
    names = [name for name in given if not name.startswith("transition")]
    print(json.dumps({n: min(mean_ms(n, given) for _ in range(5)) for n in names}, indent=1))
