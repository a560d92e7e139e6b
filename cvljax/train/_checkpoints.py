"""Checkpoints, as Orbax folders of named arrays."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from cvljax._arrays import is_key
from cvljax._errors import InputError
from cvljax.train._steps import TrainState, Weights, leaf_name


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


def _to_arrays(tree: Any) -> dict[str, Any]:
    """Copies on the host, which depend on no device layout and outlive a donated state."""
    return {
        leaf_name(path): np.array(jax.random.key_data(x) if is_key(x) else x)
        for path, x in jax.tree_util.tree_leaves_with_path(tree)
    }


def _from_arrays(arrays: dict[str, Any], like: Any) -> Any:
    def restore(path: tuple[Any, ...], old: Any) -> Any:
        new = arrays[leaf_name(path)]
        if is_key(old):
            new = jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
        if new.shape != old.shape:
            raise ValueError(
                f"{leaf_name(path)} has shape {new.shape}, but the model's is {old.shape}"
            )
        return jax.device_put(new, old.sharding)

    return jax.tree_util.tree_map_with_path(restore, like)


def _parts(state: TrainState, best: Weights) -> dict[str, Any]:
    return {
        "last": state.weights,
        "best": best,
        "training": state._replace(weights=Weights((), ())),
    }


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """The two latest checkpoints of a run. Leaving the context waits for a save in flight."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self._folder = folder
        # Orbax's own read-only option logs a warning.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=None if read_only else 2,
            create=not read_only,
            enable_async_checkpointing=not read_only,
            cleanup_tmp_directories=not read_only,
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def __exit__(self, *exception: object) -> None:
        self._manager.close()

    @property
    def latest(self) -> int | None:
        step: int | None = self._manager.latest_step()
        return step

    def save(self, position: Position, state: TrainState, best: Weights) -> None:
        items = {
            name: ocp.args.StandardSave(_to_arrays(tree))
            for name, tree in _parts(state, best).items()
        }
        progress = ocp.args.JsonSave(dataclasses.asdict(position))
        self._manager.save(position.step, args=ocp.args.Composite(position=progress, **items))

    def wait(self) -> None:
        self._manager.wait_until_finished()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types for a bad file.
            folder = self._folder / str(self.latest)
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise InputError(
                f"The checkpoint {folder} is damaged or belongs to another model: {cause}\n"
                "Remove that folder to go back to the checkpoint before it."
            ) from None

    def _read(self, **items: Any) -> Any:
        return self._manager.restore(self.latest, args=ocp.args.Composite(**items))

    def position(self) -> Position | None:
        """Where the latest checkpoint stands, if there is one."""
        if self.latest is None:
            return None
        with self._reading():
            return Position(**self._read(position=ocp.args.JsonRestore())["position"])

    def _restore(self, parts: dict[str, Any]) -> dict[str, Any]:
        items = {name: ocp.args.StandardRestore(_to_arrays(tree)) for name, tree in parts.items()}
        with self._reading():
            stored = self._read(**items)
            return {name: _from_arrays(stored[name], like) for name, like in parts.items()}

    def restore(self, like: TrainState) -> tuple[TrainState, Weights]:
        """The latest state and the best weights, on the devices of `like`."""
        parts = self._restore(_parts(like, like.weights))
        return parts["training"]._replace(weights=parts["last"]), parts["best"]

    def selected(self, position: Position, like: Weights) -> Weights:
        """The weights that validation chose."""
        name = "last" if position.last_is_best else "best"
        weights: Weights = self._restore({name: like})[name]
        return weights
