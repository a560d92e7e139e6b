"""A user's own task, small enough to compile at once."""

import dataclasses
import itertools
import os
import signal
import sys
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from cvljax.train import Data, Output, Task


class Net(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(2, axis_name="batch", rngs=rngs)
        self.linear = nnx.Linear(2, 1, rngs=rngs)

    def __call__(self, x):
        return self.linear(self.norm(x))[:, 0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Toy(Task):
    """Noisy regression."""

    methods: ClassVar = ("noisy", "clean")
    presets: ClassVar = {"quick": {"steps": 4}, "quick/clean": {"learning_rate": 0.5}}

    steps: int = 12
    batch_size: int = 8
    learning_rate: float = 0.1
    eval_every: int = 4

    def load(self, path, info):
        slope = 2.0 if path is None else float((path / "slope.txt").read_text())
        x = np.random.default_rng(0).normal(size=(41, 2)).astype(np.float32)
        parts = {"train": x[:21], "val": x[21:30], "test": x[30:]}
        return Data({name: {"x": x, "y": slope * x[:, 0]} for name, x in parts.items()})

    def build(self, info, rngs):
        return Net(rngs)

    def init_state(self, info, key):
        return {"seen": 0}

    def loss(self, model, batch, step):
        noise = jax.vmap(jax.random.normal)(step.keys) * (0.1 * (self.method == "noisy"))
        seen = step.state["seen"] + jax.lax.psum(step.where.sum(), step.axis_name)
        metrics = {"target": batch["y"], "seen": jnp.full_like(noise, seen)}
        return Output((model(batch["x"]) + noise - batch["y"]) ** 2, metrics, {"seen": seen})


class Signalling:
    """A split that sends this process a signal when its fourth batch is read."""

    def __init__(self, columns, number):
        self.columns, self.number, self.reads = columns, number, 0

    def __len__(self):
        return len(self.columns["x"])

    def __getitem__(self, rows):
        self.reads += 1
        if self.number and self.reads == 4:
            os.kill(os.getpid(), self.number)
        return {name: column[rows] for name, column in self.columns.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stoppable(Toy):
    def load(self, path, info):
        splits = super().load(path, info).splits
        train = Signalling(splits["train"], int(os.environ.get("TOY_SIGNAL", 0)))
        return Data({**splits, "train": train})


class Recording:
    """A split that notes which rows are read."""

    def __init__(self, columns, path):
        self.columns, self.path = columns, path

    def __len__(self):
        return len(self.columns["x"])

    def __getitem__(self, rows):
        with self.path.open("a") as file:
            print(rows.tolist(), file=file)
        return {name: column[rows] for name, column in self.columns.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Watched(Toy):
    """It writes the training rows that it reads to the file TOY_READS."""

    def load(self, path, info):
        splits = super().load(path, info).splits
        return Data({**splits, "train": Recording(splits["train"], Path(os.environ["TOY_READS"]))})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Killed(Toy):
    """It sends itself SIGKILL in place of rename number TOY_RENAME, by which a file gets whole."""

    def load(self, path, info):
        renames = itertools.count(1)

        def audit(event, arguments):
            if event == "os.rename" and next(renames) == int(os.environ["TOY_RENAME"]):
                os.kill(os.getpid(), signal.SIGKILL)

        if "TOY_RENAME" in os.environ:
            sys.addaudithook(audit)
        return super().load(path, info)
