"""Independent jobs in processes of their own. Small models leave most of a GPU idle."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")


def each_result(jobs: Mapping[str, Callable[[], T]], workers: int) -> Iterator[tuple[str, T]]:
    """Each job's name and result, as they finish."""
    if workers == 1:
        yield from ((name, job()) for name, job in jobs.items())
        return
    # By default the first process would take most of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        names = {pool.submit(job): name for name, job in jobs.items()}
        for future in futures.as_completed(names):
            yield names[future], future.result()
