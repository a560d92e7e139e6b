"""Kill runs with SIGKILL at random moments, resume them, and compare them with unbroken ones."""

import collections
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro

from cvljax import cli
from cvljax._io.run_folder import RunFolder
from cvljax.train._saving.checkpoints import Checkpoints
from experiments._results import save

# Both methods carry a state of their own. With so many checkpoints, kills often hit one.
COMMANDS = ("vqa --method counterfactual", "semisup-vae --method nvil")
FLAGS = "--preset quick --steps 150 --eval-every 20 --log-every 7 --checkpoint-every 5 --quiet"


def train(command: str, out: Path) -> None:
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    sys.exit(cli.main(["train", *command.split(), *FLAGS.split(), "--out", os.fspath(out)]))


def is_killed(command: str, out: Path, after: float | None = None) -> bool:
    process = multiprocessing.get_context("forkserver").Process(target=train, args=(command, out))
    process.start()
    process.join(after)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(f"{command} failed with the status {process.exitcode}.")
    return bool(process.exitcode)


def outcome(folder: Path) -> Any:
    """The result, the log without its times, and every byte of the final arrays."""
    run = RunFolder(folder)
    checkpoints = Checkpoints(run.checkpoints)
    parts = checkpoints.read(checkpoints.steps()[-1]).parts
    arrays = {(part, name): x.tobytes() for part in parts for name, x in parts[part].items()}
    return run.result(), [{**row, "seconds": 0} for row in run.rows()], arrays, run.report.exists()


def phase(folder: Path, rows_before: int) -> str:
    run = RunFolder(folder)
    if list(run.checkpoints.glob(".*.partial")):
        return "with a checkpoint half written or half removed"
    if run.has("result") or (run.checkpoints / "150").exists():
        return "scoring and reporting"
    return "starting" if lines(folder) == rows_before else "training"


def lines(folder: Path) -> int:
    log = folder / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def main(kills: int = 50, seed: int = 0) -> None:
    """Each start is killed at a moment drawn evenly from the time that an unbroken run takes."""
    multiprocessing.set_forkserver_preload(["cvljax.cli", "cvljax.tasks"])
    rng, phases, alike = random.Random(seed), collections.Counter[str](), []
    with tempfile.TemporaryDirectory() as name:
        root, unbroken = Path(name), {}
        os.environ["CVLJAX_CACHE"] = os.fspath(root / "cache")
        for index, command in enumerate(COMMANDS):
            # The first run fills the compilation cache.
            for folder in (root / f"cold{index}", root / f"warm{index}"):
                start = time.perf_counter()
                is_killed(command, folder)
                seconds = time.perf_counter() - start
            unbroken[command] = outcome(root / f"cold{index}"), seconds
        for index, command in enumerate(itertools.cycle(COMMANDS)):
            (expected, seconds), folder = unbroken[command], root / str(index)
            before = phases.total()
            while True:
                rows, delay = lines(folder), rng.uniform(0, seconds)
                if not is_killed(command, folder, delay if phases.total() < kills else None):
                    break
                phases[phase(folder, rows)] += 1
            if phases.total() > before:
                alike.append(outcome(folder) == expected)
                print(f"{command}: {phases.total() - before} kills, identical: {alike[-1]}")
            if phases.total() == kills:
                break
    save("kills", {"kills": phases, "runs": len(alike), "identical": sum(alike)})
    if not all(alike):
        raise SystemExit("A resumed run differs from the unbroken one.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
