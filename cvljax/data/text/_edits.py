"""Texts beside edits that change their label, as in Kaushik, Hovy and Lipton (2020)."""

from collections.abc import Sequence

from cvljax._io.errors import InputError
from cvljax.data._files import only
from cvljax.data._reading import Reading
from cvljax.data._table import TableRow, read_rows
from cvljax.data._table_splits import find_tables
from cvljax.data.text._formats import SENTIMENT
from cvljax.data.text._sentence import Example
from cvljax.data.text._tokenizer import Tokenizer

EDIT_COLUMNS = {**SENTIMENT.columns, "batch_id": ("pair", "pair_id")}


def edit_rows(reading: Reading) -> list[TableRow]:
    """Of several files, the test split's is read."""
    if not (tables := find_tables(reading, EDIT_COLUMNS)):
        raise reading.nothing(f"a table with {', '.join(EDIT_COLUMNS)}")
    file = only(reading.by_split(tables).get("test", tables), "the edited texts")
    reading.skip(set(tables) - {file}, "only the test split's edits are scored")
    reading.use([file], "test")
    if not (rows := list(read_rows(file, EDIT_COLUMNS, reading=reading))):
        raise InputError(f"{file} has no texts.")
    return rows


def pair_up(rows: Sequence[TableRow], tokenizer: Tokenizer) -> list[Example]:
    """Each original, and then its edit."""
    pairs = [row.fields[-1] for row in rows]
    for index in range(0, len(rows), 2):
        if pairs[index : index + 2] != [pairs[index]] * 2:
            raise InputError(
                f"{rows[index].place}: the next row must be this text's edit, with the same "
                f"batch_id, {pairs[index]}."
            )
    return [SENTIMENT.example(row._replace(fields=row.fields[:-1]), tokenizer) for row in rows]
