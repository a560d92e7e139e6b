"""The labels of a matrix's rows, as a table or as plain lines."""

import collections
import re

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._reading import Reading
from cvljax.data._split_names import words
from cvljax.data._table import Columns, plain_label, plain_name, read_rows, renamed
from cvljax.data._table_splits import read_tables

_LABEL_WORD = re.compile(r"(label|target|class|concept|category)(e?s)?|y(train|val|test)?")
_TITLE_LINES = 10

Chosen = dict[str, NDArray[np.intp]]
"""The rows that a table's split column and --where give to each split."""


def names_labels(name: str) -> bool:
    found = words(name)
    return "names" not in found and any(map(_LABEL_WORD.fullmatch, found))


def read_labels(reading: Reading, file: File) -> tuple[NDArray[np.str_], Chosen | None]:
    """One label per row. A header must name the labels, since a guess could shift them all."""
    if (columns := _columns(reading, file)) is None:
        return _lines(file), None
    # A label's place in the file is its row of features, so every row counts, chosen or not.
    rows = list(read_rows(file, columns, reading=Reading(reading.root, (), reading.selection)))
    number = {row.place: index for index, row in enumerate(rows)}
    chosen = {
        split: np.array([number[row.place] for row in own])
        for split, own in read_tables(reading, [file], columns).items()
    }
    return np.array([plain_label(row.fields[0], row.place) for row in rows], np.str_), chosen


def _columns(reading: Reading, file: File) -> Columns | None:
    """`None` without a header. A label such as "y" or "class_3" comes again, or holds a number."""
    if "label" in renamed(reading) or file.name.endswith((".json", ".jsonl")):
        return {"label": ("target", "class", "concept", "category")}
    lines = [re.split(r"[,;|\t]", text) for _, text in file.placed_lines()]
    lines = [[cell for cell in cells if cell.strip()] for cells in lines]
    counts = collections.Counter(map(tuple, lines))
    for cells in list(filter(None, lines))[:_TITLE_LINES]:
        if counts[tuple(cells)] > 1:
            break
        named = [plain_name(cell) for cell in cells if names_labels(cell)]
        if "label" in named or (len(named) == 1 and not re.search(r"\d", named[0])):
            return {"label": named}
    return None


def _lines(file: File) -> NDArray[np.str_]:
    labels, places = [], []
    for place, line in file.placed_lines():
        if not (label := line.strip(" \t,;")):
            continue
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', label):
            label = quoted[1].replace('""', '"').strip()
        elif re.search(r"[,;\t]", label):
            raise InputError(
                f"{place}: there are several columns. Give the right one the header 'label', or "
                "name it with --columns label=NAME."
            )
        labels.append(plain_label(label, place))
        places.append(int(place.rpartition(" ")[2]))
    lone = len(set(labels)) < len(labels) and labels.count(labels[0]) == 1
    if lone and places[-1] - places[0] >= len(labels):
        raise InputError(
            f"{file} has blank lines, and line {places[0]} may be a header. If so, name it 'label'."
        )
    return np.array(labels, np.str_)
