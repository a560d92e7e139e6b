"""What a run in training writes and reads back. All processes call this, and the first acts."""

import contextlib
import dataclasses
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax._io.storage import cause_of, clear_leftovers
from cvljax._io.terminal import say
from cvljax.train import _hosts
from cvljax.train._saving.checkpoints import (
    Checkpoint,
    Checkpoints,
    Position,
    from_arrays,
    require_fitting,
    split_parts,
    to_arrays,
)
from cvljax.train._saving.tensorboard import Events
from cvljax.train._steps import TrainState, Weights

T = TypeVar("T")


class Record(contextlib.AbstractContextManager["Record"]):
    """A locked run's log and checkpoints. Leaving the context waits for a save in flight."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self._checkpoints = run, Checkpoints(run.checkpoints)
        self._newest: Checkpoint | None = None
        self._writer = futures.ThreadPoolExecutor(1)
        self._saving: futures.Future[None] | None = None
        self._events: Events | None = None

    def __exit__(self, *exception: object) -> None:
        self._writer.shutdown()
        if self._events is not None:
            self._events.close()

    def write(self, action: Callable[[], T]) -> T:
        """Act on the folder. A failure to write says where the run stands."""

        def guarded() -> T:
            try:
                if self._saving is not None and self._saving.done():
                    self._saving.result()
                return action()
            except OSError as error:
                raise OSError(
                    f"{self.run.path} cannot be written: {cause_of(error)}. "
                    f"{self._last_good()} Mend that, and repeat the command to resume."
                ) from None

        return _hosts.on_first(guarded)

    def open_log(self, rows: int) -> int:
        """Go on after that many rows. Returns how many there are."""

        def start() -> int:
            kept = self.run.keep_rows(rows)
            self._events = Events(self.run.path / "tensorboard", kept)
            return len(kept)

        return self.write(start)

    def log(self, row: dict[str, Any]) -> None:
        def append() -> None:
            assert self._events is not None
            self.run.log(row)
            self._events.add(row)

        self.write(append)

    def _last_good(self) -> str:
        futures.wait([self._saving] if self._saving else [])
        if steps := self._checkpoints.steps():
            return f"The last good checkpoint is {self.run.checkpoints / str(steps[-1])}."
        return "There is no checkpoint yet."

    def last_good(self) -> str:
        return _hosts.on_first(self._last_good)

    def is_finished(self) -> bool:
        """Go back to the newest good checkpoint, and tell whether the run has its result."""

        def recover() -> bool:
            clear_leftovers(self.run.checkpoints)
            self._newest, damaged = self._checkpoints.newest_good()
            if self._newest is None and len(damaged) > 1:
                # The cause may well be outside the files, and starting again would lose the log.
                raise InputError(
                    "\n".join(map(str, damaged.values()))
                    + f"\nTo start again, remove {self.run.checkpoints} and any result.json."
                )
            for step, error in damaged.items():
                self.run.forget_result()
                kept = self._checkpoints.set_aside(step)
                say(f"{error}\nIt is now {kept}, and its steps will be repeated.")
            return self.run.has("result")

        return self.write(recover)

    def restore(self, like: TrainState) -> tuple[Position, TrainState, Weights] | None:
        """That checkpoint's position, state and best weights, on the devices of `like`."""
        (newest, self._newest), likes = (self._newest, None), split_parts(like, like.weights)

        def check() -> dict[str, Any] | None:
            for name, arrays in newest.parts.items() if newest else ():
                require_fitting(arrays, likes[name], self.run.checkpoints)
            return newest and dataclasses.asdict(newest.position)

        if (position := _hosts.on_first(check)) is None:
            return None
        own = newest.parts if newest else {name: to_arrays(x) for name, x in likes.items()}
        parts = {k: from_arrays(arrays, likes[k]) for k, arrays in _hosts.from_first(own).items()}
        return (
            Position(**position),
            parts["training"]._replace(weights=parts["last"]),
            parts["best"],
        )

    def rehearse(self, state: TrainState) -> None:
        """Start a trial checkpoint. `wait` then tells whether this run could be saved."""

        def start() -> None:
            self._saving = self._writer.submit(self._checkpoints.rehearse, to_arrays(state))

        self.write(start)

    def save(self, position: Position, state: TrainState, best: Weights) -> None:
        """Start to write a checkpoint, while training goes on."""

        def start() -> None:
            self._finish_saving()
            parts = {name: to_arrays(tree) for name, tree in split_parts(state, best).items()}
            self.run.sync_log()
            checkpoint = Checkpoint(Position(**dataclasses.asdict(position)), parts)
            self._saving = self._writer.submit(self._checkpoints.write, checkpoint)

        self.write(start)

    def _finish_saving(self) -> None:
        if self._saving is not None:
            self._saving.result()

    def wait(self) -> None:
        self.write(self._finish_saving)
