"""Intervals for shares and their differences, among examples that come in clusters."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

USUAL_TAIL = 0.025


class Estimate(NamedTuple):
    """A share, or a difference of two, with its 95% interval."""

    value: float
    low: float
    high: float
    examples: int
    """How many it rests on. With none, the value is NaN and the interval rules nothing out."""


class Share:
    """The weighted mean of values in [0, 1].

    Its interval is Wilson's, for as many independent examples as would give the variance that the
    clusters show, with Student's quantile for their number (after Korn and Graubard, 1998).
    """

    def __init__(self, values: NDArray[Any], clusters: NDArray[Any], weights: Any = 1.0) -> None:
        weights = np.broadcast_to(np.asarray(weights, np.float64), values.shape)
        self.examples, total = int(np.count_nonzero(weights)), weights.sum() or 1
        self.value = float(np.clip(weights @ values / total, 0, 1))
        sizes = np.bincount(clusters, weights) / total
        self._freedom = int(np.count_nonzero(sizes)) - 1
        self.influence = np.bincount(clusters, weights * (values - self.value)) / total
        variance = (self.influence**2).sum() * (1 + 1 / max(self._freedom, 1))
        self.error = math.sqrt(variance)
        if (spread := self.value * (1 - self.value)) > 1e-12:
            self._size = min(spread / max(variance, 1e-300), total**2 / (weights**2).sum())
        else:
            # Equal values show nothing of how alike a cluster's are, so each counts once.
            self._size = 1 / ((sizes**2).sum() or 1)

    def bounds(self, tail: float) -> tuple[float, float]:
        """Each is wrong with about the probability `tail`."""
        if self._freedom < 1:
            return 0.0, 1.0
        pull, p = stdtrit(self._freedom, tail) ** 2 / self._size, self.value
        centre, half = p + pull / 2, math.sqrt(pull * p * (1 - p) + pull**2 / 4)
        low, high = (float(x / (1 + pull)) for x in (centre - half, centre + half))
        return min(max(low, 0.0), p), max(min(high, 1.0), p)

    def estimate(self) -> Estimate:
        value = self.value if self.examples else math.nan
        return Estimate(value, *self.bounds(USUAL_TAIL), self.examples)


class Difference(NamedTuple):
    """One share less another. Their intervals combine as in Zou and Donner (2008)."""

    more: Share
    less: Share
    examples: int

    @property
    def value(self) -> float:
        return self.more.value - self.less.value

    def bounds(self, tail: float) -> tuple[float, float]:
        one, other = self.more.influence, self.less.influence
        scale = math.sqrt((one @ one) * (other @ other))
        # Only a negative correlation is believed, since it widens the interval.
        correlation = min(one @ other / scale, 0) if scale > 1e-15 else 0

        def combined(a: float, b: float) -> float:
            return math.sqrt(a * a + b * b - 2 * correlation * a * b)

        (low, high), (least, most) = self.more.bounds(tail), self.less.bounds(tail)
        below = combined(self.more.value - low, most - self.less.value)
        above = combined(high - self.more.value, self.less.value - least)
        return max(self.value - below, -1.0), min(self.value + above, 1.0)

    def estimate(self) -> Estimate:
        value = self.value if self.examples else math.nan
        return Estimate(value, *self.bounds(USUAL_TAIL), self.examples)
