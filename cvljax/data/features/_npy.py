"""Features in NumPy's format, with their labels in that format or as text."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File, only
from cvljax.data._split_names import words
from cvljax.data.features._labelled import Labelled, by_split, pair

_LABEL_WORD = re.compile(r"(label|target|class|concept|category)(e?s)?|y(train|val|test)?")
_TITLE = 10
"""A header is among this many rows."""


def _names_labels(name: str) -> bool:
    found = words(name)
    return "names" not in found and any(map(_LABEL_WORD.fullmatch, found))


def find_npy(files: Sequence[File]) -> list[File]:
    arrays = [file for file in files if file.name.endswith(".npy")]
    texts = [
        f for f in files if f.name.endswith((".txt", ".csv", ".tsv")) and _names_labels(f.name)
    ]
    return arrays + texts if arrays else []


def read_npy(files: Sequence[File], root: Path) -> dict[str, Labelled]:
    """In each split, the matrix is the features, and the labels go by name or else by shape."""
    sets = {}
    for split, own in by_split(files, root).items():
        arrays = {file: read_array(file) for file in own if file.name.endswith(".npy")}
        if not arrays:
            continue
        matrices = [f for f, x in arrays.items() if x.ndim != 1 and x.shape[1:] != (1,)]
        columns = [f for f in own if f not in matrices]
        columns = [f for f in columns if _names_labels(f.name)] or columns
        if not columns and (wide := [f for f in matrices if _names_labels(f.name)]):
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
        source = only(matrices, f"the {split} features")
        names = only(columns, f"the {split} labels")
        labels = arrays[names].ravel() if names in arrays else _column(names)
        sets[split] = pair(arrays[source], source, labels, names)
    return sets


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


def _filled_rows(file: File) -> dict[int, list[str]]:
    """By their line."""
    text = file.text()
    start = [line for line in text.splitlines() if line.strip(" \t,;")][:_TITLE]
    separator = max(",\t;", key="".join(start).count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}.") from None
    return {line: row for line, row in rows if any(row)}


def _find_header(rows: dict[int, list[str]]) -> tuple[int, list[int]]:
    """Its line and its columns of labels; zero and none without one. A title may be above it."""
    everything = list(rows.values())
    for index, (line, row) in enumerate(list(rows.items())[:_TITLE]):
        named = [i for i, cell in enumerate(row) if _names_labels(cell)]
        # A label such as "y" or "class_3" is no header if it comes again or holds a number.
        lone = all(everything.count(each) == 1 for each in everything[: index + 1])
        if named and lone and not re.search(r"\d", row[named[0]]):
            return line, named
    return 0, []


def _column(file: File) -> NDArray[np.str_]:
    """One label per row. A header must name the labels, since a guess could shift them all."""
    rows = _filled_rows(file)
    header, named = _find_header(rows)
    rows = {line: row for line, row in rows.items() if line > header}
    place, top = named[0] if named else 0, min(rows, default=0)
    for line, row in rows.items():
        if len(named) != 1 and sum(map(bool, row)) > 1:
            raise InputError(
                f"{file}, line {line}: there are several columns. Keep one, or give the right "
                "one alone the header 'label'."
            )
        if not "".join(row[place : place + 1]):
            raise InputError(f"{file}, line {line}: the label is missing.")
    labels = [row[place] for row in rows.values()]
    lone = len(set(labels)) < len(labels) and labels.count(labels[0]) == 1
    if not named and lone and max(rows) - top >= len(rows):
        raise InputError(
            f"{file} has blank lines, and line {top} may be a header. If so, name it 'label'."
        )
    return np.array(labels, np.str_)
