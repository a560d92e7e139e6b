"""Timing the steps of a stored run."""

import time
from pathlib import Path

import jax

from cvljax import train
from cvljax._io.run_folder import RunFolder
from cvljax.train._batches import load, training_batches
from cvljax.train._config import stored_task
from cvljax.train._saving.record import Record
from cvljax.train._steps import Stepper, make_mesh


def time_step(kind: type[train.Task], run: Path, steps: int = 30) -> float:
    """The mean seconds of further steps from a run's last checkpoint, with their loading."""
    folder = RunFolder(run)
    task = stored_task(kind, folder)
    data = load(task, folder.config()["data"]["path"])
    stepper = Stepper(task, data.info, make_mesh(1))
    with folder.lock(), Record(folder) as record:
        record.is_finished()
        _, state, _ = record.restore(stepper.initial_state(0))
    key = stepper.key(0, "training")
    # The first pass compiles every shape that the second meets.
    for _ in range(2):
        batches = training_batches(data.splits["train"], stepper.layout, 0)
        start = time.perf_counter()
        for _ in range(steps):
            state, _ = stepper.update(state, key, next(batches))
        jax.block_until_ready(state)
    return (time.perf_counter() - start) / steps
