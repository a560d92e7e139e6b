"""What the trainer asks of a task."""

import abc
import dataclasses
import inspect
import math
import os
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
import optax
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.storage import Location
from cvljax.report import Section
from cvljax.report._audit import Audit

PRESETS = ("quick", "cpu", "paper")


class Split(Protocol):
    """Examples that are read a batch at a time, such as those of a memory-mapped file.

    A split may also have `buckets`, an array of one integer per example. Each batch then comes from
    one bucket, and may have that bucket's own shapes: short sentences need not be padded to the
    longest. Every shape costs one compilation.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, rows: NDArray[np.int64], /) -> Any:
        """A pytree of arrays with one entry per row. Other axes vary only with the bucket."""


@dataclasses.dataclass(frozen=True)
class Data:
    """A task's examples.

    Attributes:
        splits: `train`, `val` and any others. Each is a dictionary of arrays with one row per
            example, or a `Split`. Only `val` chooses the checkpoint.
        info: What the model needs to know of the data, such as a vocabulary, as JSON values.
            The run stores it.
        fingerprint: Text that changes whenever the content of a `Split` does, so that a run
            never resumes on other data. The trainer checks dictionaries of arrays by itself.
        notes: What users should know about the data. They are printed and put in the report.
        assessed: For some splits, on how many of their first examples `Task.assess` runs.
        initial: Starting values for some of the model's variables, such as word vectors, by
            their dotted path. Where one is NaN, the model's own stays.
    """

    splits: Mapping[str, Split | Mapping[str, Any]]
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    fingerprint: str = ""
    notes: Sequence[str] = ()
    assessed: Mapping[str, int] = dataclasses.field(default_factory=dict)
    initial: Mapping[str, NDArray[Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Trained:
    """A stored run, as `Task.predict` and `Task.explain` get it.

    Attributes:
        model: The model, with the weights that the run chose.
        info: The run's `Data.info`.
        data: Where its data is; `None` if it was generated.
    """

    model: Any
    info: dict[str, Any]
    data: Path | None


Rows = Sequence[Mapping[str, Any]]
"""A table of JSON values, with the same keys in each row."""


class Advice(NamedTuple):
    """Something to try after a run, which the report and the terminal give as a command."""

    reason: str
    command: str = ""
    """Such as "predict". "train" repeats the run's own command, into a new folder."""
    flags: Mapping[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Step:
    """What a loss may need beside the model and this device's rows of the batch.

    Attributes:
        number: The updates made so far; zero in evaluation.
        key: A random key that all devices share.
        keys: One key per row, from the seed, the step and the row's place in the global batch.
            Noise drawn from these does not depend on the number of devices.
        where: False for the rows that pad the batch. They repeat real rows and are not counted.
        state: The task's own state, from `Task.init_state` and then `Output.state`.
        axis_name: The device axis, for collectives.
    """

    number: Array
    key: Array
    keys: Array
    where: Array
    state: Any
    axis_name: str


@dataclasses.dataclass(frozen=True)
class Histogram:
    """A metric that is reported as `NAME_p10`, `NAME_median` and `NAME_p90`, not as a mean.

    Attributes:
        values: One integer per row, from 0 to `most`.
        most: The largest value; any larger one counts as this.
        mask: The rows that count.
    """

    values: Array
    most: int
    mask: Array | bool = True


Metrics = Mapping[str, Array | tuple[Array, Array] | Histogram]


@dataclasses.dataclass(frozen=True)
class Output:
    """What a loss returns.

    Attributes:
        loss: One value per row. The trainer minimises the mean over the global batch.
        metrics: One value per row for each name, or a `Histogram`, or a pair `(values,
            weights)`: booleans to average over some rows only, or lengths to average over words.
            By convention an accuracy is in percent. In evaluation, a pair named "loss" is
            reported in place of `loss`, for rows that have none.
        state: The task's next state, equal on every device; `None` keeps the current one.
    """

    loss: Array
    metrics: Metrics = dataclasses.field(default_factory=dict)
    state: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """Settings, data, a model and a loss. Subclass it as a frozen dataclass.

    Each field is a setting: it becomes a flag, is stored with the run, and may not change when
    the run resumes. A field that holds a `Path` may change, as only the data's content counts.
    So may one with `metadata={"movable": True}`. A run that was stored before a setting existed
    keeps the value in `metadata={"absent": value}`, or else takes the default.
    """

    name: ClassVar[str]
    """The name in results and folders; the class's own by default."""
    methods: ClassVar[tuple[str, ...]] = ("default",)
    """The values that `method` may take, the default first. A preset may name another."""
    method_help: ClassVar[Mapping[str, str]] = {}
    """For `--help`, a line on what each method does."""
    method_settings: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each method, which it reads of the settings that only some methods do. The command
    warns of a flag for any of the others."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Settings by preset, and by `"preset/method"`. The fields' defaults are the `cpu` preset."""
    select: ClassVar[str] = "loss"
    """The validation metric that chooses the checkpoint."""
    maximize: ClassVar[bool] = False
    """Whether more of that metric is better."""
    queries: ClassVar[Mapping[str, type]] = {}
    """For "predict" and "explain", if the task has them, a dataclass whose fields are the flags."""
    audits_itself: ClassVar[bool] = False
    """Whether every report has the `audit` of val."""

    method: str = ""
    """The training method."""
    steps: int = 1000
    """The number of updates."""
    batch_size: int = 64
    """Examples per update, over all devices."""
    accumulate: int = 1
    """Take each batch in this many parts, one after another, to save memory."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 casts what linear layers and convolutions multiply; float32 leaves it to JAX."""
    learning_rate: float = 1e-3
    """The optimiser's learning rate."""
    eval_every: int = 200
    """Steps between validations."""
    choose_weights: Literal["best", "last", "worst-group"] = "best"
    """The weights that are scored and used: those of the best validation, the last, or those
    whose worst group of --group-by did best on val."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        if "__dataclass_fields__" not in vars(type(self)):
            own = inspect.get_annotations(type(self))
            if any(ClassVar not in (hints[n], typing.get_origin(hints[n])) for n in own):
                raise InputError(
                    f"{type(self).__name__} has settings, so it needs "
                    "@dataclasses.dataclass(frozen=True, kw_only=True)."
                )
        if not self.method:
            object.__setattr__(self, "method", self.methods[0])
        if self.method not in self.methods:
            raise InputError(
                f"{self.name} has no method {self.method!r}. Choose from {', '.join(self.methods)}."
            )
        for name in (field.name for field in dataclasses.fields(self) if field.init):
            hint = hints[name]
            object.__setattr__(self, name, _conform(getattr(self, name), hint))
            choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else None
            if choices and getattr(self, name) not in choices:
                listed = " or ".join(map(str, choices))
                raise InputError(f"{name} must be {listed}, not {getattr(self, name)!r}.")
        require_positive(self, "steps", "batch_size", "accumulate", "learning_rate", "eval_every")
        if self.choose_weights == "worst-group" and type(self).score_groups is Task.score_groups:
            raise InputError(f"{self.name} scores no groups, so it cannot choose by the worst.")
        if self.batch_size % self.accumulate:
            raise InputError(
                f"accumulate must divide batch_size, {self.batch_size}, but is {self.accumulate}."
            )

    @classmethod
    def from_preset(cls, preset: str = "cpu", **settings: Any) -> Self:
        """The task at `quick`, `cpu` or `paper` settings, with any of them overridden."""
        if preset not in (known := preset_names(cls)):
            raise InputError(f"There is no preset {preset!r}. Choose from {', '.join(known)}.")
        chosen = cls.presets.get(preset, {})
        method = settings.get("method") or chosen.get("method") or cls.methods[0]
        chosen = {**chosen, **cls.presets.get(f"{preset}/{method}", {})}
        return cls(**{**chosen, **settings, "method": method})

    @abc.abstractmethod
    def load(self, path: Path | None, info: dict[str, Any] | None) -> Data:
        """Read the data at `path`, or generate some if it is `None`.

        `info` is `None` for training. To evaluate a run it is that run's `Data.info`, and the
        examples must be encoded to match it. Raise `InputError` for a bad file.
        """

    @abc.abstractmethod
    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> nnx.Module:
        """A new model for data with this `Data.info`."""

    @abc.abstractmethod
    def loss(self, model: Any, batch: Any, step: Step) -> Output:
        """The training loss of one device's rows. It runs under `jit` and `shard_map`."""

    def evaluate(self, model: Any, batch: Any, step: Step) -> Output:
        """The loss and metrics of held-out rows; by default those of `loss`."""
        return self.loss(model, batch, step)

    def assess(self, model: Any, batch: Any, step: Step) -> Metrics:
        """Metrics too slow for validation. They score the chosen weights on `Data.assessed`."""
        return {}

    def measure(self, model: Any, split: Split) -> Mapping[str, float]:
        """Metrics that `jit` cannot give, such as a simulator's. They score the chosen weights."""
        return {}

    def score_groups(self, model: Any, split: Split) -> Rows:
        """Each group's `column`, `value`, `examples` and `accuracy`. The worst is reported."""
        return ()

    def audit(
        self,
        trained: Trained,
        splits: Mapping[str, Split],
        *,
        names: Sequence[str] = (),
        budget: int | None = None,
        seed: int = 0,
    ) -> Audit | None:
        """The result of `cvljax audit` on the named splits, or on all that are held out.

        It is `None` if the task has no pair of inputs, or the examples are all alike.
        """
        return None

    def advise(self, audit: Audit | None) -> Sequence[Advice]:
        """What to try after this run."""
        found = [Advice("To score other labelled data:", "evaluate", {"data": "FOLDER"})]
        if "predict" in self.queries:
            found.append(Advice("To see how to use it on new input:", "predict", {"help": True}))
        return found

    def unused_settings(self, path: Path | None) -> set[str]:
        """Those that change nothing for this method and data. The report leaves them out."""
        own = self.method_settings.get(self.method)
        unused = set() if own is None else set().union(*self.method_settings.values()) - set(own)
        generating = {f.name for f in dataclasses.fields(self) if f.metadata.get("generates")}
        return unused if path is None else unused | generating

    def pictures(self, model: Any, splits: Mapping[str, Split]) -> Mapping[str, NDArray[np.uint8]]:
        """Grey or RGB images for the report, by title, from the model with the chosen weights."""
        return {}

    def tables(self, model: Any, splits: Mapping[str, Split]) -> Mapping[str, Rows]:
        """Tables for result.json and the report, by title, from the same model."""
        return {}

    def predict(self, trained: Trained, query: Any) -> Rows:
        """The result of `cvljax predict`, for an instance of `queries["predict"]`."""
        raise NotImplementedError

    def format(self, rows: Rows) -> str | None:
        """The result of `predict` in a file format of the task's own, if it has one."""
        return None

    def explain(self, trained: Trained, query: Any) -> Sequence[Section]:
        """The page of `cvljax explain`, for an instance of `queries["explain"]`."""
        raise NotImplementedError

    def review(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[str]:
        """Warnings about the rows of metrics.jsonl so far. They are printed and reported."""
        return ()

    def check(self, path: Path | None) -> None:
        """Raise `InputError` if the method does not go with the other settings, or with the data.

        It runs before any training, and should be quick. `path` is that of `load`.
        """
        return

    def init_state(self, info: dict[str, Any], key: Array) -> Any:
        """A pytree of arrays to carry from step to step and to checkpoint."""
        return ()

    def optimizer(self) -> optax.GradientTransformation:
        """Adam by default. When a run is extended, `self.steps` keeps its original value."""
        return optax.adam(self.learning_rate)


def preset_names(kind: type[Task]) -> list[str]:
    return list(dict.fromkeys([*PRESETS, *(name for name in kind.presets if "/" not in name)]))


def as_path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _conform(value: Any, hint: Any) -> Any:
    """Text as the path, and a list or a lone path or text as the tuple, that the type asks for."""
    kinds, is_text = alternatives(hint), isinstance(value, str | os.PathLike)
    if is_text and str in kinds:
        return value
    if is_text and Path in kinds:
        return as_path(value)
    for kind in (kind for kind in kinds if typing.get_origin(kind) is tuple):
        parts = typing.get_args(kind)
        if is_text or isinstance(value, list | tuple):
            items = [value] if is_text else value
            parts = parts[:1] * len(items) if parts[-1:] == (...,) else parts
            return tuple(map(_conform, items, parts)) if len(parts) == len(items) else value
    return value


def require_positive(task: Task, *names: str) -> None:
    for name in names:
        if not 0 < getattr(task, name) < math.inf:
            raise InputError(f"{name} must be positive, not {getattr(task, name)}.")


def require_range(task: Task, low: float, high: float, *names: str) -> None:
    for name in names:
        if not low <= getattr(task, name) < high:
            raise InputError(f"{name} must be in [{low}, {high}), not {getattr(task, name)}.")
