"""Named arrays in an Orbax folder, whatever the path, the names and the arrays."""

import contextlib
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from cvljax._io.errors import first_line

Arrays = dict[str, Any]
"""Copies on the host, which depend on no device layout and outlive a donated state."""

Packed = dict[str, dict[str, Any]]
"""The name, shape and dtype of each array that is stored as bytes, by its key in the folder."""

# Orbax globs its own path without escaping it, and so skips the merge that makes a folder readable.
# TensorStore takes a backslash for a slash, and older versions parse the path as a URL.
_PLAIN_PATH = re.compile(r"[\w ./+=,()~@-]*", re.ASCII)
_PLAIN_NAME = re.compile(r"\w+(\.\w+)*", re.ASCII)
_PLAIN_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float(16|32|64)")
_UNMERGED = "ocdbt.process_0"


def _is_plain(folder: Path) -> bool:
    return _PLAIN_PATH.fullmatch(folder.as_posix().removeprefix(folder.drive)) is not None


def _as_process_zero() -> contextlib.AbstractContextManager[Any]:
    """Orbax drops NumPy arrays in silence in any other process, which on TPUs the writer can be."""
    if jax.process_index() == 0:
        return contextlib.nullcontext()
    return mock.patch(f"{ocp.multihost.process_index.__module__}.process_index", return_value=0)


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    return "orbax" not in record.getMessage()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Orbax raises one failure, and prints a traceback for each other array that was under way."""
    absl, tasks, hook = logging.getLogger("absl"), logging.getLogger("asyncio"), sys.unraisablehook

    def unless_late(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            hook(event)

    before, absl.disabled = absl.disabled, True
    tasks.addFilter(_is_not_from_orbax)
    sys.unraisablehook = unless_late
    try:
        yield
    finally:
        absl.disabled = before
    # After a failure these two stay, since its echoes come at any later time.
    if sys.unraisablehook is unless_late:
        sys.unraisablehook = hook


@contextlib.contextmanager
def _checkpointer(index: int) -> Iterator[Any]:
    """One that waits for no other process."""
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    with _quiet(), ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        yield checkpointer


def _pack(arrays: Arrays) -> tuple[Arrays, Packed]:
    """Orbax refuses empty arrays and rare dtypes, and reads some names as paths."""
    stored: Arrays = {}
    packed: Packed = {}
    for name, x in arrays.items():
        if x.size and _PLAIN_NAME.fullmatch(name) and _PLAIN_DTYPE.fullmatch(x.dtype.name):
            stored[name] = x
        else:
            key = f"packed-{len(packed)}"
            stored[key] = np.frombuffer(x.tobytes() + b"\0", np.uint8)
            packed[key] = {"name": name, "shape": x.shape, "dtype": x.dtype.name}
    return stored or {"nothing-": np.zeros(1, np.uint8)}, packed


def _unpack(stored: Arrays, packed: Packed) -> Arrays:
    arrays = {key: x for key, x in stored.items() if key not in packed and key != "nothing-"}
    for key, entry in packed.items():
        flat = np.frombuffer(stored[key][:-1].tobytes(), jnp.dtype(entry["dtype"]))
        arrays[entry["name"]] = flat.reshape(entry["shape"])
    return arrays


def _copy(source: Path, target: Path) -> None:
    """Unlike `shutil.copytree`, this keeps a failure's errno and copies no permissions."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        (_copy if path.is_dir() else shutil.copyfile)(path, target / path.name)


@contextlib.contextmanager
def _plain_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="cvljax-") as scratch:
        yield Path(scratch, "arrays").resolve()


def save(folder: Path, arrays: Arrays) -> Packed:
    """Make `folder`. Returns what `restore` needs besides it."""
    (stored, packed), folder = _pack(arrays), folder.resolve()
    with contextlib.nullcontext(folder) if _is_plain(folder) else _plain_path() as target:
        try:
            with _as_process_zero(), _checkpointer(0) as checkpointer:
                checkpointer.save(target, stored)
        except ValueError as error:  # TensorStore's type for any failure.
            if code := re.search(r"os_error_code='(\d+)'", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(target)) from None
            raise OSError(first_line(error)) from None
        if target != folder:
            _copy(target, folder)
    return packed


def restore(folder: Path, packed: Packed) -> Arrays:
    """Nothing in `folder` is changed."""
    folder = folder.resolve()
    # Earlier releases left it so under a path with brackets. The one process's database is whole.
    unmerged = (folder / _UNMERGED).is_dir() and not (folder / "manifest.ocdbt").exists()
    direct = _is_plain(folder) and not unmerged
    with contextlib.nullcontext(folder) if direct else _plain_path() as source:
        if not direct:
            _copy(folder, source)
        if unmerged:
            _copy(folder / _UNMERGED, source)
        with _checkpointer(jax.process_index()) as checkpointer:
            return _unpack(checkpointer.restore(source), packed)
