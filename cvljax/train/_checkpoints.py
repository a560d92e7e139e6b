"""Checkpoints, as Orbax folders of named arrays with their checksums."""

import contextlib
import dataclasses
import itertools
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp

from cvljax._core.arrays import is_key
from cvljax._io.errors import InputError, first_line
from cvljax._io.storage import discard, staged
from cvljax.train._steps import TrainState, Weights, leaf_name, replicate

Arrays = dict[str, Any]
"""Copies on the host, which depend on no device layout and outlive a donated state."""

PARTS = ("last", "best", "training")
_INDEX = "position.json"


@dataclasses.dataclass
class Position:
    """All of a run's progress that is not an array."""

    step: int = 0
    seconds: float = 0.0
    data: Any = None
    """The state of the Grain iterator."""
    rows: int = 0
    """The rows of metrics.jsonl that stand if the run goes on."""
    window: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The training metrics since the last row."""
    best_step: int = 0
    """The best scheduled validation; zero before the first."""
    best_score: float | None = None
    last_is_best: bool = True
    """Whether the latest weights, not those of `best_step`, are the ones to report."""

    @property
    def selected_step(self) -> int:
        return self.step if self.last_is_best else self.best_step


class Checkpoint(NamedTuple):
    position: Position
    parts: dict[str, Arrays]


class Damaged(InputError):
    """A checkpoint is not as it was written."""


def to_arrays(tree: Any) -> Arrays:
    return {
        leaf_name(path): np.array(jax.random.key_data(x) if is_key(x) else x)
        for path, x in jax.tree_util.tree_leaves_with_path(tree)
    }


def require_fitting(arrays: Arrays, like: Any, source: Path) -> None:
    stored = {name: x.shape for name, x in arrays.items()}
    wanted = {name: x.shape for name, x in to_arrays(like).items()}
    for name in sorted({*stored, *wanted}):
        there, here = stored.get(name, "missing"), wanted.get(name, "missing")
        if there != here:
            raise InputError(
                f"{source} belongs to another model: there, {name} is {there}, "
                f"and in the task it is {here}."
            )


def from_arrays(arrays: Arrays, like: Any) -> Any:
    def restore(path: tuple[Any, ...], old: Any) -> Any:
        new = replicate(arrays[leaf_name(path)], old.sharding.mesh)
        if is_key(old):
            return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
        return new.astype(old.dtype)

    return jax.tree_util.tree_map_with_path(restore, like)


def split_parts(state: TrainState, best: Weights) -> dict[str, Any]:
    trees = state.weights, best, state._replace(weights=Weights((), ()))
    return dict(zip(PARTS, trees, strict=True))


def _checksum(part: dict[str, Any]) -> int:
    """TensorStore notices a short file, but not every changed byte."""
    total = 0
    for name, value in sorted(part.items()):
        is_array = isinstance(value, np.ndarray | np.generic)
        content = value.tobytes() if is_array else json.dumps(value, sort_keys=True).encode()
        total = zlib.crc32(content, zlib.crc32(name.encode(), total))
    return total


def _as_process_zero() -> contextlib.AbstractContextManager[Any]:
    """Orbax drops NumPy arrays in silence in any other process, which on TPUs the writer can be."""
    if jax.process_index() == 0:
        return contextlib.nullcontext()
    return mock.patch(f"{ocp.multihost.process_index.__module__}.process_index", return_value=0)


@contextlib.contextmanager
def _checkpointer(index: int) -> Iterator[Any]:
    """One that waits for no other process."""
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    # Orbax logs a traceback for each failure that it then raises.
    logger = logging.getLogger("absl")
    before, logger.disabled = logger.disabled, True
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        logger.disabled = before


class Checkpoints:
    """A run's checkpoints, for one process. The state is the same in all, so one is enough."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        names = (path.name for path in self.folder.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def write(self, checkpoint: Checkpoint) -> None:
        """Add a checkpoint, and keep the one before it. It gets its name only when whole."""
        position = dataclasses.asdict(checkpoint.position)
        sums = {k: _checksum(v) for k, v in {"position": position, **checkpoint.parts}.items()}
        with staged(self.folder / str(checkpoint.position.step)) as partial:
            partial.mkdir()
            (partial / _INDEX).write_text(json.dumps({"position": position, "checksums": sums}))
            try:
                with _as_process_zero(), _checkpointer(0) as checkpointer:
                    for name, part in checkpoint.parts.items():
                        checkpointer.save(partial.resolve() / name, part)
            except ValueError as error:  # TensorStore's type for a full disk.
                raise OSError(first_line(error)) from None
        if jax.process_index() != 0:
            # If another version of Orbax sees through that, fail before older ones are removed.
            self.read(checkpoint.position.step)
        for step in self.steps()[:-2]:
            discard(self.folder / str(step))

    def read(self, step: int, names: tuple[str, ...] = PARTS) -> Checkpoint:
        folder = self.folder / str(step)
        try:
            found = json.loads((folder / _INDEX).read_bytes())
            with _checkpointer(jax.process_index()) as checkpointer:
                found |= {name: checkpointer.restore(folder.resolve() / name) for name in names}
            for name in ("position", *names):
                if _checksum(found[name]) != found["checksums"][name]:
                    raise ValueError(f"the checksum of {name} differs.")
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many types for a bad file.
            raise Damaged(f"The checkpoint {folder} is damaged: {first_line(error)}") from None
        return Checkpoint(Position(**found["position"]), {name: found[name] for name in names})

    def newest_good(self) -> tuple[Checkpoint | None, dict[int, Damaged]]:
        """With what is wrong with any newer ones."""
        damaged: dict[int, Damaged] = {}
        for step in reversed(self.steps()):
            try:
                return self.read(step), damaged
            except Damaged as error:
                damaged[step] = error
        return None, damaged

    def set_aside(self, step: int) -> Path:
        names = (self.folder / f"damaged-{step}-{number}" for number in itertools.count(1))
        return (self.folder / str(step)).rename(next(name for name in names if not name.exists()))
