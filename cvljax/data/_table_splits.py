"""From the tables in a data folder to each split's rows."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cvljax._io.errors import InputError
from cvljax.data._files import File, rivals
from cvljax.data._reading import NATURAL, TABLES, Reading
from cvljax.data._split_names import mention, settle_eval, split_in_path
from cvljax.data._table import (
    Cells,
    Columns,
    Header,
    TableRow,
    chosen_names,
    find_header,
    lacking,
    pairs,
    plain_number,
    read_cells,
    renamed,
    to_row,
)

_SPLIT_COLUMNS = ("split", "data_split", "set", "subset", "partition")
_ID = re.compile(r"(.*_)?(id|idx|index|no)|.*id|unnamed.*|")
_FEW_VALUES = 8
_NOT_FOLLOWED = "Pass --columns split= to ignore that column"


def find_tables(
    reading: Reading, columns: Columns, files: Iterable[File] | None = None
) -> list[File]:
    """Those of `files`, or of all that are not accounted for, that are tables with the columns.

    The reading learns why each other table is not one. Held-out files without labels are skipped.
    """
    own, headers = renamed(reading), dict[File, Header]()
    for file in filter(reading.is_open, reading.files) if files is None else files:
        if file.name.endswith(TABLES) and not file.name.startswith(("readme", "licen")):
            headers[file] = find_header(file, columns, own)
    problems = {file: lacking(header, columns, own) for file, header in headers.items()}
    tables = [file for file, problem in problems.items() if not problem]
    known = {name for file in tables for name in headers[file].names}
    *inputs, label = columns
    for file, problem in problems.items():
        if not problem:
            continue
        chosen = chosen_names(names := headers[file].names, columns, own)
        # A column that the other tables lack may be the label under another name.
        strange = [n for n in names if n not in (*known, *chosen.values()) and not _ID.fullmatch(n)]
        held_out = split_in_path(reading.path_of(file)) in ("val", "test")
        if held_out and tables and all(map(chosen.get, inputs)) and not strange:
            reading.skip([file], f"it has no {label} column")
        # Prose would give each of a folder's text files a note of its own.
        elif not file.name.endswith(".txt") or any(chosen.values()) or mention(file.name):
            reading.doubt(file, problem)
    return tables


def read_tables(
    reading: Reading,
    tables: Sequence[File],
    columns: Columns,
    *,
    lists: Sequence[str] = (),
    optional: Sequence[str] = (),
    others: Sequence[str] = (),
    drop_unlabelled: bool = False,
) -> dict[str, list[TableRow]]:
    """Each split's rows, by the files' names and their split column, less those that --where drops.

    Args:
        reading: It is told what was used and what was left out.
        tables: From `find_tables`.
        columns: The fields that each row must have.
        lists: As for `read_rows`.
        optional: Further roles that --columns may name. They are in each row's `more`.
        others: Further splits, which a file's name may give.
        drop_unlabelled: Whether a row without a label is left out with a note, or refused.
    """
    if not tables:
        return {}
    own, roles = renamed(reading), [*columns, *optional, "split"]
    if unknown := [role for role in own if role not in roles]:
        raise InputError(f"--columns has no role {unknown[0]}. Choose from {', '.join(roles)}.")
    reading.read_table = True
    groups, label = reading.parts_by_split(tables, others), list(columns)[-1]
    splits: dict[str, list[TableRow]] = collections.defaultdict(list)
    seen = set[str]()
    for named, files in groups.items():
        parts = {}
        for file in files:
            rows = []
            for place, cells in _matching(reading, file, columns):
                seen.update(cells)
                rows.append(to_row(file, place, cells, columns, own, lists, optional, label))
            parts[file] = _labelled(reading, file, rows, label, named, drop_unlabelled)
        _require_distinct(parts, f"the {named or 'train'} split")
        for file, rows in parts.items():
            for split, part in _divide(reading, file, rows, named, list(groups)).items():
                reading.use([file], split)
                splits[split] += part
    if absent := [f"{role}={name}" for role, name in own.items() if name and name not in seen]:
        raise InputError(f"--columns {absent[0]}: the columns are {', '.join(sorted(seen))}.")
    if not splits:
        raise InputError(f"{tables[0]} has no row with a value for {label}.")
    return {s: splits[s] for s in ("train", "val", "test", *others, NATURAL) if s in splits}


def read_without_labels(reading: Reading, columns: Columns) -> dict[str, list[TableRow]]:
    """The rows of the tables with all the columns but the last, unless any table has that too."""
    *inputs, label = columns
    own, wanted = renamed(reading), {name: columns[name] for name in inputs}
    files = [file for file in reading.files if file.name.endswith(TABLES)]
    headers = {file: find_header(file, columns, own) for file in files}
    if label in own or not all(lacking(header, columns, own) for header in headers.values()):
        return {}
    tables = [file for file, header in headers.items() if not lacking(header, wanted, own)]
    return read_tables(reading, tables, wanted, optional=["question_type"])


def _value(cell: object) -> str:
    return plain_number(unicodedata.normalize("NFKC", str(cell)).strip().casefold())


def _matching(reading: Reading, file: File, columns: Columns) -> Iterator[tuple[str, Cells]]:
    """The records that --where keeps: for each of its columns, those with one of its values."""
    wanted = collections.defaultdict(set)
    for name, value in pairs("where", reading.selection.where):
        wanted[name].add(_value(value))
    flags = f"--where {' '.join(reading.selection.where)}"
    met: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    names, kept = dict[str, None](), 0
    for place, cells in read_cells(file, columns, reading):
        if all(_value(cells.get(name, "")) in values for name, values in wanted.items()):
            kept += 1
            yield place, cells
            continue
        reading.drop(place, f"it does not match {flags}")
        if not kept:
            names.update(dict.fromkeys(cells))
            for name in wanted.keys() & cells.keys():
                met[name][str(cells[name])[:30]] += 1
    if kept:
        return
    if not names:
        raise InputError(f"{file} has a header but no rows.")
    if absent := [name for name in wanted if name not in names]:
        raise InputError(f"{file} has no column {absent[0]} for {flags}, only {', '.join(names)}.")
    values = (f"{name} is {', '.join(v for v, _ in met[name].most_common(8))}" for name in wanted)
    raise InputError(f"No row of {file} matches {flags}. There, {'; '.join(values)}.")


def _labelled(
    reading: Reading, file: File, rows: list[TableRow], label: str, split: str | None, drop: bool
) -> list[TableRow]:
    """A held-out file may have no labels at all, as a competition's has."""
    blank = [row for row in rows if not row.fields[-1]]
    if len(blank) == len(rows) and split in ("val", "test"):
        reading.skip([file], f"its {label} column is empty")
        return []
    if blank and not drop:
        raise InputError(f"{blank[0].place}: {label} is empty.")
    for row in blank:
        reading.drop(row.place, f"its {label} is empty")
    return [row for row in rows if row.fields[-1]]


