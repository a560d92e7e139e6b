"""TFRecord files, which tensorflow-datasets cannot read without TensorFlow.

Each record is its length, the length's checksum, its bytes, and their checksum.
"""

import array
import bisect
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path

from cvljax._io.errors import InputError

_HEADER = struct.Struct("<QI")


def _checksum(content: bytes) -> int:
    # Imported late, so that `make gpu-check` can test the other readers without it.
    import google_crc32c

    crc: int = google_crc32c.value(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32


def _starts(path: Path) -> Sequence[int]:
    """Where each record starts, and then the file's end."""
    starts, size = array.array("q", [0]), path.stat().st_size
    with path.open("rb") as file:
        while starts[-1] < size:
            file.seek(starts[-1])
            header = file.read(_HEADER.size).ljust(_HEADER.size)
            length, checksum = _HEADER.unpack(header)
            end = starts[-1] + _HEADER.size + length + 4
            if checksum != _checksum(header[:8]) or end > size:
                raise InputError(f"{path} is cut short or damaged in record {len(starts)}.")
            starts.append(end)
    return starts


class TFRecords:
    """The records of several files, end to end."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self._starts = paths, list(map(_starts, paths))
        self._before = [0, *itertools.accumulate(len(each) - 1 for each in self._starts)]

    def __len__(self) -> int:
        return self._before[-1]

    def __getitem__(self, index: int) -> bytes:
        shard = bisect.bisect_right(self._before, index) - 1
        path, index = self._paths[shard], index - self._before[shard]
        start, stop = self._starts[shard][index : index + 2]
        with path.open("rb") as file:
            file.seek(start + _HEADER.size)
            content, checksum = file.read(stop - start - _HEADER.size - 4), file.read(4)
        if int.from_bytes(checksum, "little") != _checksum(content):
            raise InputError(f"{path} is damaged in record {index + 1}.")
        return content
