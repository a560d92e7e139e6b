"""Every structure at a small size, with all its outcomes listed by brute force."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest

from cvljax.structures import (
    BitVector,
    Categorical,
    Constituency,
    DependencyTree,
    Matching,
    MonotoneAlignment,
    Segmentation,
    Sequence,
    SpanningTree,
    from_map,
    from_program,
)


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


def rows(count, filler):
    return lambda z: (*z, *[filler] * (count - len(z)))


def marked(shape, places):
    table = np.zeros(shape)
    for place in places:
        table[place] = 1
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
    padded: Callable | None = None
    """Gives an outcome its full shape, if that takes more than -1 up to `size`."""

    @functools.cache  # noqa: B019 (the cases live as long as the tests)
    def listed(self, length):
        """The outcomes, padded with -1, and their flat indicators."""
        found = list(self.outcomes(length))
        padded = list(map(self.padded or rows(self.size, -1), found))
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


def bits_case(structure, most, least=0, size=5):
    def subsets(length):
        return (z for z in itertools.product((0, 1), repeat=length) if least <= sum(z) <= most)

    def parts(z):
        return [np.pad(np.array(z, float), (0, size - len(z)))]

    return Case(structure, size, subsets, parts, lambda n: [np.arange(size) < n])


def up_to_two(scores, length=5):
    best, index = jax.lax.top_k(jnp.where(jnp.arange(5) < length, scores, -1), 2)
    return jnp.zeros_like(scores).at[index].set(jnp.where(best > 0, 1.0, 0.0).astype(scores.dtype))


def _own_case():
    bits = bits_case(from_map(up_to_two), 2)
    return dataclasses.replace(bits, padded=rows(5, 0))


def labelled_tree_case(projective, n=3, labels=2):
    plain = tree_case(projective, True, n)

    def trees(length):
        names = list(itertools.product(range(labels), repeat=length))
        return (tuple(zip(z, each, strict=True)) for z in plain.outcomes(length) for each in names)

    return Case(
        DependencyTree(projective, True, labelled=True),
        n,
        trees,
        lambda z: [marked((n, n, labels), [(h, m, label) for m, (h, label) in enumerate(z)])],
        lambda length: [np.repeat(plain.real(length)[0][..., None], labels, -1)],
        padded=rows(n, (-1, -1)),
    )


def partial_matching_case(n=4, m=3):
    def matchings(length):
        each = itertools.product([-2, *range(min(length, m))], repeat=length)
        return (z for z in each if all(column < 0 or z.count(column) == 1 for column in z))

    return Case(
        Matching(partial=True),
        n,
        matchings,
        lambda z: [marked((n, m), [x for x in enumerate(z) if x[1] >= 0])],
        lambda length: [np.outer(np.arange(n) < length, np.arange(m) < length)],
        lambda length: (length, jnp.minimum(length, m)),
    )


def listing_case(structure, shape, most, outcomes, **more):
    """Its real parts are those that some outcome has."""

    @functools.cache
    def real(length):
        return [marked(shape, itertools.chain(*outcomes(length))) > 0]

    fields = {"parts": lambda z: [marked(shape, z)], "real": real, **more}
    padded = rows(most, (-1,) * len(shape))
    return Case(structure, shape[0], lambda n: map(sorted, outcomes(n)), padded=padded, **fields)


def bracketings(first, last):
    if first >= last:
        return [[(first, last)] * int(first == last)]
    return [
        [(first, last), *left, *right]
        for split in range(first, last)
        for left in bracketings(first, split)
        for right in bracketings(split + 1, last)
    ]


def labelled_bracketings(length):
    for spans in bracketings(0, length - 1):
        for names in itertools.product(range(2), repeat=len(spans)):
            yield [(*span, name) for span, name in zip(spans, names, strict=True)]


def tilings(length, first=0):
    if first >= length:
        return [[]] * int(first == length)
    pairs = itertools.product(range(3), range(2))
    return [[(first, w, k), *rest] for w, k in pairs for rest in tilings(length, first + w + 1)]


def segmentation_case(steps=4):
    plain = listing_case(Segmentation(), (steps, 3, 2), steps, tilings)

    def parts(z):
        moves = [(b[0] - 1, a[2], b[2]) for a, b in itertools.pairwise(z)]
        return [*plain.parts(z), marked((steps - 1, 2, 2), moves)]

    def real(length):
        return [*plain.real(length), sequence_case(steps, 2).real(length)[1]]

    return dataclasses.replace(plain, parts=parts, real=real)


def paths(row, column):
    if min(row, column) < 0 or row + column == 0:
        return [[(0, 0)]] * int(row == column == 0)
    before = (row - 1, column), (row, column - 1), (row - 1, column - 1)
    return [[*path, (row, column)] for cell in before for path in paths(*cell)]


def spanning_trees(length):
    edges = itertools.combinations(itertools.combinations(range(length), 2), max(length - 1, 0))
    return [z for z in edges if not z or nx.is_tree(nx.Graph(z))]


def no_neighbours(recursion, scores, length=5):
    """Bits of which no two in a row are on."""

    def step(carry, score):
        off, on = carry
        carry = recursion.either(off, on), off + score
        return carry, recursion.either(*carry)

    _, totals = recursion.scan(step, (0.0, -jnp.inf), scores)
    return jnp.pad(totals, (1, 0))[length]


def _program_case():
    def apart(length):
        each = bits_case(None, 5).outcomes(length)
        return (z for z in each if (1, 1) not in itertools.pairwise(z))

    bits = bits_case(from_program(no_neighbours, ndim=1), 5)
    return dataclasses.replace(bits, outcomes=apart, padded=rows(5, 0))


CASES = {
    "classes": Case(
        Categorical(), 5, range, lambda z: [np.eye(5)[z]], lambda n: [np.arange(5) < n], padded=int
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
    "exactly two": bits_case(BitVector(exactly=2), 2, 2),
    "labelled": labelled_tree_case(False),
    "partial matching": partial_matching_case(),
    "constituency": listing_case(Constituency(labelled=True), (4, 4, 2), 7, labelled_bracketings),
    "segmentation": segmentation_case(),
    "alignment": listing_case(
        MonotoneAlignment(),
        (4, 3),
        6,
        lambda n: paths(n - 1, min(n, 3) - 1) if n else [[]],
        lengths=lambda n: (n, jnp.minimum(n, 3)),
    ),
    "spanning": listing_case(SpanningTree(), (4, 4), 3, spanning_trees),
    "program": _program_case(),
}
# These differ from the others only in a step that comes before or after the shared algorithm.
VARIANTS = {
    "labelled projective": labelled_tree_case(True),
    "bare constituency": listing_case(Constituency(), (5, 5), 9, lambda n: bracketings(0, n - 1)),
    "bare segmentation": listing_case(Segmentation(), (4, 3, 2), 4, tilings),
}
NO_GIBBS = ("matching", "wide matching", "partial matching", "own")
UNTUNED = ("constituency", "segmentation", "alignment", "program", "exactly two", "spanning")
UNTUNED += tuple(VARIANTS)
QUICK = list(CASES)[: list(CASES).index("own") + 1]


def cases(*only, without=(), quick=QUICK):
    """Parametrise over structures. Only those in `quick` run in `make test`."""
    names = [name for name in only or CASES if name not in without]
    marks = {name: [] if name in quick else [pytest.mark.wide] for name in names}
    for name in set(names) & set(UNTUNED):
        marks[name].append(pytest.mark.untuned)
    params = [pytest.param((CASES | VARIANTS)[name], marks=marks[name], id=name) for name in names]
    return pytest.mark.parametrize("case", params)


def operation(case, name, *arguments):
    def call(flat, length=None):
        lengths = None if length is None else case.lengths(length)
        return getattr(case.structure, name)(case.unflatten(flat), *arguments, lengths)

    return call


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def rounding(scores):
    """A float32 error bound for a sum of a few of these scores."""
    return 1e-5 + 1e-6 * np.abs(scores[np.isfinite(scores)]).max(initial=0)
