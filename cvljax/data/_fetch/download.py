"""Fetching a public data set."""

import hashlib
import http.client
import re
import urllib.error
import urllib.request
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax._io.storage import Location, locked, staged, sync, write_text
from cvljax._io.terminal import progress_bar
from cvljax.data._archives import is_tar, unpack
from cvljax.data._fetch.catalogue import CATALOGUE, Source

_TRIES, _TIMEOUT, _CHUNK = 3, 30, 2**16


class _Failed(Exception):
    """One file could not be had; the others still may."""


def download(name: str, out: Location | None = None, *, mirror: str | None = None) -> Path:
    """Fetch a public data set, check it and unpack it. Repeating the call resumes it.

    Args:
        name: The data set, as `cvljax download --help` lists them.
        out: The folder for it; data/NAME by default. Files that are there already are used.
        mirror: An HTTP address under which the same files are served, by their plain names.

    Returns:
        The folder, ready to be a task's data.

    Raises:
        InputError: Some files could not be had. The message says where to fetch them by hand.
    """
    if name not in CATALOGUE:
        raise InputError(f"There is no data set {name!r}. Choose from {', '.join(CATALOGUE)}.")
    if mirror is not None and not re.match(r"https?://", mirror):
        raise InputError(f"mirror must start with http:// or https://, unlike {mirror!r}.")
    folder, failures = Path(out or Path("data", name)).expanduser(), []
    with locked(folder / ".lock", f"Another process is downloading to {folder}."):
        for source in CATALOGUE[name].sources:
            address = f"{mirror.rstrip('/')}/{source.name}" if mirror else source.address
            try:
                _obtain(source, address, folder)
            except _Failed as error:
                failures.append(f"  {source.address}\n    {error}")
    if failures:
        raise InputError(
            f"Some of {name} could not be downloaded. Repeat the command to resume, or fetch "
            f"these by hand into {folder} and then repeat it:\n" + "\n".join(failures)
        )
    return folder


def _obtain(source: Source, address: str, folder: Path) -> None:
    path = folder / source.name
    is_archive = is_tar(path) or path.suffix == ".zip"
    unpacked = folder / re.sub(r"\.(zip|tar.*|tgz)$", "", source.name)
    if is_archive and unpacked.is_dir():
        return
    # The readers pass over hidden files, so they never meet half of one.
    own = folder / f".part-{source.name}"
    file = path if path.exists() else own
    if file is own:
        _fetch(address, own)
    try:
        _verify(file, source.sha256)
        if is_archive:
            with staged(unpacked) as partial:
                unpack(file, partial)
        elif file is own:
            sync(own)
            own.rename(path)
    except InputError as error:
        own.unlink(missing_ok=True)
        raise _Failed(str(error).replace(str(own), "The download")) from None
    own.unlink(missing_ok=True)
    _version_file(own).unlink(missing_ok=True)


def _verify(file: Path, expected: str | None) -> None:
    if expected is not None:
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
        if found != expected:
            raise InputError(f"{file} has the SHA-256 {found}, not {expected}.")


def _version_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.version")


def _fetch(address: str, path: Path) -> None:
    """Go on after a broken connection, for as long as that gains something."""
    tries, most = _TRIES, 0
    while True:
        try:
            _fetch_rest(address, path)
            return
        except urllib.error.HTTPError as error:
            cause = f"The server answered {error.code}, {error.reason}."
            if error.code == 416 and path.exists():
                if error.headers["Content-Range"] == f"bytes */{path.stat().st_size}":
                    return
                path.unlink()  # It is no start of the server's file.
            elif error.code < 500:
                raise _Failed(cause) from None
        except (OSError, http.client.HTTPException) as error:
            if getattr(error, "filename", None):  # The disk's fault, not the network's.
                raise
            cause = f"{getattr(error, 'reason', None) or error}".rstrip(".") + "."
        size = path.stat().st_size if path.exists() else 0
        tries, most = _TRIES if size > most else tries - 1, max(size, most)
        if not tries:
            raise _Failed(cause)


def _fetch_rest(address: str, path: Path) -> None:
    version, headers = _version_file(path), {"User-Agent": "cvljax"}
    known = version.read_text() if version.exists() else ""
    if have := path.stat().st_size if path.exists() else 0:
        # With If-Range, a file that has changed comes whole.
        headers |= {"Range": f"bytes={have}-", **({"If-Range": known} if known else {})}
    request = urllib.request.Request(address, headers=headers)
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
        if reply.headers.get_content_type() == "text/html":
            raise _Failed("The server sent a web page in place of the file.")
        if reply.status != 206:
            have = 0
        elif not reply.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
            path.unlink(missing_ok=True)
            raise http.client.HTTPException("The server sent another part of the file")
        total = None if reply.length is None else have + reply.length
        title = f"{address.rpartition('/')[2]}, MB"
        with (
            path.open("ab" if have else "wb") as file,
            progress_bar(title, total and -(-total // 10**6)) as show,
        ):
            tag = reply.headers.get("ETag", "W/")
            write_text(version, reply.headers.get("Last-Modified", "") if tag[:2] == "W/" else tag)
            while chunk := reply.read1(_CHUNK):
                have += file.write(chunk)
                show(-(-have // 10**6), "")
    if total is not None and have != total:
        raise http.client.HTTPException(f"The connection ended after {have:,} of {total:,} bytes")
