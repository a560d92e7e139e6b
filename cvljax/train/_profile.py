"""A profiler's trace of a few steps."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

_STEPS = 10


@contextlib.contextmanager
def tracing(
    folder: Path | None, steps: int, wait: Callable[[], object]
) -> Iterator[Callable[[], None]]:
    """Yield a function to call before each of `steps` steps. The first ones are left out."""
    first, done = min(_STEPS, steps // 2), 0

    def advance() -> None:
        nonlocal done
        if folder is not None and done in (first, first + _STEPS):
            wait()
            stack.close()
            if done == first:
                stack.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
                stack.callback(wait)
        done += 1

    with contextlib.ExitStack() as stack:
        yield advance
