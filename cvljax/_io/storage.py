"""Writing files so that a crash leaves the old state or the new one."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from cvljax._io.errors import InputError

Location = str | os.PathLike[str]


def cache_folder() -> Path:
    if chosen := os.environ.get("CVLJAX_CACHE"):
        return Path(chosen)
    # Imported late, so that `make gpu-check` can do without it.
    import platformdirs

    return Path(platformdirs.user_cache_dir("cvljax"))


def is_out_of_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cause_of(error: OSError) -> str:
    """Why a write failed, for a message."""
    cause = error.strerror or str(error)
    return f"the disk is full ({cause})" if error.errno in (errno.ENOSPC, errno.EDQUOT) else cause


def sync(path: Path) -> None:
    """Without this, a power cut can leave a renamed file empty."""
    if path.is_file() or (path.is_dir() and os.name == "posix"):
        handle = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        # Some network file systems refuse this for a folder.
        with contextlib.ExitStack() as stack, contextlib.suppress(*[OSError] * path.is_dir()):
            stack.callback(os.close, handle)
            os.fsync(handle)


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        # A file's name need not be Unicode.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _scratch(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


@contextlib.contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Yield a path beside `folder`. Whatever is still there at the end is removed."""
    scratch = _scratch(folder)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch / folder.name
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a path at which to make a folder, which becomes `folder` once it is whole.

    One process at a time may do this. It clears up after one that was killed.
    """
    with scratch_for(folder) as partial:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        partial.rename(folder)
        sync(folder.parent)


def discard(folder: Path) -> None:
    """Remove a folder, of which no part is ever left under its name."""
    shutil.rmtree(_scratch(folder), ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(_scratch(folder)))


def clear_leftovers(parent: Path) -> None:
    """Remove what a killed process was staging or discarding."""
    for path in parent.glob(".*.partial"):
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with the process. If it is taken, raise `refusal`, or else wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=refusal is None)
    except filelock.Timeout:
        raise InputError(refusal) from None
    try:
        yield
    finally:
        lock.release()
