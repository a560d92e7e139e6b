"""A process's peak memory, on Linux."""

import multiprocessing
import re
import threading
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def watch_memory() -> Callable[[], float]:
    """Gives the peak MB of private memory so far. The system can drop mapped pages at will."""
    peaks = [0.0]

    def watch() -> None:
        while found := re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text()):
            peaks[0] = max(peaks[0], int(found[1]) / 1024)
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    return lambda: peaks[0]


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
