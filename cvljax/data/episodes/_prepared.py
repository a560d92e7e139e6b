"""Recorded episodes, to and from TFDS."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._tfds.prepared import Content, Prepared, StoredImage, library
from cvljax.data.episodes._episodes import (
    ACTIONS,
    Episode,
    Tables,
    check_views,
    find_episodes,
    parse_episodes,
    store_views,
)
from cvljax.data.features._npy import read_array
from cvljax.data.images import Pixels, decode
from cvljax.data.images._prepared import encode_image, image_feature
from cvljax.data.images._regions import Regions

_TEXTS = ("episode", "house", "question")


def convert(files: list[File], root: Path) -> Content:
    (tables, places, sources), kinds = find_episodes(files, root), library().features

    def examples(episodes: list[Episode]) -> Iterator[dict[str, Any]]:
        for *texts, actions in episodes:
            views: Any = (own := sources[texts[0]])
            if own[0].name.endswith(".npy"):
                views = list(map(Pixels, check_views(read_array(own[0]), own[0])))
            if len(views) != len(actions):
                raise InputError(
                    f"{places[texts[0]]}: {len(actions)} actions, but {len(views)} views."
                )
            values = {"actions": list(actions), "views": list(map(encode_image, views))}
            yield {**dict(zip(_TEXTS, texts, strict=True)), **values}

    features = {name: kinds.Text() for name in _TEXTS}
    features["actions"] = kinds.Sequence(kinds.ClassLabel(names=list(ACTIONS)))
    features["views"] = kinds.Sequence(image_feature())
    splits = {name: own for name, own in tables.items() if name}
    if None in tables:
        splits["train"] = splits.get("train", []) + tables[None]
    return Content(features, {name: examples(own) for name, own in splits.items()})


def read(prepared: Prepared, size: int) -> tuple[Tables, Regions]:
    """As `read_episodes`."""
    texts = [prepared.need((name,), ("text", "integer")) for name in _TEXTS]
    actions = prepared.need(("actions",), ("class", "text"), 1)
    views = prepared.need(("views", "*"), ("image",), 1)
    splits, stored = prepared.splits(), dict[str, StoredImage]()
    tables, places = Tables(), dict[str, str]()
    for split, shards in splits.items():
        records = []
        for row in shards:
            fields = [*(str(row.get(x)) for x in texts), " ".join(map(str, row.get(actions)))]
            stored[fields[0]] = StoredImage(shards, row.index, views)
            records.append((str(row), fields))
        # A lone training split is as a table whose name gives none.
        tables[None if list(splits) == ["train"] else split] = parse_episodes(records, places)

    def views_of(name: str) -> NDArray[np.uint8]:
        source = stored[name]
        if not (contents := source.shards[source.index].get(views)):
            raise InputError(f"{places[name]}: there are no views.")
        return np.stack([decode(source, content, size) for content in contents])

    stamps = [shards.stamp for shards in splits.values()]
    return tables, store_views(tables, places, [str(size), *stamps], views_of)
