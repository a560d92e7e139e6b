"""One file of records with named fields: CSV or TSV under a header, JSON Lines, or a JSON list."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._files import File, split_lines
from cvljax.data._limits import FIELD_CHARACTERS, require_within
from cvljax.data._reading import Reading
from cvljax.data._split_names import split_of

Columns = Mapping[str, Sequence[str]]
"""Each field that is needed, and its usual names in order of preference. The label is last.

Its own name comes first, unless it is among the others.
"""
Cells = dict[str, Any]
"""A record's values by their plain names: text, or lists and objects from JSON."""

ITEMS = "\x1f"
"""What joins the items of a JSON list in a field. It counts as white space."""

_SEPARATORS = ",\t;|"
_JSON = (".json", ".jsonl", ".ndjson")
_START, _JSON_START, _TITLE_LINES = 2**16, 2**22, 200
_FURTHER_CHARACTERS = 200


class TableRow(NamedTuple):
    place: str
    """Where it is, for messages."""
    fields: list[str]
    """In the order of the columns that were asked for."""
    more: dict[str, str]
    """The further columns, where they are short enough to group by."""
    file: File | None = None


class Header(NamedTuple):
    names: list[str]
    separator: str | None = None
    """`None` for JSON, whose names are the first record's keys."""
    line: int = 0


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(' \t"\ufeff').lower())


def plain_number(text: str) -> str:
    """Spreadsheets and data frames write 1 as 1.0 or 1,0. In 1,000 the comma marks thousands."""
    return re.sub(r"^(-?\d+)(?:\.0+|,00?)$", r"\1", text)


def plain_label(text: str, place: str, name: str = "label") -> str:
    """A label or an answer, without the marks that a spreadsheet left on it."""
    if re.fullmatch(r"nan|#n/a|#\S+[!?]", text.lower()):
        raise InputError(f"{place}: the {name} is {text}, which marks a missing value.")
    return plain_number(text)


def pairs(flag: str, texts: Iterable[str]) -> list[tuple[str, str]]:
    """The two sides of each value of --where or --columns."""
    found = []
    for text in [texts] if isinstance(texts, str) else texts:
        left, mark, right = text.partition("=")
        if not mark or not left.strip():
            form = "COLUMN=VALUE" if flag == "where" else "ROLE=NAME, such as text=tweet"
            raise InputError(f"--{flag} takes {form}, not {text!r}.")
        found.append((plain_name(left), right.strip()))
    return found


def renamed(reading: Reading | None) -> dict[str, str]:
    """The column that --columns names for each role."""
    given = pairs("columns", reading.selection.columns if reading else ())
    return {role: plain_name(name) for role, name in given}


def chosen_names(
    names: Iterable[str], columns: Columns, own: Mapping[str, str]
) -> dict[str, str | None]:
    """Which of `names` each role takes. The user's `own` come first, and serve no other role."""
    names = set(names)
    free = names - set(own.values())
    return {
        role: own[role]
        if own.get(role) in names
        else next(
            (name for name in (others if role in others else (role, *others)) if name in free), None
        )
        for role, others in columns.items()
    }


def _is_json(file: File, start: str) -> bool:
    return file.name.endswith(_JSON) or re.match(r'\s*(\[\s*)?\{\s*"', start) is not None


def _first_keys(file: File, start: str) -> list[str]:
    """Those of the first record, which may be in a list within an object."""
    decoder = json.JSONDecoder()
    lines = file.name.endswith(_JSON[1:])
    for opening in (r"\A\s*(?=\{)", r"\[\s*(?=\{)")[: 1 if lines else 2]:
        try:
            if found := re.search(opening, start):
                record = decoder.raw_decode(start, found.end())[0]
                if lines or found[0].strip() or _wrapped(record) is None:
                    return [key for key, value in record.items() if not isinstance(value, dict)]
        except (ValueError, RecursionError):
            continue
    # The record is damaged, which reading it will report.
    return re.findall(r'"([^"]*)"\s*:(?!\s*\{)', start[:_START])


def _wrapped(top: Any) -> list[Any] | None:
    """The records of a list, or of an object that holds one list of them, as {"data": [...]}."""
    if not isinstance(top, dict):
        return top if isinstance(top, list) else None
    found = [top.get(name) for name in ("data", "records", "rows", "examples", "items")]
    found += [x for name, x in top.items() if len(top) == 1 or split_of(name)]
    return next(filter(_is_records, found), None)


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _require_one_split(file: File, top: Any) -> None:
    """One list of an object is read, as the split that the file's name gives."""
    lists = [name for name, x in top.items() if _is_records(x)] if isinstance(top, dict) else []
    for name in filter(split_of, lists):
        if top[name] is not _wrapped(top) or split_of(name) not in ("train", split_of(file.name)):
            raise InputError(
                f'{file} holds a split under "{name}". Save each split as a file of that name, '
                "or all as one list with a split in each record."
            )


