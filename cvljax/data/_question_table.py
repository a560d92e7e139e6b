"""Tables with the columns question, answer and image_id, such as DAQUAR's."""

import csv
import io
import re
from typing import NamedTuple

from cvljax._errors import InputError
from cvljax.data._files import File
from cvljax.data._question import Question, guess_answer_type, guess_question_type, image_key

COLUMNS = ("question", "answer", "image_id")
_SEPARATORS = ",\t;|"
_START = 4096


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _find_header(text: str) -> _Header | None:
    """The line that names the most columns, if it names two; a title may stand above it."""
    headers = [
        _Header(
            index, mark, [re.sub(r"[\s-]+", "_", c.strip(' "').lower()) for c in line.split(mark)]
        )
        for index, line in enumerate(re.split(r"\r\n|\r|\n", text[:_START]))
        for mark in _SEPARATORS
    ]
    best = max(headers, key=lambda header: len(set(header.names) & set(COLUMNS)))
    return best if len(set(best.names) & set(COLUMNS)) > 1 else None


def is_question_table(file: File) -> bool:
    if not file.name.endswith((".csv", ".tsv")):
        return False
    # Without its zero bytes, UTF-16 is recognised too, and so gets the message about encodings.
    start = file.read(_START).replace(b"\0", b"").decode("ascii", errors="ignore")
    return _find_header(start) is not None


def read_question_table(file: File) -> list[Question]:
    text = file.text()
    header = _find_header(text)
    if header is None or any(header.names.count(name) != 1 for name in COLUMNS):
        raise InputError(
            f"{file}, line {header.line + 1 if header else 1}: the header must name each of "
            f"{', '.join(COLUMNS)} once."
        )
    stream = io.StringIO(text, newline="")
    for _ in range(header.line + 1):
        stream.readline()
    reader = csv.reader(stream, delimiter=header.separator, strict=True, skipinitialspace=True)
    questions, done = [], 0
    try:
        for row in reader:
            place = f"{file}, line {header.line + done + 2}"
            done = reader.line_num
            if any(cell.strip() for cell in row):
                questions.append(_question(place, row, header.names))
    except csv.Error as error:
        raise InputError(f"{file}, line {header.line + done + 2}: bad quoting ({error}).") from None
    if not questions:
        raise InputError(f"{file} has a header but no questions.")
    return questions


def _question(place: str, row: list[str], names: list[str]) -> Question:
    cells = {name: cell.strip() for name, cell in zip(names, row, strict=False)}
    if any(cell.strip() for cell in row[len(names) :]):
        raise InputError(
            f"{place}: {len(row)} fields, but the header has {len(names)}. "
            "Put quotes around a field that holds the separator."
        )
    for name in COLUMNS:
        if not cells.get(name):
            raise InputError(f"{place}: {name} is {'empty' if name in cells else 'missing'}.")
    text, answer, image = (cells[name] for name in COLUMNS)
    types = guess_answer_type(answer), guess_question_type(text)
    return Question(text, image_key(image), (answer,), answer, *types)
