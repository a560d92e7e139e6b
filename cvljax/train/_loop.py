"""The training loop."""

import contextlib
import copy
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar, say
from cvljax.train import _hosts
from cvljax.train._batches import Loaded, one_of_each_shape, training_batches
from cvljax.train._metrics import Means, Totals
from cvljax.train._profile import tracing
from cvljax.train._saving.checkpoints import Position
from cvljax.train._saving.record import Record
from cvljax.train._scores import WORST_GROUP, worst_group
from cvljax.train._steps import Stepper, TrainState, Weights

# The devices may run this many steps ahead of the host's checks.
MAX_PENDING = 10


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped a run, after a checkpoint was written."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class Diverged(FloatingPointError):
    """The loss or its gradient is no longer finite. No such state is ever checkpointed."""


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect the first SIGINT or SIGTERM in a list; a second one acts as usual."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


@dataclasses.dataclass(frozen=True)
class Logging:
    """The options that change no result."""

    log_every: int
    checkpoint_every: int | None
    verbose: bool
    profile: bool = False

    def __post_init__(self) -> None:
        for name in ("log_every", "checkpoint_every"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be positive, not {value}.")


def _describe(metrics: dict[str, float], prefix: str) -> str:
    shown = [name for name in ("accuracy", "decoder_calls", "loss") if name in metrics]
    return "  ".join([prefix, *(f"{name} {metrics[name]:.4g}" for name in shown)])


class Loop:
    """A run in progress, from its latest checkpoint if it has one."""

    def __init__(
        self, record: Record, stepper: Stepper, data: Loaded, seed: int, logging: Logging
    ) -> None:
        self._record, self._run, self._data, self._logging = record, record.run, data, logging
        self._task = task = stepper.task
        self._title = f"{task.method}, seed {seed}"
        self._stepper, self._seed, self._key = stepper, seed, stepper.key(seed, "training")
        state = stepper.initial_state(seed, data.initial)
        start: tuple[Position, TrainState, Weights]
        start = record.restore(state) or (Position(), state, jax.tree.map(jnp.copy, state.weights))
        self.position, self._state, self._best = start
        self._saved = self.position.step
        self._stop, self._signals = 0, list[int]()
        self._pending: list[Totals] = []
        self._status = ""
        self._warned: set[str] = set()
        self._started = time.monotonic() - self.position.seconds

    @property
    def selected(self) -> Weights:
        return self._state.weights if self.position.last_is_best else self._best

    def run_until(self, steps: int) -> None:
        position, logging = self.position, self._logging
        if position.step >= steps:
            return
        if position.step and logging.verbose:
            say(f"Resuming {self._run.path} from step {position.step}.")
        position.rows = self._record.open_log(position.rows)
        stepper, train = self._stepper, self._data.splits["train"]
        self._record.rehearse(self._state)
        stepper.compile(self._state, self._key, one_of_each_shape(train, stepper.layout))
        self._record.wait()
        self._batches = training_batches(train, stepper.layout, self._seed, stepper.place)
        if position.step:
            self._batches.set_state(position.data)
        traced = self._run.path / "profile" if logging.profile and _hosts.is_first() else None
        with (
            _deferred_signals() as self._signals,
            contextlib.closing(self._batches),
            progress_bar(self._title, steps, position.step, show=logging.verbose) as show,
            tracing(
                traced, steps - position.step, lambda: jax.block_until_ready(self._state)
            ) as mark,
        ):
            while position.step < steps and not self._stop:
                mark()
                self._step(show, save=position.step + 1 < steps)
            self._collect()
            if position.step == steps:
                self._finish()
            elif position.step != self._saved:
                self._save(position)
            show(position.step, self._status)
            self._record.wait()
            self._agree_on_signals()
        if self._stop:
            raise Interrupted(
                f"Stopped at step {position.step} and saved. Repeat the command to resume.",
                self._stop,
            )

    def _agree_on_signals(self) -> None:
        """One process's signal stops all of them, at the same step."""
        self._stop = max(_hosts.gather(max(self._signals, default=0)))

    def _step(self, show: Callable[[int, str], None], *, save: bool) -> None:
        position, task = self.position, self._task
        self._state, totals = self._stepper.update(self._state, self._key, next(self._batches))
        self._pending.append(totals)
        position.step += 1
        periods = (self._logging.log_every, task.eval_every, self._logging.checkpoint_every)
        log, validate, checkpoint = (position.step % (p or task.eval_every) == 0 for p in periods)
        # Several processes must all make their checks at the same steps.
        due = len(self._pending) >= MAX_PENDING or (self._signals and jax.process_count() == 1)
        if log or validate or checkpoint or due:
            self._collect()
            self._agree_on_signals()
            show(position.step, self._status)
        if log:
            self._log_training()
        if validate:
            score = self._validate()
            if self._improves(score):
                position.best_step, position.best_score = position.step, score
                self._best = jax.tree.map(jnp.copy, self._state.weights)
        position.last_is_best = position.best_step in (0, position.step)
        if checkpoint and save:
            self._save(position)

    def _collect(self) -> None:
        """Add the pending steps' metrics one by one, so that the sums survive a resume exactly."""
        window = Means(self.position.window)
        first = self.position.step - len(self._pending) + 1
        for step, totals in enumerate(jax.device_get(self._pending), first):
            for name in ("loss", "gradient_norm"):
                if not math.isfinite(totals[name][0]):
                    raise Diverged(
                        f"Training diverged at step {step}: the {name.replace('_', ' ')} is "
                        f"{totals[name][0]}. {self._record.last_good()} Try a lower learning rate "
                        "in a new run folder."
                    )
            window.add(totals)
        self._pending.clear()

    def _log(self, split: str, metrics: dict[str, Any]) -> None:
        seconds = round(time.monotonic() - self._started, 2)
        row = {"step": self.position.step, "split": split, "seconds": seconds, **metrics}
        self._record.log(row)
        self.position.rows += 1

    def _log_training(self) -> None:
        metrics = Means(self.position.window).values()
        self._log("train", metrics)
        self.position.window = {}
        if not self.position.best_step:
            self._status = _describe(metrics, "train")

    def _validate(self) -> float:
        task = self._task
        metrics = self._stepper.evaluate(self._state.weights, self._data.splits["val"], self._seed)
        if task.select not in metrics:
            raise InputError(f"{task.name} selects on {task.select}, but has {list(metrics)}.")
        chooser = task.select
        if task.choose_weights == "worst-group":
            worst = worst_group(self._stepper, self._state.weights, self._data.splits["val"])
            if worst is None:
                raise InputError("val has no groups, so the worst cannot choose the weights.")
            metrics[chooser := WORST_GROUP] = worst["accuracy"]
        self._log("val", metrics)
        self._status = _describe(metrics, "val")
        for warning in task.review(self._run.rows()) if self._logging.verbose else ():
            if warning not in self._warned:
                say(f"{self._title}: {warning}")
                self._warned.add(warning)
        return metrics[chooser]

    def _improves(self, score: float) -> bool:
        if self._task.choose_weights == "last":
            return False
        best = self.position.best_score
        if best is None:
            return not math.isnan(score)
        maximize = self._task.maximize or self._task.choose_weights == "worst-group"
        return score > best if maximize else score < best

    def _finish(self) -> None:
        """Log and validate the last step without leaving a trace on a run that goes on."""
        scheduled = copy.deepcopy(self.position)
        if self.position.window:
            self._log_training()
        if self.position.step % self._task.eval_every:
            scheduled.last_is_best |= self._improves(self._validate())
        self.position.last_is_best = scheduled.last_is_best
        self._save(scheduled)

    def _save(self, position: Position) -> None:
        position.data = self._batches.get_state()
        position.seconds = time.monotonic() - self._started
        self._record.save(position, self._state, self._best)
        self._saved = position.step
