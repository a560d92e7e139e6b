"""Folders in the user's cache, each named for the state of its sources."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from cvljax._io.storage import cache_folder, cause_of, discard, is_out_of_room, locked, staged

T = TypeVar("T")

_VERSION = 2


def cached(
    kind: str, stamps: Sequence[str], write: Callable[[Path], None], read: Callable[[Path], T]
) -> T:
    """`read` the folder for these stamps, after `write` has made it if it is missing or damaged."""
    name = hashlib.sha256(json.dumps([_VERSION, *stamps]).encode()).hexdigest()[:32]
    folder = cache_folder() / kind / name

    def existing() -> list[T]:
        try:
            return [read(folder)]
        except (OSError, ValueError, KeyError, TypeError):
            return []

    if found := existing():
        return found[0]
    try:
        with locked(folder.with_suffix(".lock")):
            # Another process may have written it while this one waited.
            if found := existing():
                return found[0]
            discard(folder)
            with staged(folder) as partial:
                write(partial)
    except OSError as error:
        if not is_out_of_room(error):
            raise
        raise OSError(
            f"The cache {cache_folder()} cannot be written: {cause_of(error)}. Make room, or name "
            "another folder in CVLJAX_CACHE."
        ) from None
    return read(folder)
