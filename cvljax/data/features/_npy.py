"""Features in NumPy's format, with their labels in that format or as text."""

import collections
import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._reading import TABLES, Reading
from cvljax.data._split_names import are_shards, in_order
from cvljax.data.features._labelled import Labelled, join, pair
from cvljax.data.features._labels import names_labels, read_labels

_Arrays = dict[File, NDArray[Any]]


def read_npy(reading: Reading) -> dict[str, Labelled]:
    """In each split, the matrix is the features, and the labels go by name or else by shape."""
    files = list(filter(reading.is_open, reading.files))
    arrays = {file: read_array(file) for file in files if file.name.endswith(".npy")}
    texts = [f for f in files if f.name.endswith(TABLES) and names_labels(f.name)]
    groups = reading.by_split([*arrays, *texts] if arrays else [])
    spare = groups.pop(None, [])
    if any(file in arrays for file in spare):
        groups.setdefault("train", [])
    parts = collections.defaultdict(list)
    for split, own in groups.items():
        matrices, columns = _roles(own, arrays)
        if split == "train":
            # A file that names no split gives only what the training files lack.
            more = _roles(spare, arrays)
            matrices, columns = matrices or more[0], columns or more[1]
        if not any(file in arrays for file in (*matrices, *columns)):
            continue
        for source, names in _pairs(reading, str(split), matrices, columns, arrays):
            labels, chosen = (
                (arrays[names].ravel(), None) if names in arrays else read_labels(reading, names)
            )
            whole = pair(arrays[source], source, labels, names)
            for name, rows in (chosen or {str(split): np.arange(len(whole))}).items():
                name = name if split == "train" else str(split)
                reading.use([source, names], name)
                parts[name].append(whole if len(rows) == len(whole) else whole.take(rows))
    reading.skip(filter(reading.is_open, spare), "its name gives no split, and train is complete")
    return {split: join(own, f"The {split} split") for split, own in parts.items()}


def _roles(files: list[File], arrays: _Arrays) -> tuple[list[File], list[File]]:
    """Those that could be features, and those that could be labels."""
    matrices = [f for f in files if f in arrays and arrays[f].shape[1:] not in ((), (1,))]
    # JSON beside any other file of labels is more likely a map of their names.
    rest = [f for f in files if f not in matrices]
    columns = [f for f in rest if ".json" not in f.name] or rest
    return matrices, [f for f in columns if names_labels(f.name)] or columns


def _pairs(
    reading: Reading, split: str, matrices: list[File], columns: list[File], arrays: _Arrays
) -> list[tuple[File, File]]:
    """Each file of features with its labels. There are several if both come in numbered parts."""
    if not columns and (wide := [f for f in matrices if names_labels(f.name)]):
        raise InputError(
            f"{wide[0]} has shape {arrays[wide[0]].shape}, but labels are one value per image. "
            "If they are one-hot, save their argmax."
        )
    if not matrices or not columns:
        lacking = "features of shape (images, width)" if columns else "labels"
        raise InputError(
            f"{(columns or matrices)[0]} has no {lacking} to go with it. Each split needs a "
            ".npy file of features, and labels as a .npy file or as the lines of labels.txt."
        )
    sides = [sorted(own, key=lambda file: in_order(file.name)) for own in (matrices, columns)]
    numbers = [[re.findall(r"\d+", file.name)[-1:] for file in own] for own in sides]
    if len(matrices) > 1 and numbers[0] == numbers[1] and are_shards([f.name for f in matrices]):
        return list(zip(*sides, strict=True))
    source = reading.only(matrices, f"the {split} features")
    return [(source, reading.only(columns, f"the {split} labels"))]


def read_array(file: File) -> NDArray[Any]:
    try:
        return np.asarray(np.lib.format.read_array(io.BytesIO(file.read()), allow_pickle=False))
    except InputError:
        raise
    except Exception as error:  # NumPy's parser of the header raises many types.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{file} holds Python objects, which are not safe to load. Save the array with "
                ".astype(str) or .astype(float)."
            ) from None
        raise InputError(f"{file} is cut short or is not a .npy file: {error}.") from None
