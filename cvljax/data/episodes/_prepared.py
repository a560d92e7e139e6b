"""Recorded episodes, to and from TFDS."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._reading import NATURAL, Reading
from cvljax.data._tfds.prepared import Content, Prepared, StoredImage, library, open_prepared
from cvljax.data.episodes._episodes import (
    ACTIONS,
    COLUMNS,
    Episode,
    Places,
    Splits,
    parse_episodes,
    read_episode_tables,
)
from cvljax.data.episodes._views import (
    check_views,
    find_views,
    read_views,
    require_views,
    store_views,
)
from cvljax.data.features import read_array
from cvljax.data.images import Pixels, Regions, decode, encode_image, image_feature

_TEXTS = ("episode", "house", "question")
_WANTED = f"a CSV, TSV or JSON table with {', '.join(COLUMNS)}"


class Recorded(NamedTuple):
    splits: Splits
    views: Regions
    """By episode."""


def read_episodes(reading: Reading, size: int) -> tuple[Recorded, Recorded | None]:
    """The data, and apart from it --natural, which must not change the others' fingerprint."""
    prepared, tables = open_prepared(reading), read_episode_tables(reading)

    def from_files(*names: str) -> Recorded:
        places = Places()
        splits = {name: parse_episodes(tables[name], places) for name in names}
        sources = find_views(reading, places, natural=NATURAL in names)
        episodes = list(itertools.chain(*splits.values()))
        return Recorded(splits, read_views(episodes, places, sources, size))

    given = [name for name in tables if name != NATURAL]
    if prepared is None and not given:
        raise reading.nothing(_WANTED)
    main = _read(prepared, size) if prepared else from_files(*given)
    # A prepared set with only train is as a table whose name gives no split.
    reading.named |= list(main.splits) != ["train"]
    return main, from_files(NATURAL) if NATURAL in tables else None


def _convert(reading: Reading) -> Content:
    places, kinds = Places(), library().features
    if not (tables := read_episode_tables(reading)):
        raise reading.nothing(_WANTED)
    splits = {name: parse_episodes(own, places) for name, own in tables.items()}
    sources = find_views(reading, places, natural=False)

    def examples(episodes: list[Episode]) -> Iterator[dict[str, Any]]:
        for episode in episodes:
            views: Any = (own := sources[episode.name])
            if own[0].name.endswith(".npy"):
                views = list(map(Pixels, check_views(read_array(own[0]), own[0])))
            require_views(episode, len(views), places)
            values = {"actions": list(episode.actions), "views": list(map(encode_image, views))}
            yield {**dict(zip(_TEXTS, episode[:3], strict=True)), **values}

    features = {name: kinds.Text() for name in _TEXTS}
    features["actions"] = kinds.Sequence(kinds.ClassLabel(names=list(ACTIONS)))
    features["views"] = kinds.Sequence(image_feature())
    return Content(features, {name: examples(own) for name, own in splits.items()})


def _read(prepared: Prepared, size: int) -> Recorded:
    texts = [prepared.need((name,), ("text", "integer")) for name in _TEXTS]
    actions = prepared.need(("actions",), ("class", "text"), 1)
    views = prepared.need(("views", "*"), ("image",), 1)
    splits, stored = prepared.splits(), dict[str, StoredImage]()
    tables, places = Splits(), Places()
    for split, shards in splits.items():
        records = []
        for row in shards:
            fields = [*(str(row.get(x)) for x in texts), " ".join(map(str, row.get(actions)))]
            stored[fields[0]] = StoredImage(shards, row.index, views)
            records.append((str(row), fields))
        tables[split] = parse_episodes(records, places)

    def views_of(name: str) -> NDArray[np.uint8]:
        source = stored[name]
        if not (contents := source.shards[source.index].get(views)):
            raise InputError(f"{places[name]}: there are no views.")
        return np.stack([decode(source, content, size) for content in contents])

    stamps = [shards.stamp for shards in splits.values()]
    episodes = list(itertools.chain(*tables.values()))
    return Recorded(tables, store_views(episodes, places, [str(size), *stamps], views_of))


CONVERTERS = {"episodes": _convert}
