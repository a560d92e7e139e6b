"""Tables for spreadsheets."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

_FORMULA = ("=", "+", "-", "@")


def _cell(value: Any) -> Any:
    text = (
        json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else value
    )
    # A spreadsheet would run such text. After an apostrophe, it shows it.
    risky = isinstance(text, str) and text.lstrip().startswith(_FORMULA)
    return f"'{text}" if risky else text


def to_csv(rows: Sequence[Mapping[str, Any]], separator: str) -> str:
    # Without the byte order mark, Excel would not read it as UTF-8.
    stream = io.StringIO(newline="")
    stream.write("\ufeff")
    # Quotes keep a field whole where the spreadsheet expects another separator.
    writer = csv.writer(stream, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return stream.getvalue()
