"""The one thread pool. NumPy lets go of the interpreter lock inside large array operations."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.scratch import keep_freed_memory

# Each thread holds a few tens of MB, and memory bandwidth runs out at about this many.
MAX_DEFAULT_THREADS = 4
# Smaller tasks are mostly Python, so threads would only fight over the interpreter lock.
MIN_THREADED_BYTES = 1 << 18

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Task:
    """Work that reads about `nbytes` and may run beside any other task."""

    nbytes: int
    run: Callable[[], None]


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_DEFAULT_THREADS)


def _tune_numpy() -> None:
    np.setbufsize(512)  # For this thread. Broadcasts along longer rows then skip a copy.


def run_tasks(tasks: Sequence[Task], label: str, threads: int | None = None) -> None:
    """Run every task. The first error cancels those that have not begun."""
    large = [task for task in tasks if task.nbytes >= MIN_THREADED_BYTES]
    small = [task for task in tasks if task.nbytes < MIN_THREADED_BYTES]
    keep_freed_memory()
    with Progress(label, sum(task.nbytes for task in tasks), "B") as progress:
        for task in small:
            task.run()
            progress.advance(task.nbytes)
        pool = ThreadPoolExecutor(threads or default_threads(), initializer=_tune_numpy)
        try:
            for task, future in [(task, pool.submit(task.run)) for task in large]:
                future.result()
                progress.advance(task.nbytes)
        finally:
            pool.shutdown(cancel_futures=True)


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The items, each made on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(list, itertools.islice(items, 1))
        while made := coming.result():
            coming = pool.submit(list, itertools.islice(items, 1))
            yield made[0]
