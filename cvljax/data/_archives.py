"""Unpacking a zip or a tar, with nothing written outside the target."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from cvljax._io.errors import InputError
from cvljax.data import _limits

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# zipfile raises RuntimeError for a password, and its subclass for an unknown method.
FORMAT_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, ValueError)

_Members = Iterator[tuple[str, int, IO[bytes] | None]]


def is_tar(path: Path) -> bool:
    return path.name.lower().endswith(TARS)


def _tar_members(path: Path) -> _Members:
    with tarfile.open(path) as archive:
        for member in archive:
            if not member.isdir():
                yield (
                    member.name,
                    member.size,
                    archive.extractfile(member) if member.isreg() else None,
                )
        # A compressor checks its sum only at the very end.
        while archive.fileobj.read(2**20):
            pass


def _zip_members(path: Path) -> _Members:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, member.file_size, archive.open(member)


def unpack(path: Path, folder: Path) -> None:
    """Write the archive's plain files under the new `folder`. Links and devices are refused."""
    folder.mkdir()
    total, most = 0, _limits.most_unpacked(path.stat().st_size)
    try:
        members = _tar_members(path) if is_tar(path) else _zip_members(path)
        for count, (name, size, stream) in enumerate(members, 1):
            # Windows' rules are the wider ones: they take both slashes, and drives.
            inner = PureWindowsPath(name)
            if inner.anchor or ".." in inner.parts or not inner.parts:
                raise InputError(f"{path} holds {name!r}, which would be outside its folder.")
            if stream is None:
                raise InputError(f"{path} holds {name!r}, which is a link or a device.")
            _limits.require_within(total := total + size, most, "bytes once unpacked", path)
            _limits.require_within(count, _limits.ARCHIVE_FILES, "files", path)
            target = folder.joinpath(*inner.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with stream, target.open("wb") as file:
                shutil.copyfileobj(stream, file)
    except InputError:
        raise
    except (*FORMAT_ERRORS, tarfile.TarError, OSError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the archive's.
            raise
        raise InputError(f"{path} is cut short or is not an archive: {error}") from None
