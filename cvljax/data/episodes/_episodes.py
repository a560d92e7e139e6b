"""Recorded episodes of navigation: a table of questions and actions."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._hold_out import choose_share, shared_by
from cvljax.data._reading import Reading
from cvljax.data._table_splits import find_tables, read_tables

ACTIONS = ("forward", "left", "right", "stop")
"""An action is its index here."""
STOP = ACTIONS.index("stop")
MAX_ACTIONS = 2000

COLUMNS = {
    "episode": ("id", "name", "episode_id"),
    "house": ("scene", "house_id", "scene_id"),
    "question": ("question_text",),
    "actions": (),
}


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


Splits = dict[str, list[Episode]]
Places = dict[str, str]
"""Where each episode is given, for messages."""


def read_episode_tables(reading: Reading) -> dict[str, list[tuple[str, list[str]]]]:
    """Each split's records for `parse_episodes`; none if there is no table."""
    found = read_tables(reading, find_tables(reading, COLUMNS), COLUMNS, lists=["actions"])
    return {split: [(row.place, row.fields) for row in rows] for split, rows in found.items()}


def parse_episodes(records: Iterable[tuple[str, list[str]]], places: Places) -> list[Episode]:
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


def complete_episodes(reading: Reading, splits: Splits, share: float) -> None:
    """Hold out whole houses for the splits that the data lacks."""

    def hold_out(train: list[Episode]) -> tuple[list[Episode], list[Episode]]:
        if not (held := choose_share({episode.house for episode in train}, share)):
            raise InputError("There are too few training houses to hold any out for val and test.")
        return [e for e in train if e.house not in held], [e for e in train if e.house in held]

    overlap = "episodes are in houses that training has too"
    reading.complete(splits, hold_out, shared_by(lambda episode: episode.house), overlap)
