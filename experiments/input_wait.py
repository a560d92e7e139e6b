"""The share of a step that each task waits for its batch, and what bfloat16 does to the step."""

import dataclasses
import time
from pathlib import Path

import jax
import tyro

from cvljax.tasks import TASKS
from cvljax.train import Task
from cvljax.train._batches import Loaded, load, one_of_each_shape, training_batches
from cvljax.train._loop import MAX_PENDING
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
    """As in the trainer, where the host runs some steps ahead, and then with none ahead."""
    stepper, train = Stepper(task, data.info, make_mesh(1)), data.splits["train"]
    state, key = stepper.initial_state(0, data.initial), stepper.key(0, "training")
    stepper.compile(state, key, one_of_each_shape(train, stepper.layout))
    batches = training_batches(train, stepper.layout, 0, stepper.place)

    def run(budget: float, ahead: int) -> tuple[float, float]:
        nonlocal state
        start, steps, waited = time.perf_counter(), 0, 0.0
        while time.perf_counter() < start + budget or steps % ahead:
            asked = time.perf_counter()
            batch = jax.block_until_ready(next(batches))
            # All of the wait counts if the device has run out of work by its end.
            waited += (time.perf_counter() - asked) * state.step.is_ready()
            state, _ = stepper.update(state, key, batch)
            if (steps := steps + 1) % ahead == 0:
                jax.block_until_ready(state)
        total = time.perf_counter() - start
        return 1000 * total / steps, waited / total

    run(seconds / 4, 1)
    (ms, waiting), (_, in_step) = run(seconds, MAX_PENDING), run(seconds, 1)
    batches.close()
    return {"ms per step": ms, "waiting": waiting, "waiting if each step is awaited": in_step}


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
