"""Result types that can be the arguments and results of a serialised `jax.export`."""

import dataclasses
import json
from collections.abc import Callable
from typing import TypeVar

from jax import export

T = TypeVar("T", bound=type)


def serializable(name: str) -> Callable[[T], T]:
    """Register a named tuple, or a dataclass that is a pytree and whose static fields are numbers.

    Users' files hold `name`, so it must stay the same when the class moves.
    """

    def register(kind: T) -> T:
        if dataclasses.is_dataclass(kind):
            export.register_pytree_node_serialization(
                kind,
                serialized_name=name,
                serialize_auxdata=lambda static: json.dumps(static, default=float).encode(),
                deserialize_auxdata=lambda data: tuple(json.loads(bytes(data))),
            )
        else:
            export.register_namedtuple_serialization(kind, serialized_name=name)
        return kind

    return register
