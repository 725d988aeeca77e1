"""Buffers that each thread reuses. Fresh arrays for every tile would cost page faults."""

import math
import threading
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

MAX_KEPT_BYTES = 1 << 22  # Holds a float32 tile. Larger buffers are not kept, to bound memory.

Scalar = TypeVar("Scalar", bound=np.generic)
_buffers = threading.local()


def scratch(name: str, shape: tuple[int, ...], dtype: type[Scalar]) -> NDArray[Scalar]:
    """An uninitialized array, valid until this thread asks for the same name again."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes > MAX_KEPT_BYTES:
        return np.empty(shape, dtype)
    buffer = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < nbytes:
        memory = np.empty(nbytes + 64, np.uint8)
        buffer = memory[-memory.ctypes.data % 64 :]  # Wide vector stores want whole cache lines.
        setattr(_buffers, name, buffer)
    return np.ndarray(shape, dtype, buffer)


@cache
def keep_freed_memory() -> None:
    """Once glibc has freed a block this large it keeps smaller ones, so that each tile's
    temporaries and each run's outputs reuse the pages of the last ones."""
    np.empty(31 << 20, np.uint8)
