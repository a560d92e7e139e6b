"""The figures of one group under one replacement."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax.counterfactual._audit.inputs import Rows
from cvljax.counterfactual._audit.intervals import Difference, Share

Floats = NDArray[np.float64]


class Sample(NamedTuple):
    """A row per example. Answers and labels are codes, which are -1 where there is none."""

    clusters: Rows
    wordings: Rows
    """Equal where all the inputs that are not replaced are."""
    answers: Rows
    replaced: Rows
    labels: Rows
    credit: Floats
    credit_replaced: Floats

    def take(self, rows: Rows) -> "Sample":
        part = Sample._make(column[rows] for column in self)
        return part._replace(clusters=_renumber(part.clusters), wordings=_renumber(part.wordings))


def _renumber(codes: Rows) -> Rows:
    return np.unique(codes, return_inverse=True)[1]


def mode(codes: NDArray[Any]) -> int:
    return int(np.bincount(codes[codes >= 0]).argmax())


class Lean(NamedTuple):
    favourite: int | None
    """`None` if each wording has its own."""
    size: Difference


class Measures:
    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.survival = self.share(self._over_partners(sample.replaced == sample.answers[:, None]))
        self.accuracy = self.share(sample.credit)
        without = self._over_partners(sample.credit_replaced)
        self.accuracy_replaced = self.share(without)
        # As gains less losses, so that a model that never changes still gets an interval.
        gain = sample.credit - without
        parts = (self.share(np.maximum(x, 0)) for x in (gain, -gain))
        self.contribution = Difference(next(parts), next(parts), len(gain))

    def share(self, values: NDArray[Any], weights: Any = 1.0) -> Share:
        return Share(values.astype(np.float64), self.sample.clusters, weights)

    def _over_partners(self, values: NDArray[Any]) -> Floats:
        return np.asarray(np.mean(values, axis=1, where=self.sample.replaced >= 0))

    @functools.cached_property
    def chance(self) -> float:
        answers, replaced = self.sample.answers, self.sample.replaced
        if len(answers) < 2:
            return self.survival.value
        counts = np.bincount(answers, minlength=replaced.max() + 1)
        others = counts[replaced] - (replaced == answers[:, None])
        return float(self._over_partners(others).mean() / (len(answers) - 1))

    def _lean(self, favourites: Rows, strata: Rows, counted: Any = True) -> Difference:
        """Each confusion against its reverse, so mistakes that go both ways alike give zero."""
        answers, labels, wrong = self.sample.answers, self.sample.labels, 1 - self.sample.credit
        rare = labels != favourites
        rares, commons = (np.bincount(strata, x)[strata] for x in (rare, ~rare))
        width = 1 + max(answers.max(), labels.max())
        cells = _renumber(np.concatenate([strata * width + labels, strata * width + answers]))
        # How many of the stratum's rare labels are the answer that was given.
        alike = np.bincount(cells[: len(rare)], rare, minlength=len(cells))[cells[len(rare) :]]
        towards = self.share(wrong * (answers == favourites), rare & counted)
        away = self.share(
            wrong * alike / np.maximum(rares, 1), (~rare & counted) * rares / np.maximum(commons, 1)
        )
        return Difference(towards, away, towards.examples)

    def _by_wording(self) -> Difference | None:
        """Towards what the model usually says to each wording, among wordings that can show it."""
        wordings, replaced = self.sample.wordings, self.sample.replaced
        pairs = np.stack(np.broadcast_arrays(wordings[:, None], replaced), axis=-1)[replaced >= 0]
        pairs, counts = np.unique(pairs, axis=0, return_counts=True)
        ranked = pairs[np.lexsort((-counts, pairs[:, 0]))]
        favourites = ranked[np.unique(ranked[:, 0], return_index=True)[1], 1][wordings]
        share = np.bincount(wordings, self.sample.labels == favourites) / np.bincount(wordings)
        both = ((share > 0) & (share < 1))[wordings]
        return self._lean(favourites, wordings, both) if both.any() and wordings.any() else None

    @functools.cached_property
    def leans(self) -> list[Lean]:
        """Towards the model's commonest answer, its commonest wrong one, and each wording's."""
        answers, wrong = self.sample.answers, self.sample.credit < 0.5
        favourites = dict.fromkeys(map(mode, [answers, *[answers[wrong]] * bool(wrong.any())]))
        whole = np.zeros_like(answers)
        found = [Lean(each, self._lean(whole + each, whole)) for each in favourites]
        return [*found, *(Lean(None, each) for each in [self._by_wording()] if each is not None)]
