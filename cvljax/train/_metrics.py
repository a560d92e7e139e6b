"""Means over many batches."""

import dataclasses
from typing import Any

Totals = dict[str, Any]
"""Each metric's sum and count."""


@dataclasses.dataclass
class Means:
    totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def add(self, totals: Totals) -> None:
        for name, (total, count) in totals.items():
            before = self.totals.get(name, [0.0, 0.0])
            self.totals[name] = [before[0] + float(total), before[1] + float(count)]

    def values(self) -> dict[str, float]:
        """The loss first. A metric that no example counted towards is left out."""
        names = sorted(self.totals, key=lambda name: (name != "loss", name))
        return {n: self.totals[n][0] / self.totals[n][1] for n in names if self.totals[n][1]}