def _require_distinct(parts: Mapping[File, list[TableRow]], role: str) -> None:
    """Files that mostly hold the same rows are versions of a split, whatever their names say."""
    seen = set[tuple[str, ...]]()
    for rows in parts.values() if len(parts) > 1 else ():
        own = {tuple(row.fields) for row in rows}
        if 2 * len(own & seen) > min(len(own), len(seen)):
            raise rivals(list(parts), role)
        seen |= own


def _split_column(rows: list[TableRow], own: Mapping[str, str]) -> str | None:
    """Other names than split have other meanings too, so all their values must name splits."""
    for name in ["split"] * bool(own["split"]) if "split" in own else _SPLIT_COLUMNS:
        values = {row.more.get(name, "") for row in rows} - {""}
        if values and (name == "split" or all(map(mention, values))):
            return name
    return None


def _note_unfollowed(reading: Reading, file: File, rows: list[TableRow]) -> None:
    """A column of any name may mark the test rows, as FER2013's Usage does."""
    for name in rows[0].more if rows else ():
        values = {row.more.get(name, "") for row in rows}
        if not 1 < len(values) <= _FEW_VALUES:
            continue
        if held := [value for value in sorted(values) if mention(value) not in (None, "train")]:
            what, remedy = f"is {held[0]} in some rows", f"--columns split={name}"
        elif len(values) == 2 and mention(name):
            what, remedy = "may mark a split", "a split column"
        else:
            continue
        reading.notes.append(
            f"Warning: the column {name} of {file} {what}, but all rows count as train. If it "
            f"gives their split, use {remedy}."
        )


def _divide(
    reading: Reading, file: File, rows: list[TableRow], named: str | None, given: list[str | None]
) -> dict[str, list[TableRow]]:
    """A file's rows by split. Its split column never moves a held-out file's row into train."""
    column = _split_column(rows, renamed(reading))
    if column is None and named in (None, "train") and "split" not in renamed(reading):
        _note_unfollowed(reading, file, rows)
    if column is None or named not in (None, "train", "val", "test"):
        return {named or "train": rows} if rows else {}
    mentions = {value: mention(value) for value in {row.more.get(column, "") for row in rows}}
    evaluation = settle_eval([*mentions.values(), *given])
    marks = {value: evaluation if split == "eval" else split for value, split in mentions.items()}
    if named is None and not any(marks.values()):
        raise InputError(
            f"{rows[0].place}: {column} is {rows[0].more.get(column, '')!r}, not train, val or "
            f"test. {_NOT_FOLLOWED}."
        )
    reading.named = True
    divided, overruled = collections.defaultdict(list), 0
    for row in rows:
        split = marks[value := row.more.get(column, "")]
        if named in (None, "train") and split not in (None, "train") and split in given:
            raise InputError(
                f"{row.place}: {column} is {value}, but another file holds the {split} split. "
                f"Keep one of the two. {_NOT_FOLLOWED}."
            )
        if named is not None and (split in (None, "train") or split in given):
            overruled += bool(value) and split != named
            split = named
        if split is None:
            reading.drop(row.place, f"its {column} is not train, val or test")
        else:
            divided[split].append(row)
    if overruled:
        reading.notes.append(
            f"{overruled:,} rows of {file} are {named}, as its name says, whatever their {column}."
        )
    return divided
