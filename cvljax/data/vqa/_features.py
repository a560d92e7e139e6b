"""Region features, such as those of Anderson et al. (2018): as TSV, or as one .npz per image."""

import base64
import binascii
import codecs
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar
from cvljax.data._archives import FORMAT_ERRORS
from cvljax.data._files import File
from cvljax.data._reading import Reading
from cvljax.data.features import read_array
from cvljax.data.images import Record, Regions, cached_regions, image_key
from cvljax.data.vqa._table import is_question_table

_BOTTOM_UP = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_LXMERT = (
    *("image_id", "image_h", "image_w", "objects_id", "objects_conf", "attrs_id", "attrs_conf"),
    *("num_boxes", "boxes", "features"),
)
# A header, or an id and two sizes before a count or some base64.
_START = re.compile(rb"""(?i)(\t[ "]*\d+[ "]*){2}\t([ "]*\d+[ "]*\t|[b'"]*[\w+/=]{12})|num_boxes""")
_MATRIX = ("x", "features", "feat")


def _holder(file: File) -> File | None:
    """The .npz file that this is, or that it is the matrix of."""
    if file.path.suffix.lower() == ".npz":
        return File(file.path) if file.name.removesuffix(".npy") in _MATRIX else None
    return file if file.name.endswith(".npz") else None


def find_features(reading: Reading, *, lenient: bool = False) -> list[File]:
    """The files of region features.

    With `lenient` and none of those, any other TSV is taken, so that the error names its line.
    """
    # The official release cuts its larger files into NAME.tsv.0, NAME.tsv.1 and so on.
    tables = [file for file in reading.files if re.search(r"\.tsv(\.\d+)?$", file.name)]
    tables = [file for file in tables if not is_question_table(file, reading)]
    if sound := [file for file in tables if _START.search(file.start(4096))]:
        return sound
    holders = set(filter(None, map(_holder, reading.files)))
    arrays = [file for file in reading.files if file in holders or File(file.path) in holders]
    return arrays or list(filter(reading.is_open, tables)) * lenient


def read_features(files: Sequence[File], reading: Reading) -> Regions:
    """The files' store. They are read once, an image at a time."""
    holders = {_holder(file): "/".join(reading.path_of(file)) for file in files}
    named = {file: re.split(r"(?i)\.npz", path)[0] for file, path in holders.items() if file}
    if named:
        stamps = [f"{name} {file.stamp}" for file, name in named.items()]
        records = ((str(file), _from_arrays(file, name)) for file, name in named.items())
    else:
        stamps = [file.stamp for file in files]
        records = ((place, _parse(place, cells)) for file in files for place, cells in _rows(file))
    return cached_regions(["bottom-up", *stamps], lambda: _distinct(records))


def as_record(name: str, features: NDArray[Any], boxes: NDArray[Any]) -> Record:
    key = name.strip() if re.search(r"[/\\]", name) else image_key(name)
    return Record(key, features, boxes, features.tobytes(), image_key(name))


def _rows(file: File) -> Iterator[tuple[str, list[bytes]]]:
    empty = True
    for number, line in enumerate(file.lines(), 1):
        cells = [
            cell.strip().strip(b'"') for cell in line.removeprefix(codecs.BOM_UTF8).split(b"\t")
        ]
        while cells and not cells[-1]:
            cells.pop()
        # Only a title, above all the images, may be a line with one field.
        if len(cells) > empty and cells[0].lower() not in (b"image_id", b"img_id"):
            empty = False
            yield f"{file}, line {number}", cells
    if empty:
        raise InputError(f"{file} holds no images.")


def _distinct(records: Iterator[tuple[str, Record]]) -> Iterator[Record]:
    seen: dict[str, int] = {}
    width = None
    with progress_bar("Storing region features", None) as show:
        for place, record in records:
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
    columns = _LXMERT if len(cells) == len(_LXMERT) else _BOTTOM_UP
    if len(cells) != len(columns):
        raise InputError(
            f"{place}: {len(cells)} tab-separated fields, not the {len(columns)} of "
            f"{', '.join(columns)}, or the {len(_LXMERT)} of LXMERT's."
        )
    named, sizes = dict(zip(columns, cells, strict=True)), ("image_w", "image_h", "num_boxes")
    for name in sizes:
        if not re.fullmatch(rb"0*[1-9]\d{0,8}", named[name]):
            shown = named[name][:20].decode(errors="replace")
            raise InputError(f"{place}: {name} must be a positive integer, not {shown!r}.")
    width, height, count = (int(named[name]) for name in sizes)
    boxes, features = (_floats(place, name, named[name]) for name in ("boxes", "features"))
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
    return as_record(cells[0].decode(errors="replace"), features.reshape(count, -1), fractions)


def _numbers(file: File, what: object) -> NDArray[np.float32]:
    if (values := read_array(file)).dtype.kind not in "fiu" or not values.size:
        raise InputError(f"{what} holds {values.dtype} of shape {values.shape}, not numbers.")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{what} holds NaN or infinity.")
    return values


def _from_arrays(file: File, name: str) -> Record:
    try:
        archive = zipfile.ZipFile(io.BytesIO(file.read()))
    except FORMAT_ERRORS as error:
        raise InputError(f"{file} is cut short or is not a .npz file: {error}.") from None

    def array(*names: str) -> NDArray[np.float32] | None:
        member = next((f"{n}.npy" for n in names if f"{n}.npy" in archive.namelist()), None)
        return None if member is None else _numbers(File(file.path, member, archive), file)

    features, boxes = array(*_MATRIX), array("bbox", "boxes")
    if features is None or boxes is None or features.ndim != 2 or boxes.shape[1:] != (4,):
        raise InputError(f"{file} must hold a matrix x, and bbox of shape (regions, 4).")
    if len(boxes) not in features.shape:
        raise InputError(f"{file}: x has shape {features.shape}, but there are {len(boxes)} boxes.")
    # MCAN's files have a column for each region, and most others a row.
    features = np.ascontiguousarray(features if len(features) == len(boxes) else features.T)
    width, height = array("image_w"), array("image_h")
    if width is None or height is None:
        # The boxes are only drawn, and together they cover nearly all of the image.
        size = np.maximum(boxes[:, 2:].max(axis=0), 1)
    elif (size := np.append(width, height)).shape != (2,) or size.min() <= 0:
        raise InputError(f"{file}: image_w and image_h must each be one positive number.")
    return as_record(name, features, boxes / np.tile(size, 2))


def read_feature_file(
    path: Path, width: int
) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
    """One image's features from a .npy or .npz file, and its boxes if that has them."""
    boxes = None
    if path.suffix.lower() == ".npz":
        _, features, boxes, *_ = _from_arrays(File(path), "")
    else:
        features = _numbers(File(path), path)
    if features.shape[1:] != (width,):
        raise InputError(
            f"{path} holds features of shape {features.shape}, but the run needs numbers of shape "
            f"(regions, {width})."
        )
    return features, boxes
