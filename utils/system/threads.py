"""The one thread pool. NumPy lets go of the interpreter lock inside large array operations."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.scratch import keep_freed_memory

# Each thread holds a few tens of MB, and memory bandwidth runs out at about this many.
MAX_DEFAULT_THREADS = 4
# Smaller tasks are mostly Python, so threads would only fight over the interpreter lock.
MIN_THREADED_BYTES = 1 << 18

AHEAD = 4  # Results that may wait for each thread: more keep threads busy, fewer save memory.

T = TypeVar("T")
R = TypeVar("R")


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


def in_order(
    work: Callable[[T], R], items: Iterable[T], threads: int | None, ahead: int = AHEAD
) -> Generator[R, None, None]:
    """The results of `work`, computed on a pool while at most `ahead` for each thread wait to be
    taken. The first error cancels the work that has not begun."""
    threads = threads or default_threads()
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=_tune_numpy)
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_tasks(tasks: Sequence[Task], label: str, threads: int | None = None) -> None:
    large = [task for task in tasks if task.nbytes >= MIN_THREADED_BYTES]
    small = [task for task in tasks if task.nbytes < MIN_THREADED_BYTES]
    keep_freed_memory()

    def run(task: Task) -> int:
        task.run()
        return task.nbytes

    total, pooled = sum(t.nbytes for t in tasks), in_order(run, large, threads, len(large))
    with Progress(label, total, "B") as progress, closing(pooled):
        for nbytes in itertools.chain(map(run, small), pooled):
            progress.advance(nbytes)


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The items, each made on another thread while the one before it is in use."""
    steps = in_order(lambda n: list(itertools.islice(items, n)), itertools.repeat(1), 1, ahead=1)
    with closing(steps):
        yield from (made[0] for made in itertools.takewhile(bool, steps))
