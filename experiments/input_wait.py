"""The share of a step that each task waits for its batch, and what bfloat16 does to the step."""

import dataclasses
import time
from pathlib import Path

import jax
import tyro

from cvljax.tasks import TASKS
from cvljax.train import Task
from cvljax.train._batches import Loaded, load, one_of_each_shape, training_batches
from cvljax.train._steps import Stepper, make_mesh
from experiments._results import save
from experiments._timing import check_targets

FOLDERS = {
    "sentiment": "sst",
    "image": "cifar10",
    "semisup-vae": "mnist",
    "bit-vae": "mnist",
    "tree-sentiment": "sst",
    "tree-nli": "sick",
    "tree-dictionary": "wordnet",
    "parse": "ud-ewt",
}


def measure(task: Task, data: Loaded, seconds: float) -> dict[str, float]:
    """Each step is waited for, so no wait for input hides behind a step that is still running."""
    stepper, train = Stepper(task, data.info, make_mesh(1)), data.splits["train"]
    state, key = stepper.initial_state(0, data.initial), stepper.key(0, "training")
    stepper.compile(state, key, one_of_each_shape(train, stepper.layout))
    batches = training_batches(train, stepper.layout, 0, stepper.place)
    for budget in (seconds / 4, seconds):
        start, steps, waited = time.perf_counter(), 0, 0.0
        while (asked := time.perf_counter()) < start + budget:
            batch = jax.block_until_ready(next(batches))
            waited += time.perf_counter() - asked
            state, _ = jax.block_until_ready(stepper.update(state, key, batch))
            steps += 1
    batches.close()
    return {"ms per step": 1000 * (asked - start) / steps, "waiting": waited / (asked - start)}


def main(
    data: Path,
    glove: Path | None = None,
    tasks: tuple[str, ...] = tuple(TASKS),
    preset: str = "cpu",
    bfloat16: bool = False,
    seconds: float = 4,
) -> None:
    """Measure each task's default method.

    Args:
        data: The folder under which `cvljax download` has put each data set.
        glove: The word vectors, for the tasks on sentences.
        tasks: Those to measure. vqa, eqa and signal-game generate their data.
        preset: The settings.
        bfloat16: Whether to time that precision too.
        seconds: How long to time each.
    """
    rows = {}
    for name in tasks:
        on_sentences = FOLDERS.get(name) in ("sst", "sick", "wordnet", "ud-ewt")
        task = TASKS[name].from_preset(preset, **({"glove": glove} if on_sentences else {}))
        loaded = load(task, data / FOLDERS[name] if name in FOLDERS else None)
        rows[name] = measure(task, loaded, seconds)
        if bfloat16:
            halved = dataclasses.replace(task, precision="bfloat16")
            rows[name]["ms in bfloat16"] = measure(halved, loaded, seconds)["ms per step"]
        print(name, rows[name], flush=True)
    shares = [(f"{name}: waiting", row["waiting"], "<=", 0.05) for name, row in rows.items()]
    save(f"input-wait-{preset}-preset", {"tasks": rows, "targets": check_targets(shares)})


if __name__ == "__main__":
    tyro.cli(main)
