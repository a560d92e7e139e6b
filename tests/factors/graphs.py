"""Small factor graphs, each beside its factors' outcomes as a general solver needs them."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize

from cvljax import factors as f
from tests.cases import CASES

RULES = {
    f.Xor: lambda z: sum(z) == 1,
    f.Or: any,
    f.AtMostOne: lambda z: sum(z) <= 1,
    f.Imply: lambda z: z[-1] or not all(z[:-1]),
    f.XorOut: lambda z: sum(z[:-1]) == z[-1],
    f.OrOut: lambda z: any(z[:-1]) == z[-1],
    f.AndOut: lambda z: all(z[:-1]) == z[-1],
    f.Pair: lambda z: True,
}


class Graph(NamedTuple):
    u: np.ndarray
    make: Callable
    """From the factors' own scores to the factors."""
    own: tuple = (0,)
    case: str = ""
    """That of its structure, which must come first."""

    def __call__(self, own):
        return f.FactorGraph(self.u, self.make(self.u, own))


def logic(u, _):
    return [
        f.Or(~u[:3]),
        f.Imply(u[[0, 3, 4]]),
        f.XorOut(np.array([u[1], ~u[4], u[5]])),
        f.OrOut(u[[2, 5, 6]]),
        f.AndOut(u[[0, 6, 7]]),
        f.Budget(u[3:8], 2),
        f.Knapsack(u[::2], 2.5, np.array([1.0, 2.0, 0.5, 0.0, 1.0])),
    ]


def pairs(u, own):
    edges = np.array(list(itertools.combinations(u, 2)))
    edges[1, 0] = ~edges[1, 0]
    return [f.Pair(edges, own), f.Budget(u, 3)]


def structured(name, *more):
    def make(u, own):
        transition = own if name == "sequence" else None
        return [f.Structured(u, CASES[name].structure, transition), *(each(u) for each in more)]

    return make


def dependents(u):
    return u[~np.eye(len(u), dtype=bool)].reshape(len(u), -1)


GRAPHS = {
    "matching": Graph(f.variables(3, 4), lambda u, _: [f.Xor(u), f.AtMostOne(u.T)]),
    "logic": Graph(f.variables(9), logic),
    "pairs": Graph(f.variables(4), pairs, (6,)),
    "valency": Graph(
        f.variables(4, 4), structured("tree", lambda u: f.Budget(dependents(u), 1)), case="tree"
    ),
    "sequence": Graph(
        f.variables(4, 3),
        structured("sequence", lambda u: f.Budget(u.T, 2)),
        (3, 3, 3),
        "sequence",
    ),
    "alignment": Graph(
        f.variables(4, 3),
        structured("alignment", lambda u: f.Budget(u[1:].ravel(), 4)),
        case="alignment",
    ),
}


def outcomes(graph, own):
    """For each single factor: its variables, its outcomes' values of them, and their own scores."""
    for factor in graph(own).factors:
        if isinstance(factor, f.Structured):
            case = CASES[graph.case]
            parts, size = case.listed(case.size)[1], factor.variables.size
            yield factor.variables.ravel(), parts[:, :size], parts[:, size:] @ own.ravel()
        elif not isinstance(factor, f.Knapsack):
            rule = RULES.get(type(factor)) or (lambda z, most=factor.budget: sum(z) <= most)
            for i, row in enumerate(factor.variables.reshape(-1, factor.variables.shape[-1])):
                z = np.array([z for z in itertools.product((0, 1), repeat=len(row)) if rule(z)])
                bonus = z.prod(1) * (own[i] if isinstance(factor, f.Pair) else 0)
                yield np.maximum(row, ~row), np.where(row < 0, 1 - z, z), bonus


def by_scipy(graph, scores, own):
    """The marginals and the objective, from a QP over them and each factor's mixture."""
    scores, own, size = np.float64(scores).ravel(), np.float64(own), graph.u.size
    names, tables, bonuses = zip(*outcomes(graph, own), strict=True)
    sums = block_diag(*(np.ones(len(x)) for x in tables))
    agree = np.hstack([-np.eye(size)[np.concatenate(names)], block_diag(*(x.T for x in tables))])
    equal = np.vstack([agree, np.pad(sums, ((0, 0), (size, 0)))])
    # SLSQP needs independent constraints.
    left, values, rows = np.linalg.svd(equal, full_matrices=False)
    wanted, kept = np.r_[np.zeros(len(agree)), np.ones(len(sums))], values > 1e-9
    rows, wanted = rows[kept], (left.T @ wanted)[kept] / values[kept]
    limits = [{"type": "eq", "fun": lambda x: rows @ x - wanted, "jac": lambda _: rows}]
    for each in (x for x in graph(own).factors if isinstance(x, f.Knapsack)):
        costs = np.bincount(each.variables, each.costs, equal.shape[1])
        limits.append({"type": "ineq", "fun": lambda x, c=costs, b=each.budget: b - c @ x})
    linear, penalised = np.r_[scores, *bonuses], np.arange(equal.shape[1]) < size

    def loss(x):
        return x @ (penalised * x / 2 - linear), penalised * x - linear

    x, options = np.full(len(linear), 0.1), {"jac": True, "tol": 1e-15, "constraints": limits}
    # It may stall on the flat directions between mixtures, and a restart frees it.
    for _ in range(5 if graph.case == "alignment" else 1):
        found = minimize(loss, x, bounds=[(0, 1)] * len(x), **options)
        x = 0.999 * found.x + 1e-3 / len(x)
    assert np.abs(rows @ found.x - wanted).max() < 1e-8
    return found.x[:size].reshape(graph.u.shape), -found.fun
