"""Records with named fields: CSV or TSV under a header, and JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._files import File, split_lines
from cvljax.data._limits import FIELD_CHARACTERS, require_within

Columns = Mapping[str, Sequence[str]]
"""Each field that is needed, and its other names in order of preference."""
Record = tuple[str, list[str]]
"""Where a record is, for messages, and its fields."""

_SEPARATORS = ",\t;|"
_START = 4096


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(' "').lower())


def _chosen(names: Sequence[str], columns: Columns) -> list[str | None]:
    return [
        next((name for name in (column, *others) if name in names), None)
        for column, others in columns.items()
    ]


def _find_header(text: str, columns: Columns) -> _Header | None:
    """The line that names the most columns, if it names two; a title may stand above it."""

    def count(header: _Header) -> int:
        return sum(name is not None for name in _chosen(header.names, columns))

    headers = [
        _Header(index, mark, list(map(_plain, line.split(mark))))
        for index, line in enumerate(split_lines(text[:_START]))
        for mark in _SEPARATORS
    ]
    best = max(headers, key=count)
    return best if count(best) >= min(2, len(columns)) else None


def names_columns(file: File, columns: Columns) -> bool:
    """Whether the file starts as one with these columns would."""
    # Without its zero bytes, UTF-16 is recognised too, and so gets the message about encodings.
    start = file.start(_START).replace(b"\0", b"").decode("ascii", errors="ignore")
    if file.name.endswith(".jsonl"):
        return any(_chosen(list(map(_plain, re.findall(r'"([^"]*)"\s*:', start))), columns))
    return _find_header(start, columns) is not None


def read_table(file: File, columns: Columns) -> Iterator[Record]:
    """Each record's fields in the order of `columns`. None is empty."""
    text = file.text()
    header = _find_header(text, columns)
    chosen = _chosen(header.names, columns) if header else []
    if header is None or any(name is None or header.names.count(name) > 1 for name in chosen):
        raise InputError(
            f"{file}, line {header.line + 1 if header else 1}: the header must name each of "
            f"{', '.join(columns)} once."
            + (f" It has {', '.join(header.names)}." if header else "")
        )
    for number, row in _rows(file, text, header):
        if any(cell.strip() for cell in row[len(header.names) :]):
            raise InputError(
                f"{file}, line {number}: {len(row)} fields, but the header has "
                f"{len(header.names)}. Put quotes around a field that holds the separator."
            )
        if any(cell.strip() for cell in row):
            cells = dict(zip(header.names, row, strict=False))
            yield _record(f"{file}, line {number}", cells, list(map(str, chosen)))


def _rows(file: File, text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    first = header.line + 2
    lines = split_lines(text)[first - 1 :]
    tabs = len(header.names) - 1
    if header.separator == "\t" and all(x.count("\t") == tabs for x in lines if '"' in x):
        # SNLI and SICK quote nothing, so a field may start with a quotation mark of its own.
        yield from enumerate(([*map(_unquoted, x.split("\t"))] for x in lines), first)
        return
    stream, done = io.StringIO("\n".join(lines)), 0
    reader = csv.reader(stream, delimiter=header.separator, strict=True, skipinitialspace=True)
    try:
        for row in reader:
            yield first + done, row
            done = reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{file}, line {first + done}: a field has more than the limit of "
                f"{csv.field_size_limit():,} characters. Is a quote left open?"
            ) from None
        raise InputError(f"{file}, line {first + done}: bad quoting ({error}).") from None


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r' *"((?:[^"]|"")*+)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def read_records(file: File, columns: Columns, lists: Sequence[str] = ()) -> Iterator[Record]:
    """As `read_table`, but a .jsonl file has one JSON object per line.

    There, the fields named in `lists` may be lists, which are joined with spaces.
    """
    if file.name.endswith(".jsonl"):
        return _read_json_lines(file, columns, lists)
    return read_table(file, columns)


def _read_json_lines(file: File, columns: Columns, lists: Sequence[str]) -> Iterator[Record]:
    for place, line in file.placed_lines():
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise InputError(f"{place}: expected an object with {', '.join(columns)}.")
        cells = {_plain(k): str(v) for k, v in value.items() if isinstance(v, str | int | float)}
        for key, items in value.items():
            if isinstance(items, list) and _plain(key) in lists:
                cells[_plain(key)] = " ".join(map(str, items))
        chosen = zip(_chosen(list(cells), columns), columns, strict=True)
        yield _record(place, cells, [name or column for name, column in chosen])


def _record(place: str, cells: dict[str, str], names: list[str]) -> Record:
    for name in names:
        if not cells.get(name, "").strip():
            raise InputError(f"{place}: {name} is {'empty' if name in cells else 'missing'}.")
        if len(cells[name]) > FIELD_CHARACTERS:
            require_within(len(cells[name]), FIELD_CHARACTERS, "characters", f"{place}: {name}")
    return place, [cells[name].strip() for name in names]
