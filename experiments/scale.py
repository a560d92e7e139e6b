"""Time and memory at ten times the usual data, on generated files. It needs Linux and 5 GB."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from cvljax.data import prepare
from cvljax.tasks import VQA, ImageClassification
from cvljax.train import Task
from cvljax.train._batches import Layout, load, training_batches
from experiments._memory import in_fresh_process, watch_memory
from experiments._results import save
from experiments._timing import check_targets
from experiments.vqa_scale import write_files


def write_cifar(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 5))):
        records = rng.integers(0, 256, (count // 5, 3073), np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")


def write_photos(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        (own := folder / f"class{number % 10}").mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
        image.resize((320, 240)).save(own / f"{number}.jpg")


def write_regions(folder: Path, count: int) -> None:
    write_files(folder, count, questions=5 * count, answers=100)


# The usual sizes are those of our CIFAR-10 subset and DAQUAR, and of 120 MB of features.
CASES: dict[str, tuple[Callable[[Path, int], None], int, Task, str | None]] = {
    "CIFAR": (write_cifar, 20_000, ImageClassification(), None),
    "JPEG folders": (write_photos, 1500, ImageClassification(image_size=128), "images"),
    "region features": (write_regions, 400, VQA(), "vqa"),
}


def read(task: Task, folder: Path, cache: Path) -> dict[str, float]:
    """Read the files into an empty cache, and then go through one epoch of batches."""
    os.environ["CVLJAX_CACHE"] = os.fspath(cache)
    peak, start = watch_memory(), time.perf_counter()
    train = load(task, folder).splits["train"]
    batches = training_batches(train, Layout(task.batch_size), 0)
    for _ in range(len(train) // task.batch_size):
        next(batches)
    seconds = time.perf_counter() - start
    # The loader is at its largest when it waits with a full buffer.
    time.sleep(1)
    return {"seconds": seconds, "peak MB": peak()}


def convert(kind: str, folder: Path, cache: Path) -> dict[str, float]:
    os.environ["CVLJAX_CACHE"] = os.fspath(cache)
    peak, start = watch_memory(), time.perf_counter()
    prepare(kind, folder, folder.with_name("prepared"))
    return {"seconds": time.perf_counter() - start, "peak MB": peak()}


def main(cases: tuple[str, ...] = tuple(CASES)) -> None:
    rows: dict[str, dict[int, dict[str, float]]] = {}
    for name in cases:
        write, usual, task, kind = CASES[name]
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as root:
                (folder := Path(root, "files")).mkdir()
                cache, prepared = Path(root, "cache"), Path(root, "prepared")
                write(folder, count)
                found = {name: in_fresh_process(read, task, folder, cache)}
                if kind:
                    shutil.rmtree(cache)
                    found[f"{name}, prepare"] = in_fresh_process(convert, kind, folder, cache)
                    shutil.rmtree(folder)
                    shutil.rmtree(cache, ignore_errors=True)
                    found[f"{name}, prepared"] = in_fresh_process(read, task, prepared, cache)
            for label, figures in found.items():
                rows.setdefault(label, {})[count] = figures
                print(label, count, figures, flush=True)
    ratios = [
        (f"{label}: {figure}", many[figure] / few[figure], "<=", most)
        for label, (few, many) in ((label, row.values()) for label, row in rows.items())
        for figure, most in (("seconds", 10), ("peak MB", 1.2))
    ]
    save("scale", {"images": rows, "targets": check_targets(ratios)})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
