"""Many short runs of one task. Their numbers are traced, so a reading compiles only once."""

import contextlib
import copy
import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp

from cvljax.train._batches import Loaded, training_batches
from cvljax.train._metrics import Means
from cvljax.train._steps import Stepper, make_mesh
from experiments._reading import Reading, uncounted_state

Knobs = dict[str, float]


class Trials:
    def __init__(self, task: Any, data: Loaded, *, shifted: bool = False) -> None:
        self._task, self._data = task, data
        self._splits = {"accuracy": "val", **({"shifted": "test"} if shifted else {})}
        self._stepper = Stepper(task, data.info, make_mesh(1))
        self._update = jax.jit(self._next_state, static_argnums=(0, 1), donate_argnums=3)

    def _next_state(self, method: str, fixed: Any, knobs: Knobs, *step: Any) -> Any:
        stepper, knobs = copy.copy(self._stepper), dict(knobs)
        stepper.task = dataclasses.replace(self._task, method=method, **dict(fixed[0]))
        # Past the task's checks, which need numbers.
        put = functools.partial(object.__setattr__, stepper.task)
        for name in ("learning_rate", "weight_decay"):
            put(name, knobs.pop(name))
        if method == "counterfactual":
            put("objective", lambda: Reading(**dict(fixed[1]), **knobs))
        return stepper._next_state(*step)

    def _accuracies(self, weights: Any, seed: int) -> dict[str, float]:
        return {
            name: self._stepper.evaluate(weights, self._data.splits[split], seed)["accuracy"]
            for name, split in self._splits.items()
        }

    def run(self, reading: str | dict[str, Any], knobs: Knobs, seed: int) -> dict[str, float]:
        """The best accuracy on val, and u and the variance in the first and the last tenth."""
        task, stepper, started = self._task, self._stepper, time.monotonic()
        method, own = (reading, {}) if isinstance(reading, str) else ("counterfactual", reading)
        traced = {name: jnp.float32(x) for name, x in knobs.items() if name != "prior"}
        fixed = tuple((k, x) for k, x in knobs.items() if k == "prior"), tuple(own.items())
        state, key = stepper.initial_state(seed, self._data.initial), stepper.key(seed, "training")
        state = state._replace(
            task=jax.device_put(uncounted_state(task.prior), state.step.sharding)
        )
        batches = training_batches(self._data.splits["train"], stepper.layout, seed, stepper.place)
        tenths, scores = {0: Means(), 9: Means()}, []
        with contextlib.closing(batches):
            for step in range(task.steps):
                state, totals = self._update(method, fixed, traced, state, key, next(batches))
                if (tenth := 10 * step // task.steps) in tenths:
                    tenths[tenth].add(jax.device_get(totals))
                if (step + 1) % task.eval_every == 0:
                    scores.append(self._accuracies(state.weights, seed))
        result = {**max(scores, key=lambda x: x["accuracy"]), "seconds": time.monotonic() - started}
        for when, means in {"first": tenths[0].values(), "last": tenths[9].values()}.items():
            variance = means.get("loss_variance_reweighted", means["loss_variance"])
            result[f"{when} variance"] = variance
            if shares := [x for name, x in means.items() if name.startswith("u_")]:
                result[f"{when} u"] = sum(shares) / len(shares)
        return {name: float(f"{x:.4g}") for name, x in result.items()}
