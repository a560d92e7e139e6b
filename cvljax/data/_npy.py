"""Features in NumPy's format, with their labels in that format or as text."""

import collections
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._errors import InputError
from cvljax.data._files import File, only
from cvljax.data._labelled import Labelled, by_split, pair


def find_npy(files: Sequence[File]) -> list[File]:
    arrays = [file for file in files if file.name.endswith(".npy")]
    texts = [file for file in files if re.search(r"label.*\.(txt|csv|tsv)$", file.name)]
    return arrays + texts if arrays else []


def read_npy(files: Sequence[File], root: Path) -> dict[str, Labelled]:
    """In each split, the matrix is the features and the single column is the labels."""
    sets = {}
    for split, own in by_split(files, root).items():
        arrays = {file: _array(file) for file in own if file.name.endswith(".npy")}
        if not arrays:
            continue
        columns = [f for f, x in arrays.items() if x.ndim == 1 or x.shape[1:] == (1,)]
        matrices = [f for f in arrays if f not in columns]
        columns = columns or [f for f in own if f not in arrays]
        if not matrices or not columns:
            lacking = "features of shape (images, width)" if columns else "labels"
            raise InputError(
                f"{(columns or matrices)[0]} has no {lacking} to go with it. Each split needs a "
                ".npy file of features, and labels as a .npy file or as the lines of labels.txt."
            )
        source, names = (
            only(matrices, f"the {split} features"),
            only(columns, f"the {split} labels"),
        )
        features = arrays[source]
        labels = arrays[names].ravel() if names in arrays else _lines(names, features.shape[:1])
        sets[split] = pair(features, source, labels, names)
    return sets


def _array(file: File) -> NDArray[Any]:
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


def _lines(file: File, expected: tuple[int, ...]) -> NDArray[np.str_]:
    lines = [text for line in re.split("[\r\n]", file.text()) if (text := line.strip().strip('"'))]
    # One line too many, which names no class, is a header.
    header = (len(lines) - 1,) == expected and collections.Counter(lines)[lines[0]] == 1
    return np.array(lines[header:], np.str_)
