"""Texts beside edits that change their label, as in Kaushik, Hovy and Lipton (2020)."""

from collections.abc import Sequence
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax.data._files import File, only
from cvljax.data._table import Record, read_records
from cvljax.data.text._files import SENTIMENT
from cvljax.data.text._sentence import Example, tokenize

EDIT_COLUMNS = {**SENTIMENT.columns, "batch_id": ("pair", "pair_id")}


def edit_records(files: Sequence[File], root: Path) -> list[Record]:
    """Of several files, the test split's is read."""
    if not (tables := list(filter(SENTIMENT.is_table, files))):
        raise InputError(f"{root} has no CSV, TSV or JSONL file with {', '.join(EDIT_COLUMNS)}.")
    file = only([f for f in tables if f.split == "test"] or tables, "the edited texts")
    if not (records := list(read_records(file, EDIT_COLUMNS))):
        raise InputError(f"{file} has no texts.")
    return records


def pair_up(records: Sequence[Record]) -> list[Example]:
    """Each original, and then its edit."""
    pairs = [fields[-1] for _, fields in records]
    for row in range(0, len(records), 2):
        if pairs[row : row + 2] != [pairs[row]] * 2:
            raise InputError(
                f"{records[row][0]}: the next row must be this text's edit, with the same "
                f"batch_id, {pairs[row]}."
            )
    return [
        Example((tokenize(text, place),), SENTIMENT.label(label, place))
        for place, (text, label, _) in records
    ]
