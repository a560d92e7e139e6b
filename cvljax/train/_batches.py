"""From a task's splits to batches."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from cvljax._core.arrays import batch_size
from cvljax._io.errors import InputError
from cvljax._io.storage import Location
from cvljax.train._task import Data, Split, Task

_MAX_STEPS = 2**31
_LARGE, _MAX_THREADS, _AHEAD = 2**24, 8, 4


@dataclasses.dataclass(frozen=True)
class _Arrays:
    columns: Any
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: NDArray[np.int64]) -> Any:
        return jax.tree.map(lambda column: column[rows], self.columns)


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A task's `Data`, checked, with one fingerprint for all of it."""

    path: Path | None
    splits: dict[str, Split]
    info: dict[str, Any]
    fingerprint: str
    notes: list[str]
    assessed: dict[str, int]
    initial: dict[str, NDArray[Any]]


def load(task: Task, location: Location | None, info: dict[str, Any] | None = None) -> Loaded:
    path = None if location is None else Path(location).expanduser()
    if path is not None and not path.exists():
        raise InputError(f"The data folder {path} does not exist.")
    data = task.load(path, info)
    if not isinstance(data, Data):
        raise InputError(f"{task.name}.load must return a cvljax.train.Data.")
    if info is None and not {"train", "val"} <= set(data.splits):
        raise InputError(f"{task.name} needs splits train and val, not {list(data.splits)}.")
    digest = hashlib.sha256(data.fingerprint.encode())
    splits: dict[str, Split] = {}
    for name, split in data.splits.items():
        if isinstance(split, Mapping):
            columns = jax.tree.map(np.asarray, dict(split), is_leaf=lambda x: isinstance(x, list))
            try:
                split = _Arrays(columns, batch_size(columns, f"The split {name}"))
            except ValueError as error:
                raise InputError(str(error)) from None
            for column in jax.tree.leaves(columns):
                digest.update(np.ascontiguousarray(column).view(np.uint8).data)
        if not len(split):
            raise InputError(f"The split {name} has no examples.")
        digest.update(f"{name} {len(split)}".encode())
        splits[name] = split
    fingerprint = digest.hexdigest()
    if data.initial:
        # Apart from the rest, because evaluation has no starting values to compare.
        for values in data.initial.values():
            digest.update(np.ascontiguousarray(values).data)
        fingerprint += f"+{digest.hexdigest()}"
    # The model must see the same values now as when they are read back from the run.
    stored = json.loads(json.dumps(data.info))
    if unknown := set(data.assessed) - set(splits):
        raise InputError(f"{task.name} assesses {', '.join(sorted(unknown))}, which is no split.")
    place, notes = path and path.resolve(), list(data.notes)
    extras = dict(data.assessed), dict(data.initial)
    return Loaded(place, splits, stored, fingerprint, notes, *extras)


class Batch(NamedTuple):
    """This process's share of a global batch, which is padded so that the devices can share it."""

    examples: Any
    places: Any
    """What each row's random key is made from."""
    where: Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the rows of a global batch go."""

    size: int
    devices: int = 1
    parts: int = 1
    """Each device holds its share of the first part, then of the second, and so on."""
    process: int = 0
    processes: int = 1

    def places(self) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """For each row of this process, its place in the batch, and whether it is real."""
        part = self.size // self.parts
        slots = np.arange(-(-part // self.devices) * self.devices).reshape(self.devices, 1, -1)
        # Zeros could be a point where the loss is infinite; a repeated row cannot.
        places = slots % part + part * np.arange(self.parts)[:, None]
        real = np.broadcast_to(slots < part, places.shape)
        own = (self.processes, -1)
        return places.reshape(own)[self.process], real.reshape(own)[self.process]


def make_batch(split: Split, rows: NDArray[np.int64], layout: Layout) -> Batch:
    places, real = layout.places()
    where = real & (places < len(rows))
    return Batch(split[rows[places % len(rows)]], places.astype(np.int32), where)


def _buckets(split: Split) -> list[NDArray[np.int64]]:
    """The rows of each bucket."""
    labels = np.asarray(getattr(split, "buckets", np.zeros(len(split), int)))
    if labels.shape != (len(split),):
        raise InputError(f"buckets must have shape ({len(split)},), not {labels.shape}.")
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def training_batches(
    split: Split, layout: Layout, seed: int, place: Callable[[Batch], Batch] | None = None
) -> Any:
    """An endless Grain iterator over reshuffled epochs; its state is the position in them.

    Each bucket has epochs of its own, and they take turns in proportion to their sizes. `place`
    moves batches to the devices ahead of their step.
    """
    # Imported late, so that steps can be tested and timed on a machine without Grain.
    import grain

    buckets, size = _buckets(split), layout.size
    turns = [np.arange(len(rows)) for rows in buckets]
    owners = np.repeat(np.arange(len(buckets)), list(map(len, buckets)))
    times = np.concatenate([(each + 0.5) / len(each) for each in turns])
    schedule = np.column_stack([owners, np.concatenate(turns)])[np.argsort(times, kind="stable")]

    @functools.lru_cache(maxsize=2 * len(buckets))
    def order(bucket: int, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([seed, epoch, bucket]).permutation(buckets[bucket])

    def batch(step: int) -> Batch:
        bucket, turn = schedule[step % len(split)].tolist()
        count = len(buckets[bucket])
        turn += step // len(split) * count
        epochs, places = np.divmod(turn * size + np.arange(size), count)
        rows = np.concatenate(
            [order(bucket, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
        )
        return make_batch(split, rows, layout)

    # Grain's elements are whole batches: its cost per element would rival a small model's step.
    batches, threads = grain.MapDataset.range(_MAX_STEPS).map(batch), 1
    if sum(np.asarray(x).nbytes for x in jax.tree.leaves(batch(0))) > _LARGE:
        # Copies this long release the interpreter, so threads can share them.
        threads = min(_cores(), _MAX_THREADS)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(threads, _AHEAD))
    return iter(batches.map(place or (lambda batch: batch)).to_iter_dataset(options))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def one_of_each_shape(split: Split, layout: Layout) -> Iterator[Batch]:
    return (make_batch(split, rows[: layout.size], layout) for rows in _buckets(split))


def evaluation_batches(split: Split, count: int, layout: Layout) -> Iterator[Batch]:
    """Each of the first `count` examples once. A row's place is its index in the split."""
    for bucket in _buckets(split):
        wanted = bucket[bucket < count]
        for start in range(0, len(wanted), layout.size):
            rows = wanted[start : start + layout.size]
            batch = make_batch(split, rows, layout)
            yield batch._replace(places=rows[batch.places % len(rows)].astype(np.int32))
