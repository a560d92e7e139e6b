"""Finding and opening users' files: at any depth, plain, compressed or inside an archive."""

import bz2
import contextlib
import dataclasses
import gzip
import hashlib
import io
import json
import lzma
import mmap
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from cvljax._io.errors import InputError
from cvljax.data import _limits
from cvljax.data._archives import FORMAT_ERRORS, is_tar, unpack
from cvljax.data._cache import cached

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_READ_ERRORS = (OSError, *FORMAT_ERRORS)
_CHUNK = 2**24
ARCHIVE = re.compile(r"(?i)\.(zip|tgz|tar(\.\w+)?)$")


@dataclasses.dataclass(frozen=True)
class File:
    path: Path
    member: str | None = None
    """The file's name inside the archive at `path`."""
    archive: zipfile.ZipFile | Path | None = dataclasses.field(default=None, compare=False)
    """The zip, if it is kept open, or the folder that a tar is unpacked in."""

    def __str__(self) -> str:
        return f"{self.path}" if self.member is None else f"{self.member} in {self.path}"

    @property
    def name(self) -> str:
        """In lower case, without folders or a compressor's suffix."""
        name = self.path.name if self.member is None else self.member.rpartition("/")[2]
        return re.sub(r"\.(gz|bz2|xz)$", "", name.lower())

    @property
    def stamp(self) -> str:
        """Changes when the file does, without reading it."""
        status = self.path.stat()
        times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        return f"{self.path.resolve()} {self.member} {status.st_size} {times}"

    def _failure(self, error: Exception) -> InputError:
        cause = "it is cut short" if isinstance(error, EOFError) else error
        return InputError(f"{self} cannot be read: {getattr(error, 'strerror', None) or cause}.")

    def _zip(self) -> contextlib.AbstractContextManager[zipfile.ZipFile | None]:
        if self.member is not None and self.archive is None:
            return zipfile.ZipFile(self.path)
        return contextlib.nullcontext(None if isinstance(self.archive, Path) else self.archive)

    def _sizes(self) -> tuple[int, int]:
        """The bytes on the disk, and those once it is out of any zip."""
        with self._zip() as archive:
            if archive is not None:
                entry = archive.getinfo(self.member or "")
                return entry.compress_size, entry.file_size
        size = self._location().stat().st_size
        return size, size

    def _location(self) -> Path:
        return self.archive / (self.member or "") if isinstance(self.archive, Path) else self.path

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            # A member that is open outlives its zip's closing.
            with self._zip() as zipped:
                raw: Any = zipped.open(self.member or "") if zipped else self._location().open("rb")
            with raw:
                # Go by content: browsers unpack a download and keep its suffix.
                start = raw.peek(8)
                found = [f for magic, f in _DECOMPRESSORS.items() if start.startswith(magic)]
                yield found[0](raw) if found else raw
        except InputError:
            raise
        except _READ_ERRORS as error:
            raise self._failure(error) from None

    def _chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        total, most = 0, _limits.most_unpacked(self._sizes()[0])
        while chunk := stream.read(_CHUNK):
            _limits.require_within(total := total + len(chunk), most, "bytes once unpacked", self)
            yield chunk

    def start(self, size: int) -> bytes:
        with self._open() as stream:
            return stream.read(size)

    def read(self, *, limit: int = _limits.BINARY_BYTES) -> bytes:
        with self._open() as stream, io.BytesIO() as content:
            _limits.require_within(self._sizes()[1], limit, "bytes", self)
            for chunk in self._chunks(stream):
                _limits.require_within(content.tell() + len(chunk), limit, "bytes", self)
                content.write(chunk)
            return content.getvalue()

    def mapped(self) -> bytes | mmap.mmap:
        """As `read`, but a plain file takes no memory of the process's own."""
        with self._open() as stream:
            if isinstance(stream, io.BufferedReader) and self._sizes()[1]:
                return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return self.read()

    def lines(self) -> Iterator[bytes]:
        """One at a time, whichever way they end."""
        with self._open() as stream:
            # Latin-1 turns each byte into one character, and back.
            text, number = io.TextIOWrapper(stream, "latin-1"), 0
            total, most = 0, _limits.most_unpacked(self._sizes()[0])
            while line := text.readline(_limits.LINE_BYTES + 1):
                number, total = number + 1, total + len(line)
                if len(line) > _limits.LINE_BYTES or total > most:
                    _limits.require_within(total, most, "bytes once unpacked", self)
                    place = f"{self}, line {number},"
                    _limits.require_within(len(line), _limits.LINE_BYTES, "bytes", place)
                yield line.encode("latin-1")

    def text(self) -> str:
        content = self.read(limit=_limits.TEXT_BYTES)
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            hint = ' In Excel, that is "CSV UTF-8".' * self.name.endswith(".csv")
            raise InputError(
                f"{self}, line {line}: not UTF-8 text. Save it as UTF-8.{hint}"
            ) from None

    def placed_lines(self) -> Iterator[tuple[str, str]]:
        """Each line of text that is not blank, after its place for messages."""
        for number, line in enumerate(split_lines(self.text()), 1):
            if line.strip():
                yield f"{self}, line {number}", line

    def digest(self) -> str:
        with self._open() as stream:
            digest = hashlib.sha256()
            for chunk in self._chunks(stream):
                digest.update(chunk)
            return digest.hexdigest()


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this leaves Unicode's rarer separators inside their line."""
    return re.split(r"\r\n|\r|\n", text)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, children, names in os.walk(root, followlinks=True):
        # Links are followed, so a loop of them must end.
        if (real := Path(folder).resolve()) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not _hidden(child))
        paths = (Path(folder, name) for name in sorted(names) if not _hidden(name))
        # Reading a pipe would wait for ever.
        yield from (path for path in paths if not path.is_fifo())


