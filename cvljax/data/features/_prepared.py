"""Labelled feature vectors, to and from TFDS."""

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._reading import NATURAL, Reading
from cvljax.data._tfds.prepared import LABEL, Content, Feature, Prepared, library, open_prepared
from cvljax.data.features._labelled import Labelled, pair
from cvljax.data.features._npy import read_npy
from cvljax.data.features._vgg_features import read_vgg_features

FEATURES = "ours_images_single_sm0.h5 with its .objects file, or .npy features with labels"


def read_features(reading: Reading) -> dict[str, Labelled]:
    """By split; empty if there are none."""
    if (prepared := open_prepared(reading)) is None:
        return _from_files(reading)
    if (vectors := prepared.find(("features", "embedding", "*"), ("float",), 1)) is None:
        return {}
    # The only other files are those of --natural.
    return _read(prepared, vectors, reading.notes) | _from_files(reading)


def _from_files(reading: Reading) -> dict[str, Labelled]:
    if (published := read_vgg_features(reading)).keys() - {NATURAL}:
        arrays = (f for f in reading.files if f.name.endswith(".npy") and f not in reading.natural)
        reading.skip(arrays, "the published features are read")
    return read_npy(reading) | published


def _example(features: NDArray[np.float32], label: object) -> dict[str, object]:
    return {"features": features, "label": str(label)}


def _convert(reading: Reading) -> Content:
    if not (sets := _from_files(reading)):
        raise reading.nothing(FEATURES)
    if len(widths := {each.features.shape[1] for each in sets.values()}) > 1:
        raise InputError(f"The splits of {reading.root} have different widths: {sorted(widths)}.")
    kinds = library().features
    vector = kinds.Tensor(shape=tuple(widths), dtype=np.float32, encoding="bytes")
    splits = {split: map(_example, each.features, each.labels) for split, each in sets.items()}
    return Content({"features": vector, "label": kinds.Text()}, splits)


def _read(prepared: Prepared, vectors: Feature, notes: list[str]) -> dict[str, Labelled]:
    label, sets = prepared.need(LABEL, ("class", "integer", "text")), {}
    for split, shards in prepared.splits().items():
        rows = [(r.get(vectors), r.get(label)) for r in prepared.labelled(shards, label, notes)]
        if len({vector.shape for vector, _ in rows}) > 1:
            raise InputError(f"{shards.place} has vectors of different widths.")
        if rows:
            features, labels = map(np.array, zip(*rows, strict=True))
            sets[split] = pair(features, shards.place, labels, shards.place)
    return sets


CONVERTERS = {"features": _convert}
