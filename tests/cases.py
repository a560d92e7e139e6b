"""Every structure at a small size, with all its outcomes listed by brute force."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cvljax.structures import BitVector, Categorical, DependencyTree, Matching, Sequence, from_map


def is_tree(heads, projective=False, single_root=False):
    def ancestors(word):
        return list(itertools.accumulate(heads, lambda w, _: heads[w], initial=word))

    roots = [word for word, head in enumerate(heads) if word == head]
    spans = [sorted((word, -1 if word == head else head)) for word, head in enumerate(heads)]
    return (
        all(ancestors(word)[-1] in roots for word in range(len(heads)))
        and not (single_root and len(roots) > 1)
        and not (projective and any(a < c < b < d for a, b in spans for c, d in spans))
    )


def rows_of(outcome, rows, width):
    table = np.zeros((rows, width))
    table[np.arange(len(outcome)), list(outcome)] = 1
    return table


@dataclasses.dataclass(frozen=True)
class Case:
    """All of `outcomes`, `parts` and `real` take the length; `parts` are padded to full size."""

    structure: object
    size: int
    outcomes: Callable
    parts: Callable
    real: Callable
    lengths: Callable = lambda length: length
    pads: bool = True

    @functools.cache  # noqa: B019 (the cases live as long as the tests)
    def listed(self, length):
        """The outcomes, padded with -1, and their flat indicators."""
        found = list(self.outcomes(length))
        padded = [(*z, *[-1] * (self.size - len(z))) if self.pads else z for z in found]
        parts = [np.concatenate([np.ravel(x) for x in self.parts(z)]) for z in found]
        return np.array(padded, int), np.array(parts).reshape(len(found), self.mask(length).size)

    def mask(self, length):
        return np.concatenate([np.ravel(x) for x in self.real(length)])

    @property
    def penalised(self):
        return np.arange(self.mask(0).size) < self.real(0)[0].size

    def unflatten(self, flat):
        shapes = [x.shape for x in self.real(0)]
        cuts = np.cumsum([np.prod(shape) for shape in shapes])[:-1]
        pieces = zip(jnp.split(flat, cuts, axis=-1), shapes, strict=True)
        leaves = tuple(x.reshape(flat.shape[:-1] + shape) for x, shape in pieces)
        return leaves if len(leaves) > 1 else leaves[0]

    def flatten(self, tree):
        pairs = zip(jax.tree.leaves(tree), self.real(0), strict=True)
        return jnp.concatenate([x.reshape(*x.shape[: -m.ndim], m.size) for x, m in pairs], -1)

    def examples(self, seed=0, dtype=np.float32):
        """Flat scores and lengths: plain, flat, tied, huge and partly forbidden, NaN in padding."""
        rng, parts = np.random.default_rng(seed), self.mask(0).size
        plain = rng.normal(size=(24, parts))
        scores = np.concatenate(
            [
                plain * np.repeat([0.1, 0.5, 2], 8)[:, None],
                np.zeros((2, parts)),
                rng.integers(0, 2, (8, parts)),
                plain[:4] * 1e4,
                plain[:2] + 1e3,
                np.where(
                    rng.random((24, parts)) < np.linspace(0.1, 0.7, 24)[:, None], -np.inf, plain
                ),
            ]
        )
        lengths = np.where(np.arange(64) % 2, rng.integers(0, self.size + 1, 64), self.size)
        return np.where([self.mask(n) for n in lengths], scores, np.nan).astype(dtype), lengths

    def scored(self, scores, length):
        """The allowed outcomes, their indicators and their scores."""
        outcomes, parts = self.listed(int(length))
        totals = np.where(parts > 0, np.float64(scores), 0).sum(-1)
        return outcomes[totals > -np.inf], parts[totals > -np.inf], totals[totals > -np.inf]


def tree_case(projective, single_root, n=4):
    def trees(length):
        heads = itertools.product(range(length), repeat=length)
        return (z for z in heads if is_tree(z, projective, single_root))

    def real(length):
        return [np.outer(np.arange(n) < length, np.arange(n) < length)]

    structure = DependencyTree(projective, single_root)
    return Case(structure, n, trees, lambda z: [rows_of(z, n, n).T], real)


def sequence_case(steps=4, tags=3):
    def parts(z):
        unary = rows_of(z, steps, tags)
        return [unary, unary[:-1, :, None] * unary[1:, None, :]]

    def real(length):
        rows = np.arange(steps) < length
        return [np.tile(rows[:, None], tags), np.tile(rows[1:, None, None], (tags, tags))]

    return Case(Sequence(), steps, lambda n: itertools.product(range(tags), repeat=n), parts, real)


def matching_case(rows, spare):
    return Case(
        Matching(),
        rows,
        lambda n: itertools.permutations(range(n + spare), n),
        lambda z: [rows_of(z, rows, rows + spare)],
        lambda n: [np.outer(np.arange(rows) < n, np.arange(rows + spare) < n + spare)],
        lambda n: (n, n + spare),
    )


def bits_case(structure, most, size=5):
    def subsets(length):
        return (z for z in itertools.product((0, 1), repeat=length) if sum(z) <= most)

    def parts(z):
        return [np.pad(np.array(z, float), (0, size - len(z)))]

    return Case(structure, size, subsets, parts, lambda n: [np.arange(size) < n])


def up_to_two(scores, length=5):
    best, index = jax.lax.top_k(jnp.where(jnp.arange(5) < length, scores, -1), 2)
    return jnp.zeros_like(scores).at[index].set(jnp.where(best > 0, 1.0, 0.0).astype(scores.dtype))


def _own_case():
    bits = bits_case(from_map(up_to_two), 2)
    padded = lambda n: ((*z, *[0] * (5 - n)) for z in bits.outcomes(n))  # noqa: E731
    return dataclasses.replace(bits, outcomes=padded)


CASES = {
    "classes": Case(
        Categorical(), 5, range, lambda z: [np.eye(5)[z]], lambda n: [np.arange(5) < n], pads=False
    ),
    "bits": bits_case(BitVector(), 5),
    "budget": bits_case(BitVector(2), 2),
    "sequence": sequence_case(),
    "tree": tree_case(False, False),
    "single root": tree_case(False, True),
    "projective": tree_case(True, False),
    "projective single root": tree_case(True, True),
    "matching": matching_case(4, 0),
    "wide matching": matching_case(3, 2),
    "own": _own_case(),
}


def cases(*only, without=(), quick=None):
    """Parametrise over structures. With `quick`, only those run in `make test`."""
    names = [name for name in only or CASES if name not in without]
    marks = {name: [] if quick is None or name in quick else [pytest.mark.wide] for name in names}
    params = [pytest.param(CASES[name], marks=marks[name], id=name) for name in names]
    return pytest.mark.parametrize("case", params)


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def rounding(scores):
    """A float32 error bound for a sum of a few of these scores."""
    return 1e-5 + 1e-6 * np.abs(scores[np.isfinite(scores)]).max(initial=0)
