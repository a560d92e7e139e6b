"""Checkpoints, as Orbax folders of named arrays with their checksums."""

import collections
import dataclasses
import itertools
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cvljax._core.arrays import is_key
from cvljax._io.errors import InputError, first_line
from cvljax._io.storage import discard, is_out_of_room, scratch_for, staged
from cvljax.train._saving import folders
from cvljax.train._saving.folders import Arrays
from cvljax.train._steps import TrainState, Weights, leaf_name, replicate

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


def _named_leaves(tree: Any) -> dict[str, Any]:
    """The paths "a.b" and "a", "b" have one name, so a name that repeats is numbered."""
    seen, named = collections.Counter[str](), {}
    for path, x in jax.tree_util.tree_leaves_with_path(tree):
        name = stem = leaf_name(path)
        while name in named:
            seen[stem] += 1
            name = f"{stem}#{seen[stem] + 1}"
        named[name] = x
    return named


def to_arrays(tree: Any) -> Arrays:
    return {
        name: np.array(jax.random.key_data(x) if is_key(x) else x)
        for name, x in _named_leaves(tree).items()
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
    def restore(name: str, old: Any) -> Any:
        new = replicate(arrays[name], old.sharding.mesh)
        if is_key(old):
            return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
        return new.astype(old.dtype)

    leaves = itertools.starmap(restore, _named_leaves(like).items())
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def split_parts(state: TrainState, best: Weights) -> dict[str, Any]:
    trees = state.weights, best, state._replace(weights=Weights((), ()))
    return dict(zip(PARTS, trees, strict=True))


def _checksum(part: dict[str, Any]) -> int:
    """TensorStore notices a short file, but not every changed byte."""
    total = 0
    for name, value in sorted(part.items()):
        is_array = isinstance(value, np.ndarray | np.generic)
        content = value.tobytes() if is_array else json.dumps(value, sort_keys=True).encode()
        total = zlib.crc32(content, zlib.crc32(name.encode(errors="surrogatepass"), total))
    return total


def _read(folder: Path, names: tuple[str, ...]) -> Checkpoint:
    try:
        found = json.loads((folder / _INDEX).read_bytes())
        packed = found.get("packed", {})
        found |= {name: folders.restore(folder / name, packed.get(name, {})) for name in names}
        for name in ("position", *names):
            if _checksum(found[name]) != found["checksums"][name]:
                raise ValueError(f"the checksum of {name} differs.")
    except Exception as error:  # Orbax and TensorStore raise many types for a bad file.
        if isinstance(error, MemoryError | PermissionError) or is_out_of_room(error):
            raise
        raise Damaged(f"The checkpoint {folder} is damaged: {first_line(error)}") from None
    return Checkpoint(Position(**found["position"]), {name: found[name] for name in names})


def _write(folder: Path, checkpoint: Checkpoint) -> None:
    """Make `folder` and read it back, since Orbax can report a save that it has not made."""
    position = dataclasses.asdict(checkpoint.position)
    sums = {k: _checksum(v) for k, v in {"position": position, **checkpoint.parts}.items()}
    folder.mkdir()
    packed = {name: folders.save(folder / name, part) for name, part in checkpoint.parts.items()}
    index = {"position": position, "checksums": sums, "packed": packed}
    (folder / _INDEX).write_text(json.dumps(index))
    try:
        _read(folder, tuple(checkpoint.parts))
    except Damaged as error:
        raise OSError(f"a checkpoint cannot be read back. {str(error).rstrip('.')}") from None


class Checkpoints:
    """A run's checkpoints, for one process. The state is the same in all, so one is enough."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        names = (path.name for path in self.folder.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def write(self, checkpoint: Checkpoint) -> None:
        """Add a checkpoint, and keep the one before it. It gets its name only when whole."""
        with staged(self.folder / str(checkpoint.position.step)) as partial:
            _write(partial, checkpoint)
        for step in self.steps()[:-2]:
            discard(self.folder / str(step))

    def rehearse(self, state: Arrays) -> None:
        """Fail if these arrays cannot be written here and read back. Nothing is kept."""
        with scratch_for(self.folder / "trial") as trial:
            _write(trial, Checkpoint(Position(), {"state": state}))

    def read(self, step: int, names: tuple[str, ...] = PARTS) -> Checkpoint:
        return _read(self.folder / str(step), names)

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
