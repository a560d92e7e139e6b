"""Recorded episodes of navigation: a table of questions and actions, and each episode's views."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar
from cvljax.data._files import File, only
from cvljax.data._table import names_columns, read_records
from cvljax.data.features._labelled import parts_below, split_in
from cvljax.data.features._npy import read_array
from cvljax.data.images import Pixels, decode, is_image
from cvljax.data.images._regions import Record, Regions, cached_regions

ACTIONS = ("forward", "left", "right", "stop")
"""An action is its index here."""
STOP = ACTIONS.index("stop")
MAX_ACTIONS = 2000

_COLUMNS = {"episode": ("id", "name"), "house": ("scene",), "question": (), "actions": ()}


class Episode(NamedTuple):
    """A shortest path to what a question asks about.

    Attributes:
        name: What an `Environment` knows it by.
        house: Episodes of one house are never on both sides of a split.
        question: The text.
        actions: Indices into `ACTIONS`. The last one, and no other, is stop.
    """

    name: str
    house: str
    question: str
    actions: tuple[int, ...]


Tables = dict[str | None, list[Episode]]
"""Episodes by the split that their table's path names."""


def find_episodes(
    files: Sequence[File], root: Path
) -> tuple[Tables, dict[str, str], dict[str, list[File]]]:
    """With each episode's place, for messages, and the files of its views."""
    groups = collections.defaultdict(list)
    for file in files:
        if file.name.endswith((".csv", ".tsv", ".jsonl")) and names_columns(file, _COLUMNS):
            named = filter(None, map(split_in, reversed(parts_below(file, root))))
            groups[file.split or next(named, None)].append(file)
    if not groups:
        raise InputError(f"{root} has no CSV, TSV or JSONL file with {', '.join(_COLUMNS)}.")
    tables, places = Tables(), dict[str, str]()
    for split, found in groups.items():
        file = only(found, f"the {split or 'train'} episodes")
        tables[split] = parse_episodes(read_records(file, _COLUMNS, ["actions"]), places)
        if not tables[split]:
            raise InputError(f"{file} has no episodes.")
    return tables, places, _find_views(files, root, places)


def read_episode_files(files: Sequence[File], root: Path, size: int) -> tuple[Tables, Regions]:
    """The episodes, and their views by episode."""
    tables, places, sources = find_episodes(files, root)

    def views_of(name: str) -> NDArray[np.uint8]:
        if (first := sources[name][0]).name.endswith(".npy"):
            return fit_views(read_array(first), size, first)
        return np.stack([decode(file, file.read(), size) for file in sources[name]])

    stamps = [f"{name} {file.stamp}" for name, found in sources.items() for file in found]
    return tables, store_views(tables, places, [str(size), *stamps], views_of)


def store_views(
    tables: Tables,
    places: dict[str, str],
    stamps: Sequence[str],
    views_of: Callable[[str], NDArray[np.uint8]],
) -> Regions:
    def records() -> Iterator[Record]:
        with progress_bar("Reading episodes", len(places)) as show:
            for done, name in enumerate(sorted(places), 1):
                own = views_of(name)
                boxes = np.zeros((len(own), 4), np.float32)
                yield Record(name, own.reshape(len(own), -1), boxes, own.tobytes())
                show(done, "")

    views = cached_regions(["views", *stamps], records)
    counts = np.diff(views.offsets)
    for episode in itertools.chain(*tables.values()):
        if (count := counts[views.index[episode.name]]) != len(episode.actions):
            raise InputError(
                f"{places[episode.name]}: there are {len(episode.actions)} actions, but {count} "
                "views. Each action needs the view before it."
            )
    return views


def parse_episodes(
    records: Iterable[tuple[str, list[str]]], places: dict[str, str]
) -> list[Episode]:
    """It adds each one's place to `places`."""
    episodes = []
    for place, (name, house, question, listed) in records:
        words = re.findall(r"[^\s,;'\"\[\]]+", listed.lower())
        if unknown := [word for word in words if word not in ACTIONS]:
            raise InputError(f"{place}: {unknown[0]!r} is not one of {', '.join(ACTIONS)}.")
        if words[-1:] != ["stop"] or words.count("stop") > 1:
            raise InputError(f"{place}: the last action, and no other, must be stop.")
        if len(words) > MAX_ACTIONS:
            raise InputError(f"{place}: {len(words):,} actions, but the limit is {MAX_ACTIONS:,}.")
        if name in places:
            raise InputError(f"{place}: the episode {name} is also at {places[name]}.")
        places[name] = place
        episodes.append(Episode(name, house.lower(), question, tuple(map(ACTIONS.index, words))))
    return episodes


def _find_views(files: Sequence[File], root: Path, places: dict[str, str]) -> dict[str, list[File]]:
    """Each episode's array, or its images in the order of the numbers in their names."""
    found: dict[str, dict[str, list[File]]] = collections.defaultdict(dict)
    for file in files:
        *folders, _ = parts_below(file, root)
        if file.name.endswith(".npy"):
            found[file.name.removesuffix(".npy")].setdefault("", []).append(file)
        elif is_image(file) and folders:
            order = re.sub(r"\d+", lambda number: number[0].zfill(12), file.name)
            found[folders[-1].lower()].setdefault(order, []).append(file)
    sources = {}
    for name, place in sorted(places.items()):
        if not (own := found.get(name.lower())):
            raise InputError(f"{place}: {root} has no {name}.npy, and no folder {name} of images.")
        sources[name] = [only(own[key], name) for key in ([""] if "" in own else sorted(own))]
    return sources


def check_views(views: NDArray[np.uint8], source: object) -> NDArray[np.uint8]:
    if views.ndim != 4 or views.shape[3] != 3 or views.dtype != np.uint8 or not views.size:
        raise InputError(
            f"{source} must give uint8 of shape (views, height, width, 3), not {views.dtype} of "
            f"shape {views.shape}."
        )
    return views


def fit_views(views: NDArray[np.uint8], size: int, source: object) -> NDArray[np.uint8]:
    """Views `(count, size, size, 3)` from RGB bytes of any height and width."""
    if check_views(views, source).shape[1:3] == (size, size):
        return views
    return np.stack([decode(Pixels(view), b"", size) for view in views])
