"""The eqa task's episodes, from generated houses or from files."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._errors import InputError
from cvljax._importing import import_named
from cvljax.data._episodes import Episode, fit_views, read_episodes
from cvljax.data._hold_out import choose_share
from cvljax.data._padded import choose_widths
from cvljax.data._vocabulary import encode_words, tokenize
from cvljax.embodied import Environment, Houses
from cvljax.train import Data, Task
from cvljax.train._task import require_positive, require_range

Views = Callable[[list[tuple[str, int]]], NDArray[np.uint8]]
"""From episodes' names and steps to the recorded views."""


@dataclasses.dataclass(frozen=True)
class Source:
    episodes: list[Episode]
    views: Views
    environment: Environment | None


class Episodes:
    """A `Split` whose examples are episodes from some first step on. Padding's action is -1."""

    def __init__(self, source: Source, words: Sequence[str], buckets: int, *, ends: bool) -> None:
        self.source, episodes = source, source.episodes
        questions = [episode.question for episode in episodes]
        self.tokens = encode_words(questions, words, max(len(tokenize(q)) for q in questions) or 1)
        lengths = np.array([len(episode.actions) for episode in episodes])
        self._rows, self._first = np.arange(len(episodes)), np.zeros(len(episodes), int)
        if ends:
            # Evaluation starts an agent on the path, with no memory; so does half of training.
            self._rows = np.tile(self._rows, 2)
            self._first = np.append(self._first, np.random.default_rng(0).integers(lengths))
        lengths = lengths[self._rows] - self._first
        widths = choose_widths(lengths, buckets)
        self.buckets = widths[np.searchsorted(widths, lengths)]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        actions, wanted = np.full((len(rows), self.buckets[rows].max()), -1, np.int32), []
        for own, row, first in zip(actions, self._rows[rows], self._first[rows], strict=True):
            name, _, _, taken = self.source.episodes[row]
            own[: len(taken) - first] = taken[first:]
            wanted += [(name, step) for step in range(first, len(taken))]
        real = self.source.views(wanted)
        views = np.zeros((*actions.shape, *real.shape[1:]), np.uint8)
        views[actions >= 0] = real
        return {"tokens": self.tokens[self._rows[rows]], "views": views, "actions": actions}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EQAData(Task):
    """The settings of the data, and `load`."""

    simulator: str = ""
    """With --data: my_module:make, where make() gives a cvljax.embodied.Environment."""
    view_size: int = 32
    """The side that views are scaled to; a multiple of 16."""
    houses: int = 640
    """How many training houses to generate when there is no data folder."""
    val_houses: int = 16
    """How many to generate for val."""
    test_houses: int = 57
    """How many to generate for test."""
    held_out: float = 0.1
    """The share of the training houses for a val or test split that the files lack."""
    buckets: int = 3
    """How many lengths the training episodes are padded to. Each costs one compilation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "houses", "val_houses", "test_houses", "held_out", "buckets")
        require_range(self, 0, 1, "held_out")
        if self.view_size not in range(16, 257, 16):
            raise InputError(f"view_size must be a multiple of 16 up to 256, not {self.view_size}.")

    def check(self, path: Path | None) -> None:
        if self.simulator and path is None:
            raise InputError("--simulator needs --data, with episodes that were recorded in it.")

    def _generate(self, name: str) -> Source:
        count = {"train": self.houses, "val": self.val_houses, "test": self.test_houses}[name]
        houses = _houses(count, name, size=self.view_size)

        def views(wanted: list[tuple[str, int]]) -> NDArray[np.uint8]:
            return houses.render([houses.start(*each) for each in wanted])

        return Source(houses.episodes, views, houses)

    def _sources(
        self, path: Path | None, info: dict[str, Any] | None
    ) -> tuple[dict[str, Source], str, list[str]]:
        """The splits, a fingerprint of their views, and notes."""
        if path is None:
            return {name: self._generate(name) for name in ("train", "val", "test")}, "", []
        given, store = read_episodes(path, self.view_size)
        if None in given:
            is_new = info is not None and info["views"] != store.fingerprint and len(given) == 1
            given.setdefault("test" if is_new else "train", []).extend(given.pop(None))
        if info is None and "train" not in given:
            raise InputError(f"{path} has no table of training episodes.")
        notes = _complete(given, self.held_out) if "train" in given else []

        def views(wanted: list[tuple[str, int]]) -> NDArray[np.uint8]:
            rows = [store.offsets[store.index[name]] + step for name, step in wanted]
            return store.features[rows].reshape(-1, self.view_size, self.view_size, 3)

        environment = _import_simulator(self.simulator) if self.simulator else None
        if environment is None:
            notes.append("Without --simulator, only the imitation of recorded actions is scored.")
        names = [name for name in ("train", "val", "test") if name in given]
        return {n: Source(given[n], views, environment) for n in names}, store.fingerprint, notes

    def load(self, path: Path | None, info: dict[str, Any] | None) -> Data:
        sources, views, notes = self._sources(path, info)
        if info is None:
            met = {word for each in sources["train"].episodes for word in tokenize(each.question)}
            info = {"words": ["<padding>", "<unknown>", *sorted(met)], "views": views}
        splits, digest = {}, hashlib.sha256(views.encode())
        for name, source in sources.items():
            buckets = self.buckets if name == "train" else 1
            splits[name] = Episodes(source, info["words"], buckets, ends=name == "train")
            digest.update(repr([(e.name, e.question, e.actions) for e in source.episodes]).encode())
            houses = {episode.house for episode in source.episodes}
            notes.append(f"{name} has {len(source.episodes):,} episodes in {len(houses):,} houses.")
        return Data(splits, info, digest.hexdigest(), notes)

    def _views(self, environment: Environment, states: Sequence[Any]) -> NDArray[np.uint8]:
        return fit_views(np.asarray(environment.render(states)), self.view_size, "render")


# `compare` loads the data once per method.
_houses = functools.lru_cache(maxsize=3)(Houses)


def _complete(splits: dict[str | None, list[Episode]], share: float) -> list[str]:
    """Make the missing splits from whole houses. Returns notes."""
    notes = []
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
        notes.append("With no test table, the given validation split serves as test.")
    for name in ("test", "val"):
        houses = {episode.house for episode in splits["train"]}
        if name not in splits:
            if not (held := choose_share(houses, share)):
                raise InputError(f"There are too few training houses to hold any out as {name}.")
            splits[name] = [episode for episode in splits["train"] if episode.house in held]
            splits["train"] = [episode for episode in splits["train"] if episode.house not in held]
        elif seen := houses & {episode.house for episode in splits[name]}:
            notes.append(f"{len(seen):,} of the {name} houses are in train too, so not unseen.")
    return notes


def _import_simulator(name: str) -> Environment:
    environment = import_named(name, "simulator")
    made = environment() if callable(environment) else None
    if not isinstance(made, Environment):
        raise InputError(f"{name}() must give an object with start, move, distance and render.")
    return made
