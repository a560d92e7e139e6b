"""The eqa task's episodes, from generated houses or from files."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.importing import import_named
from cvljax.data._hold_out import choose_share, complete_splits, shared_by
from cvljax.data._padded import choose_widths
from cvljax.data._sources import read_episodes
from cvljax.data.episodes._episodes import Episode, fit_views
from cvljax.data.vqa._vocabulary import encode_words, list_words, tokenize
from cvljax.embodied import Environment, Houses
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.eqa._task import EQA

_SEEN = "episodes are in houses that training has too"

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


def load(task: "EQA", path: Path | None, info: dict[str, Any] | None) -> Data:
    sources, views, notes = find_sources(task, path, info)
    if info is None:
        questions = [episode.question for episode in sources["train"].episodes]
        info = {"words": list_words(questions, 1), "views": views}
        info["houses"] = sorted({episode.house for episode in sources["train"].episodes})
    splits, digest = {}, hashlib.sha256(views.encode())
    for name, source in sources.items():
        buckets = task.buckets if name == "train" else 1
        splits[name] = Episodes(source, info["words"], buckets, ends=name == "train")
        digest.update(repr([(e.name, e.question, e.actions) for e in source.episodes]).encode())
        houses = {episode.house for episode in source.episodes}
        notes.append(f"{name} has {len(source.episodes):,} episodes in {len(houses):,} houses.")
        notes += _try_environment(task, name, source) if name != "train" else ()
    return Data(splits, info, digest.hexdigest(), notes)


def generate(task: "EQA", name: str) -> Source:
    count = {"train": task.houses, "val": task.val_houses, "test": task.test_houses}[name]
    houses = _houses(count, name, size=task.view_size)

    def views(wanted: list[tuple[str, int]]) -> NDArray[np.uint8]:
        return houses.render([houses.start(*each) for each in wanted])

    return Source(houses.episodes, views, houses)


def find_sources(
    task: "EQA", path: Path | None, info: dict[str, Any] | None
) -> tuple[dict[str, Source], str, list[str]]:
    """The splits, a fingerprint of their views, and notes."""
    if path is None:
        return {name: generate(task, name) for name in ("train", "val", "test")}, "", []
    tables, store = read_episodes(path, task.view_size)
    given, notes = {name: own for name, own in tables.items() if name}, []
    if info is not None and not given and info["views"] != store.fingerprint:
        given["test"], trained = tables[None], set(info["houses"])
        if seen := sum(episode.house in trained for episode in given["test"]):
            notes.append(f"{seen:,} test {_SEEN}.")
    elif None in tables:
        given["train"] = given.get("train", []) + tables[None]
    if info is None and "train" not in given:
        raise InputError(f"{path} has no table of training episodes.")
    notes += complete_splits(
        given,
        lambda train: _hold_out(train, task.held_out),
        shared_by(lambda each: each.house),
        _SEEN,
    )

    def views(wanted: list[tuple[str, int]]) -> NDArray[np.uint8]:
        rows = [store.offsets[store.index[name]] + step for name, step in wanted]
        return store.features[rows].reshape(-1, task.view_size, task.view_size, 3)

    environment = _import_simulator(task.simulator) if task.simulator else None
    if environment is None:
        notes.append("Without --simulator, only the imitation of recorded actions is scored.")
    sources = {name: Source(own, views, environment) for name, own in given.items()}
    return sources, store.fingerprint, notes


def _try_environment(task: "EQA", name: str, source: Source) -> list[str]:
    """A simulator that fails should do so before the training. Returns notes."""
    if (environment := source.environment) is None:
        return []
    state = environment.start(source.episodes[0].name, 0)
    environment.distance(state)
    render(task, environment, [state, environment.move(state, 0)])
    most = max(len(episode.actions) for episode in source.episodes) - 1
    return [
        f"No {name} episode has {away} moves, so that distance is not scored. See --distances."
        for away in task.distances
        if away > most
    ]


def render(task: "EQA", environment: Environment, states: Sequence[Any]) -> NDArray[np.uint8]:
    views = fit_views(np.asarray(environment.render(states)), task.view_size, "render")
    if len(views) != len(states):
        raise InputError(f"render gave {len(views)} views for {len(states)} states.")
    return views


# `compare` loads the data once per method.
_houses = functools.lru_cache(maxsize=3)(Houses)


def _hold_out(train: list[Episode], share: float) -> tuple[list[Episode], list[Episode]]:
    if not (held := choose_share({episode.house for episode in train}, share)):
        raise InputError("There are too few training houses to hold any out for val and test.")
    return [e for e in train if e.house not in held], [e for e in train if e.house in held]


def _import_simulator(name: str) -> Environment:
    environment = import_named(name, "simulator")
    made = environment() if callable(environment) else None
    if not isinstance(made, Environment):
        raise InputError(f"{name}() must give an object with start, move, distance and render.")
    return made
