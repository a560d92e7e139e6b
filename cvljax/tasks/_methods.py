"""A task's methods, as a table."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

T = TypeVar("T", covariant=True)


@dataclasses.dataclass(frozen=True)
class Method(Generic[T]):
    """One row of the table.

    Attributes:
        help: Its line in `--help`.
        make: From the task to what the method trains with, such as an objective or an estimator.
        settings: Those that it reads, of the settings that only some methods do.
        partners: Whether it pairs each example with others of the batch.
    """

    help: str
    make: Callable[[Any], T]
    settings: tuple[str, ...] = ()
    partners: bool = False


def list_methods(
    table: Mapping[str, Method[Any]],
) -> tuple[tuple[str, ...], Mapping[str, str], Mapping[str, tuple[str, ...]]]:
    """`Task.methods`, `Task.method_help` and `Task.method_settings`."""
    return (
        tuple(table),
        {name: method.help for name, method in table.items()},
        {name: method.settings for name, method in table.items()},
    )