def _headings(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:_START]], delimiter=separator, skipinitialspace=True), [])


def _names(line: str, separator: str) -> list[str]:
    names = list(map(plain_name, _headings(line, separator)))
    # Spreadsheets pad a header with separators. Cells beneath those belong to no column.
    while names and not names[-1]:
        names.pop()
    return names


def find_header(file: File, columns: Columns, own: Mapping[str, str]) -> Header:
    """The line that names the most columns, since a title may stand above it."""

    def start(size: int) -> str:
        # Without its zero bytes UTF-16 has a header too, and so gets the message about encodings.
        return file.start(size).replace(b"\0", b"").decode("utf-8-sig", errors="ignore")

    if _is_json(file, text := start(_START)):
        return Header(list(map(plain_name, _first_keys(file, start(_JSON_START)))))

    def rank(header: Header) -> tuple[int, int]:
        count = sum(map(bool, chosen_names(header.names, columns, own).values()))
        return count, 0 if count or not header.names else len(header.names) - 2**20 * header.line

    lines = [(i, x) for i, x in enumerate(split_lines(text)[:_TITLE_LINES]) if x.strip(" \t,;|")]
    headers = [Header(_names(line, mark), mark, i) for i, line in lines for mark in _SEPARATORS]
    return max(filter(lambda header: header.names, headers), key=rank, default=Header([], ","))


def lacking(header: Header, columns: Columns, own: Mapping[str, str]) -> str | None:
    """What is wrong with the header and what to do about it, if it lacks a column."""
    missing = [r for r, name in chosen_names(header.names, columns, own).items() if name is None]
    if not missing:
        return None
    shown = ", ".join(name[:30] for name in header.names[:12]) or "nothing"
    flags = " ".join(f"{role}=NAME" for role in missing)
    if header.separator is None:
        what = f"its records must have {', '.join(columns)}, and the first has {shown}"
    else:
        what = f"the header must name {', '.join(columns)}, and it has {shown}"
    return f"{what}. Add those names, or say which column is which with --columns {flags}"


def read_rows(
    file: File,
    columns: Columns,
    *,
    lists: Sequence[str] = (),
    reading: Reading | None = None,
    optional: Sequence[str] = (),
) -> Iterator[TableRow]:
    """The file's rows, in which no field is empty.

    Args:
        file: A table in any of the formats.
        columns: The fields that each row must have.
        lists: Those of them that JSON may give as a list, whose items are joined with `ITEMS`.
        reading: For --columns, and for the account of rows that are left out.
        optional: Further columns that are kept whatever their length.
    """
    own = renamed(reading)
    for place, cells in read_cells(file, columns, reading):
        yield to_row(file, place, cells, columns, own, lists, optional)


def read_cells(
    file: File, columns: Columns, reading: Reading | None
) -> Iterator[tuple[str, Cells]]:
    """Each record after its place. A header must have the columns."""
    return ((place, cells) for place, cells, _ in read_records(file, columns, reading))


def _distinct(headings: Sequence[str]) -> list[str]:
    repeats = (headings[:place].count(name) for place, name in enumerate(headings))
    return [f"{x} ({n + 1})" if n else x for x, n in zip(headings, repeats, strict=True)]


def read_records(
    file: File, columns: Columns, reading: Reading | None
) -> Iterator[tuple[str, Cells, dict[str, Any]]]:
    """As `read_cells`, and then the record with its names and values as they are written."""
    text, header = file.text(), find_header(file, columns, own := renamed(reading))
    if header.separator is None:
        yield from _json_cells(file, text)
        return
    if problem := lacking(header, columns, own):
        raise InputError(f"{file}, line {header.line + 1}: {problem}.")
    names, sorted_names = header.names, sorted(header.names)
    if any(names.count(str(name)) > 1 for name in chosen_names(names, columns, own).values()):
        raise InputError(
            f"{file}, line {header.line + 1}: the header must name each of {', '.join(columns)} "
            f"once. It has {', '.join(names)}."
        )
    written = _distinct(_headings(split_lines(text[:_START])[header.line], header.separator))
    for number, row in _split_rows(file, text, header):
        place, row, surplus = f"{file}, line {number}", row[: len(names)], row[len(names) :]
        if any(map(str.strip, surplus)):
            count = len(row) + max(i for i, cell in enumerate(surplus, 1) if cell.strip())
            raise InputError(
                f"{place}: {count} fields, but the header has {len(names)}. Put quotes around a "
                "field that holds the separator."
            )
        if not any(map(str.strip, row)):
            continue
        if plain_name(row[-1][:_FURTHER_CHARACTERS]) in names and (
            sorted(again := list(map(plain_name, row))) == sorted_names
        ):
            # Two tables were joined, and the second may have its columns in another order.
            written, names = [written[names.index(name)] for name in again], again
            if reading is not None:
                reading.drop(place, "it repeats the header")
        else:
            yield place, dict(zip(names, row, strict=False)), dict(zip(written, row, strict=False))


