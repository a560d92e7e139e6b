"""Labelled feature vectors, to and from TFDS."""

from pathlib import Path

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._tfds.prepared import LABEL, Content, Feature, Prepared, library
from cvljax.data.features._labelled import Labelled, pair
from cvljax.data.features._npy import find_npy, read_npy
from cvljax.data.features._vgg_features import find_vgg_features, read_vgg_features


def read_feature_files(files: list[File], root: Path) -> dict[str, Labelled]:
    """Empty if there are none."""
    if found := find_vgg_features(files):
        return read_vgg_features(found, root)
    return read_npy(find_npy(files), root)


def convert(files: list[File], root: Path) -> Content:
    if not (sets := read_feature_files(files, root)):
        raise InputError(
            f"{root} has no .npy features with labels, and no signalling game's files."
        )
    if len(widths := {each.features.shape[1] for each in sets.values()}) > 1:
        raise InputError(f"The splits of {root} have different widths: {sorted(widths)}.")
    kinds = library().features
    vector = kinds.Tensor(shape=tuple(widths), dtype=np.float32, encoding="bytes")
    splits = {
        split: ({"features": row, "label": str(label)} for row, label in zip(*each, strict=True))
        for split, each in sets.items()
    }
    return Content({"features": vector, "label": kinds.Text()}, splits)


def find_vectors(prepared: Prepared) -> Feature | None:
    return prepared.find(("features", "embedding", "*"), ("float",), 1)


def read(prepared: Prepared, vectors: Feature, notes: list[str]) -> dict[str, Labelled]:
    label, sets = prepared.need(LABEL, ("class", "integer", "text")), {}
    for split, shards in prepared.splits().items():
        rows = [(r.get(vectors), r.get(label)) for r in prepared.labelled(shards, label, notes)]
        if len({vector.shape for vector, _ in rows}) > 1:
            raise InputError(f"{shards.place} has vectors of different widths.")
        if rows:
            features, labels = map(np.array, zip(*rows, strict=True))
            sets[split] = pair(features, shards.place, labels, shards.place)
    return sets
