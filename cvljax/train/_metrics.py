"""Means and deciles over many batches."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvljax._io.errors import InputError
from cvljax.train._task import Histogram, Metrics

Totals = dict[str, Any]
"""Each metric's sum and count, or the counts of its values."""

_COUNTS = " histogram"
_QUANTILES = {"p10": 0.1, "median": 0.5, "p90": 0.9}


def sum_rows(metrics: Metrics, where: Array) -> Totals:
    """The totals over this device's real rows."""
    totals = {}
    for name, metric in metrics.items():
        if isinstance(metric, Histogram):
            values, mask = metric.values, metric.mask
        else:
            values, mask = metric if isinstance(metric, tuple) else (metric, True)
        if jnp.shape(values) != where.shape:
            raise InputError(
                f"The task's {name} must be one value per row, with shape {where.shape}, "
                f"not {jnp.shape(values)}."
            )
        weights = jnp.where(where, mask, False)
        counted = weights != 0
        if isinstance(metric, Histogram):
            bins = jnp.clip(values.astype(jnp.int32), 0, metric.most)
            totals[name + _COUNTS] = jnp.zeros(metric.most + 1, jnp.int32).at[bins].add(counted)
        else:
            values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
            total = jnp.sum(jnp.where(counted, weights * values, 0))
            totals[name] = jnp.stack([total, jnp.sum(weights, dtype=total.dtype)])
    return totals


@dataclasses.dataclass
class Means:
    totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def add(self, totals: Totals) -> None:
        for name, more in totals.items():
            self.totals[name] = (np.asarray(more, np.float64) + self.totals.get(name, 0)).tolist()

    def values(self) -> dict[str, float]:
        """The loss first. Any other metric that no example counted towards is left out."""
        found = {}
        for name in sorted(self.totals, key=lambda name: (name != "loss", name)):
            totals = self.totals[name]
            if name.endswith(_COUNTS):
                below = np.cumsum(totals)
                for ending, share in _QUANTILES.items() if below[-1] else ():
                    value = np.searchsorted(below, share * below[-1])
                    found[f"{name.removesuffix(_COUNTS)}_{ending}"] = float(value)
            elif totals[1] or name == "loss":
                found[name] = totals[0] / totals[1] if totals[1] else math.nan
        return found

    def counts(self) -> dict[str, int]:
        """How many examples each mean is over, or how many words for a mean over words."""
        means = {name: x for name, x in self.totals.items() if not name.endswith(_COUNTS)}
        return {name: round(totals[1]) for name, totals in means.items()}
