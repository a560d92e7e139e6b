"""The paper preset on generated files of VQA-CP v2's shapes: memory, and loading against the step.

It needs Linux, and about 0.7 MB of temporary disk per image.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from cvljax.data.vqa._question import Question
from cvljax.data.vqa._vqa_json import write_vqa_cp
from cvljax.tasks import VQA
from cvljax.train._batches import load, training_batches
from cvljax.train._steps import Stepper, make_mesh
from experiments._digit_scenes import tsv_line
from experiments._memory import in_fresh_process, watch_memory
from experiments._results import save
from experiments._timing import check_targets

BATCHES = 40


def write_files(folder: Path, images: int, questions: int = 40_000, answers: int = 3000) -> None:
    rng, asked = np.random.default_rng(0), []
    for number, words in enumerate(rng.integers(0, 16_000, (questions, 14))):
        text, answer = " ".join(f"w{word}" for word in words), f"answer{number % answers}"
        image = str(rng.integers(images))
        asked.append(Question(text, image, (answer,) * 10, answer, "other", "what", number))
    write_vqa_cp(folder, "train", asked[: -questions // 40])
    write_vqa_cp(folder, "test", asked[-questions // 40 :])
    with (folder / "features.tsv").open("w") as file:
        file.writelines(tsv_line(i, rng.random((36, 2048), np.float32)) for i in range(images))


def mean_ms(call: Callable[[], Any], warm: int, count: int) -> float:
    for repeats in (warm, count):
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(call())
    return 1000 * (time.perf_counter() - start) / count


def measure(folder: Path, steps: int) -> dict[str, float]:
    os.environ["CVLJAX_CACHE"] = os.fspath(folder / ".cache")
    peak, task, start = watch_memory(), VQA.from_preset("paper"), time.perf_counter()
    data = load(task, folder)
    found = {"answers": len(data.info["answers"]), "seconds to read": time.perf_counter() - start}
    stepper = Stepper(task, data.info, make_mesh(1))
    batches = training_batches(data.splits["train"], stepper.layout, 0, stepper.place)
    found["ms to load a batch"] = mean_ms(lambda: next(batches), BATCHES // 2, BATCHES)
    # The loader is at its largest when it waits with a full buffer.
    time.sleep(2)
    found["peak MB"] = peak()
    if steps:
        states, key, batch = [stepper.initial_state(0)], stepper.key(0, "training"), next(batches)

        def step(batch: Any) -> Any:
            states[0], totals = stepper.update(states[0], key, batch)
            return totals

        found["ms per step, data in place"] = mean_ms(lambda: step(batch), 1, steps)
        found["ms per step, with loading"] = mean_ms(lambda: step(next(batches)), steps // 2, steps)
    return found


def main(images: int = 400, steps: int = 2) -> None:
    """Measure at `images` and at ten times as many. On an accelerator, time 50 steps or more."""
    rows = {}
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as name:
            write_files(Path(name), count)
            rows[count] = in_fresh_process(measure, Path(name), steps * (count > images))
        print(count, rows[count], flush=True)
    few, many = rows.values()
    ahead = many["ms to load a batch"] / many["ms per step, data in place"]
    targets = check_targets(
        [
            ("memory at ten times the images", many["peak MB"] / few["peak MB"], "<=", 1.1),
            ("loading over the step", ahead, "<=", 1),
        ]
    )
    save("vqa-scale", {"images": rows, "targets": targets})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
