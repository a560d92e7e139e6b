"""What the tasks with a discrete latent variable share: the estimator, and what it costs."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvljax import latent
from cvljax._io.errors import InputError
from cvljax.latent._estimators.methods import check_pairing
from cvljax.latent._variable import Variable
from cvljax.structures import BitVector, Categorical
from cvljax.tasks._methods import Method
from cvljax.train import Histogram, Step, Task
from cvljax.train._task import Metrics, require_positive, require_range

# The tasks draw their own noise from lower streams of the same keys.
_STREAM = 100
# Only sparsemax over more than 10 bits can have a larger support, which then counts as this.
_MOST = 1024


# An estimator's field, and the setting that gives it.
_FIELDS = {"k": "k", "summed": "summed", "decay": "temperature_decay"}

Vector = Categorical | BitVector


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimatorSettings(Task):
    k: int = 10
    """k-sparsemax: the most outcomes that are summed."""
    summed: int = 1
    """sum-and-sample: how many of the likeliest outcomes are summed."""
    temperature_decay: float = 1e-5
    """gumbel and st-gumbel: the temperature is max(0.5, exp(-this * step))."""


def check_estimators(task: EstimatorSettings) -> None:
    require_positive(task, "k", "summed")
    require_range(task, 0, math.inf, "temperature_decay")


def _method(kind: type[latent.Estimator]) -> Method[latent.Estimator]:
    fields = [field.name for field in dataclasses.fields(kind)]

    def make(task: EstimatorSettings) -> latent.Estimator:
        values = {field: getattr(task, setting) for field, setting in _FIELDS.items()}
        values |= {"learning_rate": task.learning_rate, "skip_zeros": False}
        return kind(**{field: values[field] for field in fields if field in values})

    settings = tuple(_FIELDS[field] for field in fields if field in _FIELDS)
    return Method((kind.__doc__ or "").partition("\n")[0], make, settings)


METHODS = {name: _method(kind) for name, kind in latent.METHODS.items()}


def recommending(name: str) -> dict[str, Method[latent.Estimator]]:
    """The table, with this method first."""
    return {name: METHODS[name], **METHODS}


def make_estimator(task: EstimatorSettings) -> latent.Estimator:
    return METHODS[task.method].make(task)


def check_variable(task: EstimatorSettings, structure: Vector, width: int) -> None:
    try:
        check_pairing(make_estimator(task), Variable.of(structure, np.zeros((1, width)), None))
    except ValueError as error:
        raise InputError(str(error)) from None


def estimate(
    task: EstimatorSettings,
    structure: Vector,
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
        make_estimator(task),
        structure=structure,
        key=jax.vmap(jax.random.fold_in, in_axes=(0, None))(step.keys, _STREAM),
        state=step.state,
        features=features,
        where=step.where,
        axis_name=step.axis_name,
        training=training,
        has_aux=True,
    )


def costs(
    task: EstimatorSettings, width: int, found: latent.Estimate, counted: Array | bool = True
) -> Metrics:
    calls, mask = found.calls, jnp.asarray(counted)
    if not make_estimator(task).sparse:
        return {"decoder_calls": (calls, mask)}
    return {
        "decoder_calls": (calls, mask),
        "support": Histogram(calls, max(width + 1, task.k, _MOST), mask),
        "one_outcome": (100.0 * (calls == 1), mask),
        "certified": (100.0 * found.exact, mask),
    }


def review(
    task: EstimatorSettings,
    rows: Sequence[Mapping[str, Any]],
    remedy: str = "a lower --learning-rate",
) -> Sequence[str]:
    """Warn if nearly every support is a single outcome within the first quarter of the run."""
    if getattr(make_estimator(task), "k", None) == 1:
        return []
    for row in rows:
        early = row["split"] == "train" and row["step"] <= task.steps / 4
        if early and (share := row.get("one_outcome") or 0) >= 99:
            return [
                f"The support collapsed early: by step {row['step']} of {task.steps}, "
                f"{share:.1f}% of the examples had a single outcome. The sum then gives the "
                f"encoder no gradient. Try {remedy}."
            ]
    return []
