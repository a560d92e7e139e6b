"""Race every structure against SynJax, which must be installed, and check that they agree.

Each library gets its own layout of the same scores. It exits with status 1 if a target is missed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax import Array

from cvljax import structures as ours
from experiments._results import save
from experiments._timing import check_targets, race

# SynJax's run-time type checks need an older typeguard than tyro does.
with mock.patch("typeguard.typechecked", lambda fn: fn):
    import synjax

# SynJax's alignments need a key of the old kind.
BATCH, KEY = 64, jax.random.PRNGKey(0)


class Case(NamedTuple):
    structure: Any
    shapes: Any
    theirs: Callable[[Array], Any]
    convert: Callable[[Any], Array] = lambda scores: scores
    """To SynJax's layout. It is linear, so its transpose brings marginals back."""


def _chain(scores: Any) -> Array:
    return jnp.pad(scores[1], ((0, 0), (1, 0), (0, 0), (0, 0))) + scores[0][:, :, None]


def _segments(scores: Any) -> Array:
    starts = _chain((jnp.zeros_like(scores[0][:, :, 0]), scores[1]))[:, :, None]
    starts += scores[0][:, :, :, None]
    # SynJax indexes a segment by its last step.
    return jnp.stack([jnp.roll(x, w, 1) for w, x in enumerate(jnp.unstack(starts, axis=2))], 2)


def _rooted(scores: Array) -> Array:
    arcs = jnp.where(jnp.eye(scores.shape[-1], dtype=bool), 0, scores)
    arcs = jnp.concatenate([jnp.diagonal(scores, 0, 1, 2)[:, None], arcs], axis=1)
    return jnp.pad(arcs, ((0, 0), (0, 0), (1, 0)))


def _trees(directed: bool = True, projective: bool = False, single_root: bool = False) -> Any:
    options = {"directed": directed, "projective": projective, "single_root_edge": single_root}
    return functools.partial(synjax.SpanningTreeCRF, **options)


def _alignments(kind: str) -> Any:
    return functools.partial(synjax.AlignmentCRF, alignment_type=kind)


CASES = {
    "sequence": Case(ours.Sequence(), ([40, 10], [39, 10, 10]), synjax.LinearChainCRF, _chain),
    "tree": Case(ours.DependencyTree(), [40, 40], _trees(), _rooted),
    "single-root tree": Case(
        ours.DependencyTree(single_root=True), [40, 40], _trees(single_root=True), _rooted
    ),
    "projective tree": Case(
        ours.DependencyTree(True, True), [20, 20], _trees(True, True, True), _rooted
    ),
    "spanning tree": Case(
        ours.SpanningTree(), [40, 40], _trees(False), lambda x: jnp.triu(x, 1) + jnp.triu(x, 1).mT
    ),
    "constituency": Case(ours.Constituency(labelled=True), [30, 30, 10], synjax.TreeCRF),
    "segmentation": Case(
        ours.Segmentation(), ([40, 5, 10], [39, 10, 10]), synjax.SemiMarkovCRF, _segments
    ),
    "alignment": Case(ours.MonotoneAlignment(), [40, 40], _alignments("monotone_many_to_many")),
    "matching": Case(ours.Matching(), [20, 20], _alignments("non_monotone_one_to_one")),
}


def compare(name: str, rounds: int) -> dict[str, Any]:
    (structure, shapes, theirs, convert), rng = CASES[name], np.random.default_rng(0)
    scores, other = (
        jax.tree.map(
            lambda shape: jnp.float32(rng.normal(size=(BATCH, *shape))),
            shapes,
            is_leaf=lambda x: isinstance(x, list),
        )
        for _ in range(2)
    )
    given, pull_back = jax.vjp(convert, scores)

    def timed(own: Any, *peers: Any) -> dict[str, Any]:
        calls = {str(i): functools.partial(jax.jit(fn), given, KEY) for i, fn in enumerate(peers)}
        times = race({"cvljax": functools.partial(jax.jit(own), scores, KEY), **calls}, rounds, min)
        return {"cvljax": times.pop("cvljax") / BATCH, "synjax": min(times.values()) / BATCH}

    def error(found: Any, expected: Any) -> float:
        each = jax.tree.map(
            lambda a, b: jnp.max(abs(a - b) / jnp.maximum(abs(b), 1)), found, expected
        )
        return float(np.max(jax.tree.leaves(each)))

    # SynJax gives an undirected edge on both sides of the diagonal.
    row, errors, copies = {}, {}, 2 if name == "spanning tree" else 1
    for operation in ("argmax",) if name == "matching" else ("argmax", "marginals"):
        own = getattr(structure, operation)
        peer = jax.jit(lambda x, _, operation=operation: getattr(theirs(x), operation)())
        row[operation] = timed(lambda x, _, own=own: own(x), peer)
        (expected,) = pull_back(peer(given, KEY) / copies)
        errors[operation] = error(own(scores), expected)
    if name != "matching":
        ways = [{}, {"algorithm": "wilson"}][: 1 + ("tree" in name and "projective" not in name)]
        row["sample"] = timed(
            lambda x, key: structure.to_indicators(structure.sample(key, x), x),
            *(lambda x, key, way=way: theirs(x).sample(key, **way) for way in ways),
        )

        @jax.jit
        def sums(p: Array, q: Array) -> Any:
            # SynJax's total for an alignment leaves out the first cell.
            own, first = theirs(p), p[:, 0, 0] if name == "alignment" else 0
            return own.log_partition() + first, own.entropy(), own.kl_divergence(theirs(q))

        found = (
            structure.log_partition(scores),
            structure.entropy(scores),
            structure.kl(scores, other),
        )
        errors["log_partition, entropy and kl"] = error(found, sums(given, convert(other)))
        best = structure.to_outcome(structure.argmax(scores))
        expected = jax.jit(lambda x: theirs(x).log_prob(theirs(x).argmax()))(given)
        errors["log_prob"] = error(structure.log_prob(scores, best), expected)
    print(name, row, errors, flush=True)
    return {"ms per instance": row, "largest difference": errors}


def main(cases: tuple[str, ...] = tuple(CASES), rounds: int = 7) -> int:
    rows = {name: compare(name, rounds) for name in cases}
    figures = [
        (f"{name}, {operation}: speed-up", ms["synjax"] / ms["cvljax"], ">=", 1.0)
        for name, row in rows.items()
        for operation, ms in row["ms per instance"].items()
    ]
    worst = np.max([x for row in rows.values() for x in row["largest difference"].values()])
    targets = check_targets([*figures, ("the largest difference", float(worst), "<=", 1e-3)])
    save("structures-benchmark", {"targets": targets, **rows})
    return int(not all(target["met"] for target in targets.values()))


if __name__ == "__main__":
    sys.exit(tyro.cli(main, description=__doc__))
