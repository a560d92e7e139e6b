"""Starting runs, and comparing their folders."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from flax import nnx

from cvljax import train
from cvljax.cli import main

ROOT = Path(__file__).parent.parent


def fit(task, out, **options):
    return train.fit(task, out, **{"devices": 1, "log_every": 3, "verbose": False, **options})


class _Reached(BaseException):
    pass


def parsed(command):
    """The tasks that `cvljax train` or `cvljax compare` would hand to the trainer."""
    pytest.importorskip("tyro")

    def stop(tasks, *args, **options):
        raise _Reached(tasks if isinstance(tasks, list) else [tasks])

    with mock.patch.multiple(train, fit=stop, compare=stop), pytest.raises(_Reached) as reached:
        main(command.split() if isinstance(command, str) else command)
    return reached.value.args[0]


def log(run):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def weights(kind, run):
    return nnx.to_pure_dict(nnx.state(train.load_model(kind, run)))


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def start(task, out, *flags, **variables):
    """`cvljax train`, in a process of its own on the CPU."""
    pytest.importorskip("tyro")
    command = ["train", task, "--out", out, "--log-every", 3, "--quiet", *flags]
    own = {"JAX_PLATFORMS": "cpu", **{name: str(value) for name, value in variables.items()}}
    return subprocess.Popen(
        [sys.executable, "-m", "cvljax", *map(str, command)],
        cwd=ROOT,
        env={k: v for k, v in os.environ.items() if "CACHE_DIR" not in k} | own,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """Its exit status and output."""
    try:
        output = process.communicate(timeout=200)[0]
    finally:
        process.kill()
    return process.returncode, output
