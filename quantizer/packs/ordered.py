"""Threads for work whose results must be hashed and written in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tflite_quantizer.utils.system.threads import default_threads

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

AHEAD = 4  # Results per thread that may wait for their turn, which bounds memory.


def in_order(
    work: Callable[[Item], Outcome], items: Iterable[Item], threads: int | None
) -> Generator[Outcome, None, None]:
    threads = threads or default_threads()
    waiting: deque[Future[Outcome]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > AHEAD * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
