"""Keeping several processes in step. With one, nothing here touches a device."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from cvljax._io.errors import InputError

T = TypeVar("T")


def _number() -> int:
    """The number that this process was started with.

    On TPUs `jax.process_index()` follows the wiring instead. It still decides which rows of a
    batch a process reads, since it goes with the order of the devices.
    """
    if jax.process_count() == 1 or not jax.distributed.is_initialized():
        return jax.process_index()
    # JAX has no public name for it.
    from jax._src.distributed import global_state

    return global_state.process_id


def is_first() -> bool:
    """Whether this is the process that reads and writes the run folder."""
    return _number() == 0


def gather(value: T) -> list[T]:
    """Each process's JSON value, in the order of their numbers."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps([_number(), value]).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Each width costs a compilation.
    padded = np.frombuffer(text.ljust(16 ** -(-longest.bit_length() // 4)), np.uint8)
    found = dict(json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded))
    return [found[number] for number in sorted(found)]


def together(action: Callable[[], T]) -> T:
    """Act in every process. If one fails, all do, or the others would wait for it for ever."""
    try:
        result = action()
    except Exception as error:
        gather((isinstance(error, InputError | OSError), str(error)))
        raise
    for index, failure in enumerate(gather(list[Any]())):
        if failure:
            kind = InputError if failure[0] else RuntimeError
            raise kind(f"Process {index} failed. {failure[1]}")
    return result


def on_first(action: Callable[[], T]) -> T:
    """Act in the first process alone, and give its JSON result to all."""
    found: Any = gather(together(lambda: action() if is_first() else None))[0]
    return found  # type: ignore[no-any-return]


def from_first(arrays: T) -> T:
    """The first process's NumPy arrays. The others give any of the same shapes."""
    if jax.process_count() > 1:
        arrays = multihost_utils.broadcast_one_to_all(arrays, is_source=is_first())
    return arrays


def require_same(**values: Any) -> None:
    first, *others = gather(values)
    for index, other in enumerate(others, 1):
        if names := [name for name in first if other.get(name) != first[name]]:
            raise InputError(f"Processes 0 and {index} differ in their {', '.join(names)}.")


def own_copy(tree: T) -> T:
    """Replicated arrays on one device of this process, which can then use them alone."""
    local: T = jax.tree.map(lambda x: x.addressable_data(0), tree)
    return local