def _split_rows(file: File, text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    first = header.line + 2
    heading, *lines = split_lines(text)[header.line :]
    tabs = heading.count("\t")
    if header.separator == "\t" and all(x.count("\t") == tabs for x in lines if '"' in x):
        # SNLI and SICK quote nothing, so a field may start with a quotation mark of its own.
        yield from enumerate(([*map(_unquoted, x.split("\t"))] for x in lines), first)
        return
    stream, done, separator = io.StringIO("\n".join(lines)), 0, header.separator or ","
    reader = csv.reader(stream, delimiter=separator, strict=True, skipinitialspace=True)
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


def _json_values(file: File, text: str) -> Iterator[tuple[str, Any]]:
    """The values one after another, as JSON Lines has them. Any that is a list is its records."""
    # NaN is how pandas writes a missing value.
    decoder, line, counted = json.JSONDecoder(parse_constant=lambda name: None), 1, 0
    text, filled, end = "\n".join(split_lines(text)), re.compile(r"[^\s\ufeff]"), 0
    while found := filled.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            place = f"{file}, line {line}:" if text[counted] != "[" else f"{file}: cut short or"
            raise InputError(f"{place} not valid JSON: {error}.") from None
        if (records := _wrapped(value)) is None or (line > 1 and file.name.endswith(_JSON[1:])):
            yield f"{file}, line {line}", value
        else:
            _require_one_split(file, value)
            yield from ((f"{file}, record {i}", each) for i, each in enumerate(records, 1))


def _json_cells(file: File, text: str) -> Iterator[tuple[str, Cells, dict[str, Any]]]:
    plain: dict[str, str] = {}
    for place, value in _json_values(file, text):
        if not isinstance(value, dict):
            raise InputError(f"{place}: expected an object with named fields.")
        plain.update((key, plain_name(key)) for key in value.keys() - plain.keys())
        cells = {plain[k]: "" if v is None else v for k, v in value.items()}
        cells = {k: v if isinstance(v, list | dict) else str(v) for k, v in cells.items()}
        yield place, cells, value


def _joined(items: list[Any], role: str) -> str:
    """Objects in a list, such as VQA's answers, give their value for `role`."""
    values = (item.get(role) if isinstance(item, dict) else item for item in items)
    return ITEMS.join(str(value) for value in values if value is not None)


def to_row(
    file: File,
    place: str,
    cells: Cells,
    columns: Columns,
    own: Mapping[str, str],
    lists: Sequence[str] = (),
    optional: Sequence[str] = (),
    may_be_empty: str | None = None,
) -> TableRow:
    fields, chosen = [], chosen_names(cells, columns, own)
    for role, name in chosen.items():
        if name is None:
            raise InputError(f"{place}: {own.get(role, role)} is missing.")
        value = cells[name]
        value = _joined(value, role) if isinstance(value, list) and role in lists else value
        if not isinstance(value, str):
            raise InputError(f"{place}: {name} must be text or a number, not {str(value)[:60]}.")
        if not value.strip() and role != may_be_empty:
            raise InputError(f"{place}: {name} is empty.")
        if len(value) > FIELD_CHARACTERS:
            require_within(len(value), FIELD_CHARACTERS, "characters", f"{place}: {name}")
        fields.append(value.strip())
    further = {name: value for name, value in cells.items() if name not in chosen.values()}
    further |= {role: cells.get(name) for role, name in own.items() if role not in columns}
    more = {
        name: sys.intern(value.strip())
        for name, value in further.items()
        if name
        and isinstance(value, str)
        and (len(value) <= _FURTHER_CHARACTERS or name in optional)
    }
    return TableRow(place, fields, more, file)
