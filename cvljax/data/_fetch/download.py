"""Fetching a public data set."""

import hashlib
import re
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax._io.storage import Location, locked, staged, sync
from cvljax.data._archives import is_tar, unpack
from cvljax.data._fetch.catalogue import CATALOGUE, Source
from cvljax.data._fetch.transfer import Failed, fetch, version_file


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
            except Failed as error:
                failures.append(f"  {source.address}\n    {error}")
    if failures:
        advice = CATALOGUE[name].advice
        raise InputError(
            f"Some of {name} could not be downloaded. Repeat the command to resume, or fetch "
            f"these by hand into {folder} and then repeat it:\n"
            + "\n".join([*failures, advice]).rstrip()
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
        fetch(address, own)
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
        raise Failed(str(error).replace(str(own), "The download")) from None
    own.unlink(missing_ok=True)
    version_file(own).unlink(missing_ok=True)


def _verify(file: Path, expected: str | None) -> None:
    if expected is not None:
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
        if found != expected:
            raise InputError(f"{file} has the SHA-256 {found}, not {expected}.")
