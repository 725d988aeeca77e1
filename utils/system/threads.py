"""The one thread pool. NumPy lets go of the interpreter lock inside large array operations."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils.errors import expect_count
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.utils.system.scratch import keep_freed_memory

# The limits here are round figures.
# Each thread holds a few tens of MB, and memory bandwidth runs out at about this many.
MAX_DEFAULT_THREADS = 4
# Smaller tasks are mostly Python, so threads would only fight over the interpreter lock.
MIN_THREADED_BYTES, MIN_THREADED_MACS = 1 << 18, 1 << 26

AHEAD = 4  # Results that may wait for each thread: more keep threads busy, fewer save memory.

T = TypeVar("T")
R = TypeVar("R")
_LIMIT: ContextVar[int | None] = ContextVar("threads", default=None)


@dataclass(frozen=True, slots=True)
class Task:
    """Work that reads about `nbytes` and may run beside any other task."""

    nbytes: int
    run: Callable[[], None]


@contextmanager
def thread_limit(threads: int | None, uses_blas: bool = False) -> Iterator[None]:
    """Inside this block our pools and LiteRT each take at most `threads`.

    NumPy's BLAS takes one, since it rounds differently for each count. `matmul` makes up for that.
    """
    expect_count("threads", threads)
    with ExitStack() as stack:
        stack.callback(_LIMIT.reset, _LIMIT.set(threads or _LIMIT.get()))
        if threads or uses_blas:
            from threadpoolctl import threadpool_limits  # It takes a while to find the libraries.

            stack.enter_context(threadpool_limits(1))
        yield


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _LIMIT.get() or min(cores or 1, MAX_DEFAULT_THREADS)


def _tune_numpy() -> None:
    np.setbufsize(512)  # For this thread. Broadcasts along longer rows then skip a copy.


def in_order(
    work: Callable[[T], R], items: Iterable[T], ahead: int = AHEAD, threads: int | None = None
) -> Generator[R, None, None]:
    """The results of `work`, computed on a pool while at most `ahead` for each thread wait to be
    taken. The first error cancels the work that has not begun."""
    threads = threads or thread_count()
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=_tune_numpy)
    try:
        for item in items:
            waiting.append(pool.submit(copy_context().run, work, item))
            if len(waiting) > ahead * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_tasks(tasks: Sequence[Task], label: str) -> None:
    large = [task for task in tasks if task.nbytes >= MIN_THREADED_BYTES]
    small = [task for task in tasks if task.nbytes < MIN_THREADED_BYTES]
    keep_freed_memory()

    def run(task: Task) -> int:
        task.run()
        return task.nbytes

    total, pooled = sum(t.nbytes for t in tasks), in_order(run, large, len(large))
    with Progress(label, total) as progress, closing(pooled):
        for nbytes in itertools.chain(map(run, small), pooled):
            progress.advance(nbytes)


def matmul(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    """a @ b for stacks of matrices. Large ones go to the pool, in parts fixed by the shapes."""
    if a.size * b.shape[-1] < MIN_THREADED_MACS:
        return a @ b
    result = np.empty((*a.shape[:-1], b.shape[-1]), np.float32)
    step = -(-a.shape[-2] // MAX_DEFAULT_THREADS)
    parts = (np.s_[..., at : at + step, :] for at in range(0, a.shape[-2], step))
    deque(in_order(lambda part: np.matmul(a[part], b, out=result[part]), parts), 0)
    return result


def read_ahead(items: Iterator[T], spare_cores: int) -> Iterator[T]:
    """The items, each made on another thread while the one before it is in use. Making them leaves
    `spare_cores` to that use."""
    if (threads := thread_count()) == 1:
        yield from items
        return

    def take(count: int) -> list[T]:
        _LIMIT.set(threads - spare_cores)  # In the pool's own copy of the context.
        return list(itertools.islice(items, count))

    with closing(in_order(take, itertools.repeat(1), ahead=1, threads=1)) as steps:
        yield from (made[0] for made in itertools.takewhile(bool, steps))
