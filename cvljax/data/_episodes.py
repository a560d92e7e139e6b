"""Recorded episodes of navigation: a table of questions and actions, and each episode's views."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._errors import InputError
from cvljax._terminal import progress_bar
from cvljax.data._files import File, find_files, only
from cvljax.data._images import Pixels, decode, is_image
from cvljax.data._labelled import parts_below, split_in
from cvljax.data._npy import read_array
from cvljax.data._regions import Record, Regions, cached_regions
from cvljax.data._table import names_columns, read_records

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


def read_episodes(root: Path, size: int) -> tuple[dict[str | None, list[Episode]], Regions]:
    """The episodes by the split that their table's path names, and their views by episode."""
    with find_files(root) as files:
        tables = collections.defaultdict(list)
        for file in files:
            if file.name.endswith((".csv", ".tsv", ".jsonl")) and names_columns(file, _COLUMNS):
                named = filter(None, map(split_in, reversed(parts_below(file, root))))
                tables[file.split or next(named, None)].append(file)
        if not tables:
            raise InputError(f"{root} has no CSV, TSV or JSONL file with {', '.join(_COLUMNS)}.")
        places: dict[str, str] = {}
        splits = {
            split: _read(only(found, f"the {split or 'train'} episodes"), places)
            for split, found in tables.items()
        }
        episodes = [episode for split in splits.values() for episode in split]
        sources = _find_views(files, root, places)
        stamps = [f"{name} {file.stamp}" for name, found in sources.items() for file in found]
        views = cached_regions(["views", str(size), *stamps], lambda: _records(sources, size))
    counts = np.diff(views.offsets)
    for episode in episodes:
        if (count := counts[views.index[episode.name]]) != len(episode.actions):
            raise InputError(
                f"{places[episode.name]}: there are {len(episode.actions)} actions, but {count} "
                "views. Each action needs the view before it."
            )
    return splits, views


def _read(file: File, places: dict[str, str]) -> list[Episode]:
    episodes = []
    for place, (name, house, question, listed) in read_records(file, _COLUMNS, ["actions"]):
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
    if not episodes:
        raise InputError(f"{file} has no episodes.")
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


def fit_views(views: NDArray[np.uint8], size: int, source: object) -> NDArray[np.uint8]:
    """Views `(count, size, size, 3)` from RGB bytes of any height and width."""
    if views.ndim != 4 or views.shape[3] != 3 or views.dtype != np.uint8 or not views.size:
        raise InputError(
            f"{source} must give uint8 of shape (views, height, width, 3), not {views.dtype} of "
            f"shape {views.shape}."
        )
    if views.shape[1:3] == (size, size):
        return views
    return np.stack([decode(Pixels(view), b"", size) for view in views])


def _records(sources: dict[str, list[File]], size: int) -> Iterator[Record]:
    with progress_bar("Reading episodes", len(sources)) as show:
        for done, (name, files) in enumerate(sources.items(), 1):
            if files[0].name.endswith(".npy"):
                views = fit_views(read_array(files[0]), size, files[0])
            else:
                views = np.stack([decode(file, file.read(), size) for file in files])
            boxes = np.zeros((len(views), 4), np.float32)
            yield Record(name, views.reshape(len(views), -1), boxes, views.tobytes())
            show(done, "")
