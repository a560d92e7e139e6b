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
from cvljax.data import GENERATED, Reading, choose_widths, open_data
from cvljax.data.episodes import Episode, Recorded, complete_episodes, fit_views, read_episodes
from cvljax.data.text import TOKENIZERS, vocabulary_notes
from cvljax.data.vqa import encode_words, list_words
from cvljax.embodied import Environment, Houses
from cvljax.tasks._data_settings import selection
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.eqa._task import EQA

Views = Callable[[list[tuple[str, int]]], NDArray[np.uint8]]
"""From episodes' names and steps to the recorded views."""


@dataclasses.dataclass(frozen=True)
class Source:
    episodes: list[Episode]
    views: Views
    environment: Environment | None
    fingerprint: str = ""
    """Of recorded views."""


class Episodes:
    """A `Split` whose examples are episodes from some first step on. Padding's action is -1."""

    def __init__(
        self, source: Source, tokens: NDArray[np.int32], buckets: int, *, ends: bool
    ) -> None:
        self.source, self.tokens, episodes = source, tokens, source.episodes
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
    sources, reading = find_sources(task, path, info)
    views, notes = next(iter(sources.values())).fingerprint, reading.notes
    tokenizer = TOKENIZERS[task.tokenizer]
    if info is None:
        questions = [episode.question for episode in sources["train"].episodes]
        info = {"words": list_words(questions, 1, tokenizer), "views": views}
        info["houses"] = sorted({episode.house for episode in sources["train"].episodes})
    splits, digest = {}, hashlib.sha256(views.encode())
    for name, source in sources.items():
        buckets = task.buckets if name == "train" else 1
        tokens = encode_questions(task, source.episodes, info)
        splits[name] = Episodes(source, tokens, buckets, ends=name == "train")
        digest.update(repr([(e.name, e.question, e.actions) for e in source.episodes]).encode())
        digest.update(source.fingerprint.encode() * (source.fingerprint != views))
        notes += _try_environment(task, name, source) if name != "train" else ()
    asked = {
        name: [word for each in source.episodes for word in tokenizer.words(each.question)]
        for name, source in sources.items()
    }
    notes += vocabulary_notes(asked, info["words"])
    houses = (f"{len({e.house for e in s.episodes}):,} for {name}" for name, s in sources.items())
    notes.append(f"Houses: {', '.join(houses)}.")
    sizes = {name: len(source.episodes) for name, source in sources.items()}
    return Data(splits, info, digest.hexdigest(), reading.finish(sizes, "episodes"))


def encode_questions(
    task: "EQA", episodes: Sequence[Episode], info: dict[str, Any]
) -> NDArray[np.int32]:
    tokenizer, questions = TOKENIZERS[task.tokenizer], [each.question for each in episodes]
    width = max(len(tokenizer.words(question)) for question in questions)
    return encode_words(questions, info["words"], width or 1, tokenizer)


def generate(task: "EQA", name: str) -> Source:
    count = {"train": task.houses, "val": task.val_houses, "test": task.test_houses}[name]
    houses = _houses(count, name, size=task.view_size)

    def views(wanted: list[tuple[str, int]]) -> NDArray[np.uint8]:
        return houses.render([houses.start(*each) for each in wanted])

    return Source(houses.episodes, views, houses)


def find_sources(
    task: "EQA", path: Path | None, info: dict[str, Any] | None
) -> tuple[dict[str, Source], Reading]:
    if path is None:
        sources = {name: generate(task, name) for name in ("train", "val", "test")}
        return sources, Reading(GENERATED, selection=selection(task))
    with open_data(path, selection(task)) as reading:
        main, natural = read_episodes(reading, task.view_size)
    given = main.splits
    if info is not None and not reading.named and info["views"] != main.views.fingerprint:
        given["test"], trained = given.pop("train"), set(info["houses"])
        if seen := sum(episode.house in trained for episode in given["test"]):
            reading.notes.append(f"{seen:,} test episodes are in houses that the run trained on.")
    if info is None and "train" not in given:
        raise InputError(f"{path} has no table of training episodes.")
    given |= natural.splits if natural else {}
    complete_episodes(reading, given, task.held_out)
    environment = _import_simulator(task.simulator) if task.simulator else None
    if environment is None:
        reading.notes.append(
            "Without --simulator, only the imitation of recorded actions is scored."
        )

    def source(episodes: list[Episode], recorded: Recorded) -> Source:
        store = recorded.views

        def views(wanted: list[tuple[str, int]]) -> NDArray[np.uint8]:
            rows = [store.offsets[store.index[name]] + step for name, step in wanted]
            return store.features[rows].reshape(-1, task.view_size, task.view_size, 3)

        return Source(episodes, views, environment, store.fingerprint)

    stores = dict.fromkeys(given, main) | ({"natural": natural} if natural else {})
    return {name: source(own, stores[name]) for name, own in given.items()}, reading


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


def _import_simulator(name: str) -> Environment:
    environment = import_named(name, "simulator")
    made = environment() if callable(environment) else None
    if not isinstance(made, Environment):
        raise InputError(f"{name}() must give an object with start, move, distance and render.")
    return made