def _unpacked(path: Path) -> list[File]:
    """A tar can only be read from its start, so its files are read from a copy in the cache."""

    def sizes(folder: Path) -> dict[str, int]:
        return {each.relative_to(folder).as_posix(): each.stat().st_size for each in _walk(folder)}

    def write(folder: Path) -> None:
        folder.mkdir()
        unpack(path, folder / "files")
        (folder / "index.json").write_text(json.dumps(sizes(folder / "files")))

    def read(folder: Path) -> list[File]:
        if (found := sizes(folder / "files")) != json.loads((folder / "index.json").read_bytes()):
            raise ValueError("Some of the copy has been removed.")
        return [File(path, name, folder / "files") for name in sorted(found)]

    return cached("unpacked", [File(path).stamp], write, read)


@contextlib.contextmanager
def find_files(root: Path) -> Iterator[list[File]]:
    """Every file in a folder or an archive. Zips stay open until the context ends."""
    if not root.exists():
        raise InputError(f"{root} does not exist.")
    files = []
    with contextlib.ExitStack() as stack:
        for path in _walk(root) if root.is_dir() else [root]:
            if is_tar(path):
                files += _unpacked(path)
                continue
            if path.suffix.lower() not in (".zip", ".npz"):
                files.append(File(path))
                continue
            try:
                archive = stack.enter_context(zipfile.ZipFile(path))
            except _READ_ERRORS as error:
                raise InputError(f"{path} is cut short or is not a zip: {error}.") from None
            # There may be one .npz for each image, which is more than a process can keep open.
            if is_arrays := path.suffix.lower() == ".npz":
                archive.close()
            files += [
                File(path, name, None if is_arrays else archive)
                for name in sorted(archive.namelist())
                if not name.endswith("/") and not any(map(_hidden, name.split("/")))
            ]
        yield files


def rivals(files: Sequence[File], role: str) -> InputError:
    listed = "".join(f"\n  {file}" for file in files[:6])
    return InputError(f"Different files could be {role}. Give a folder with one of:{listed}")


def only(files: Sequence[File], role: str) -> File:
    """The one file for `role`. Copies, such as a download beside its unpacked form, are one."""
    if len(files) > 1 and len({file.digest() for file in files}) > 1:
        raise rivals(files, role)
    return files[0]
