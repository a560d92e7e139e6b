"""An audit's inputs, and which of their examples are equal."""

import hashlib
import pickle
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from cvljax._core.arrays import batch_size, take_rows
from cvljax._io.errors import InputError

Rows = NDArray[np.int64]


class Input(NamedTuple):
    """One modality of all the examples."""

    values: Any
    """A list with an item per example, or a pytree of arrays with a row per example."""
    listed: bool
    digests: list[bytes]
    codes: Rows
    """Equal for equal examples, and counted from zero."""

    def take(self, rows: Rows) -> Any:
        return [self.values[row] for row in rows] if self.listed else take_rows(self.values, rows)


def as_codes(items: Iterable[Hashable]) -> Rows:
    known: dict[Hashable, int] = {}
    return np.array([known.setdefault(item, len(known)) for item in items], np.int64)


def as_list(column: Any, name: str, size: int) -> list[Any]:
    """One Python value per example, from a list, an array or a data frame's column."""
    items = column.tolist() if hasattr(column, "tolist") else list(column)
    if isinstance(column, str) or len(items) != size:
        raise InputError(f"There are {size} inputs and {len(items)} {name}; both must be equal.")
    return items


def _content(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    if isinstance(item, Path) and item.is_file():
        # Saved answers must not outlive a change to the file.
        status = item.stat()
        return _content(f"{item.resolve()} {status.st_size} {status.st_mtime_ns}")
    if hasattr(item, "__array__") or hasattr(item, "__array_interface__"):
        array = np.asarray(item)
        if array.dtype != object:
            return f"{array.dtype} {array.shape}".encode() + array.tobytes()
        return b"".join(map(_digest, array.flat))
    return pickle.dumps(item, protocol=5)


def _digest(item: Any) -> bytes:
    return hashlib.sha256(_content(item)).digest()


def _may_be_pytree(entry: Any) -> bool:
    return not isinstance(entry, list | tuple) or all(
        getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(entry)
    )


def _read(name: str, entry: Any, listed: bool) -> Input:
    if listed:
        values = list(entry)
        # Questions often share one picture, which is then read once.
        known = {key: _digest(item) for key, item in {id(x): x for x in values}.items()}
        digests = [known[id(item)] for item in values]
    else:
        values = jax.tree.map(np.asarray, entry)
        leaves, size = jax.tree.leaves(values), batch_size(values, f"inputs[{name!r}]")
        digests = [b"".join(_digest(leaf[row]) for leaf in leaves) for row in range(size)]
    return Input(values, listed, digests, as_codes(digests))


def read_inputs(inputs: Mapping[str, Any], size: int | None = None) -> dict[str, Input]:
    """`size` is the number of examples, if something else tells it."""
    if not isinstance(inputs, Mapping) or not inputs:
        raise InputError("inputs must be a dictionary with one entry per modality.")
    # A list of arrays is one picture per example, or else a pytree such as [tokens, mask].
    unsure = [n for n, x in inputs.items() if isinstance(x, list | tuple) and _may_be_pytree(x)]
    read = {n: _read(n, x, not _may_be_pytree(x)) for n, x in inputs.items() if n not in unsure}
    size = next((len(each.codes) for each in read.values()), size)
    read |= {name: _read(name, inputs[name], len(inputs[name]) == size) for name in unsure}
    sizes = {name: len(read[name].codes) for name in inputs}
    if len(set(sizes.values())) > 1 or min(sizes.values()) < 2:
        raise InputError(f"inputs must have equally many examples, at least 2, but have {sizes}.")
    return {name: read[name] for name in inputs}
