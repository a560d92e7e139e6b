"""What the tasks with a discrete latent variable share: the estimator, and what it costs."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from cvljax import latent
from cvljax._io.errors import InputError
from cvljax.latent._estimators.methods import check_pairing
from cvljax.structures import BitVector, Categorical
from cvljax.train import Histogram, Step, Task
from cvljax.train._task import Metrics, require_positive, require_range

# The tasks draw their own noise from lower streams of the same keys.
_STREAM = 100
# Only sparsemax over more than 10 bits can have a larger support, which then counts as this.
_MOST = 1024


def recommending(method: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys([method, *latent.METHODS]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentTask(Task):
    """A task whose method is any estimator of `cvljax.latent`."""

    methods: ClassVar[tuple[str, ...]] = recommending("sparsemax")
    method_help: ClassVar[Mapping[str, str]] = {
        name: (kind.__doc__ or "").partition("\n")[0] for name, kind in latent.METHODS.items()
    }
    _remedy: ClassVar[str] = "a lower --learning-rate"

    k: int = 10
    """k-sparsemax: the most outcomes that are summed."""
    summed: int = 1
    """sum-and-sample: how many of the likeliest outcomes are summed."""
    temperature_decay: float = 1e-5
    """gumbel and st-gumbel: the temperature is max(0.5, exp(-this * step))."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "k", "summed")
        require_range(self, 0, math.inf, "temperature_decay")

    @property
    @abc.abstractmethod
    def _width(self) -> int:
        """The number of classes or bits."""

    @property
    def _structure(self) -> Categorical | BitVector:
        return Categorical()

    @property
    def estimator(self) -> latent.Estimator:
        """The method, with those of the settings that it has."""
        kind = latent.METHODS[self.method]
        settings = {"k": self.k, "summed": self.summed, "decay": self.temperature_decay}
        settings |= {"learning_rate": self.learning_rate, "skip_zeros": False}
        return kind(
            **{f.name: settings[f.name] for f in dataclasses.fields(kind) if f.name in settings}
        )

    def check(self, path: Path | None) -> None:
        try:
            check_pairing(self.estimator, self._structure, self._width)
        except ValueError as error:
            raise InputError(str(error)) from None

    def _estimate(
        self,
        fn: Callable[[Any, Array], tuple[Array, Any]],
        scores: Array,
        inputs: Any,
        features: Array,
        step: Step,
        training: bool,
    ) -> tuple[latent.Estimate, Any]:
        return latent.estimate(
            fn,
            scores,
            inputs,
            self.estimator,
            structure=self._structure,
            key=jax.vmap(jax.random.fold_in, in_axes=(0, None))(step.keys, _STREAM),
            state=step.state,
            features=features,
            where=step.where,
            axis_name=step.axis_name,
            training=training,
            has_aux=True,
        )

    def _costs(self, found: latent.Estimate, counted: Array | bool = True) -> Metrics:
        calls, mask = found.calls, jnp.asarray(counted)
        if not self.estimator.sparse:
            return {"decoder_calls": (calls, mask)}
        return {
            "decoder_calls": (calls, mask),
            "support": Histogram(calls, max(self._width + 1, self.k, _MOST), mask),
            "one_outcome": (100.0 * (calls == 1), mask),
            "certified": (100.0 * found.exact, mask),
        }

    def review(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[str]:
        """Warn if nearly every support is a single outcome within the first quarter of the run."""
        if getattr(self.estimator, "k", None) == 1:
            return []
        for row in rows:
            early = row["split"] == "train" and row["step"] <= self.steps / 4
            if early and (share := row.get("one_outcome") or 0) >= 99:
                return [
                    f"The support collapsed early: by step {row['step']} of {self.steps}, "
                    f"{share:.1f}% of the examples had a single outcome. The sum then gives the "
                    f"encoder no gradient. Try {self._remedy}."
                ]
        return []
