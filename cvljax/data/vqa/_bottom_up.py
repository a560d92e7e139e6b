"""The bottom-up attention features of Anderson et al. (2018), as TSV."""

import base64
import binascii
import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar
from cvljax.data._files import File
from cvljax.data.images import is_image
from cvljax.data.images._regions import Record, Regions, cached_regions
from cvljax.data.vqa._question import image_key
from cvljax.data.vqa._question_table import is_question_table

_COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")


def _is_named_so(file: File) -> bool:
    # The official release cuts its larger files into NAME.tsv.0, NAME.tsv.1 and so on.
    return re.search(r"\.tsv(\.\d+)?$", file.name) is not None and not is_question_table(file)


def _starts_well(file: File) -> bool:
    """Whether the file opens with the format's header, or with an id and three sizes."""
    return re.search(rb"(\t[ \"]*\d+[ \"]*){3}\t|num_boxes", file.start(4096), re.I) is not None


def find_bottom_up(files: Sequence[File]) -> list[File]:
    tables = list(filter(_is_named_so, files))
    # Other TSV files are read only for want of anything else, so that the error names them.
    return list(filter(_starts_well, tables)) or ([] if any(map(is_image, files)) else tables)


def read_bottom_up(files: Sequence[File]) -> Regions:
    """The files' store. They are read once, a line at a time."""
    return cached_regions(["bottom-up", *(file.stamp for file in files)], lambda: _records(files))


def _rows(file: File) -> Iterator[tuple[str, list[bytes]]]:
    empty = True
    for number, line in enumerate(file.lines(), 1):
        cells = [
            cell.strip().strip(b'"') for cell in line.removeprefix(codecs.BOM_UTF8).split(b"\t")
        ]
        while cells and not cells[-1]:
            cells.pop()
        # Only a title, above all the images, may be a line with one field.
        if len(cells) > empty and cells[0].lower() != b"image_id":
            empty = False
            yield f"{file}, line {number}", cells
    if empty:
        raise InputError(f"{file} holds no images.")


def _records(files: Sequence[File]) -> Iterator[Record]:
    seen: dict[str, int] = {}
    width = None
    with progress_bar("Storing region features", None) as show:
        for place, cells in (row for file in files for row in _rows(file)):
            record = _parse(place, cells)
            width = width or record.features.shape[1]
            if record.features.shape[1] != width:
                raise InputError(
                    f"{place}: the features are {record.features.shape[1]} wide, but earlier "
                    f"ones are {width}. Is the line cut short, or num_boxes wrong?"
                )
            # A download beside its unpacked copy repeats every image.
            if record.key not in seen:
                seen[record.key] = hash(record.identity)
                show(len(seen), "images")
                yield record
            elif seen[record.key] != hash(record.identity):
                raise InputError(f"{place}: image {record.key} came before with other features.")


def _floats(place: str, name: str, cell: bytes) -> NDArray[np.float32]:
    # Python 3 ports of the extraction script write b'...' around the text.
    text = cell[2:-1] if cell.startswith(b"b'") else cell
    try:
        values = np.frombuffer(base64.b64decode(text, validate=True), "<f4")
    except (binascii.Error, ValueError):
        raise InputError(f"{place}: {name} is cut short, or is not base64 of float32.") from None
    if not np.isfinite(values).all():
        raise InputError(f"{place}: {name} holds NaN or infinity.")
    return values


def _parse(place: str, cells: list[bytes]) -> Record:
    if len(cells) != len(_COLUMNS):
        raise InputError(
            f"{place}: {len(cells)} tab-separated fields, not the {len(_COLUMNS)} of "
            f"{', '.join(_COLUMNS)}."
        )
    for name, cell in zip(_COLUMNS[1:4], cells[1:4], strict=True):
        if not re.fullmatch(rb"0*[1-9]\d{0,8}", cell):
            shown = cell[:20].decode(errors="replace")
            raise InputError(f"{place}: {name} must be a positive integer, not {shown!r}.")
    width, height, count = map(int, cells[1:4])
    boxes, features = _floats(place, "boxes", cells[4]), _floats(place, "features", cells[5])
    if boxes.size != 4 * count:
        raise InputError(
            f"{place}: boxes has {boxes.size} numbers, not 4 for each of {count} boxes."
        )
    if not features.size or features.size % count:
        raise InputError(
            f"{place}: features has {features.size} numbers, which {count} boxes cannot share. "
            "Is the line cut short?"
        )
    fractions: NDArray[Any] = boxes.reshape(count, 4) / np.array([width, height] * 2, np.float32)
    key = image_key(cells[0].decode(errors="replace"))
    return Record(key, features.reshape(count, -1), fractions, features.tobytes())
