"""Mapped input, whose pages can be handed back, and whose file may change under it."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils.errors import ModelError

Bytes = NDArray[np.uint8]

# A page fault can map a whole 2 MB huge page. Releases are system calls, so they are batched.
HUGE_PAGE = 1 << 21
MAX_COPIED = HUGE_PAGE  # A file this small is copied, so that cutting it short cannot crash us.


class _Mapping(mmap.mmap):
    """A read-only mapping of ours, so dropping its pages cannot lose anybody's changes."""

    address: int
    path: Path
    stamp: os.stat_result  # Of the file when it was opened.
    done: tuple[int, int] | None = None  # The span that waits to be released.

    def drop(self, start: int, end: int) -> None:
        waiting = self.done or (start, end)
        start, end = min(start, waiting[0]), max(end, waiting[1])
        self.done = (start, end) if end - start < 2 * HUGE_PAGE else None
        if self.done is None:
            start -= start % HUGE_PAGE
            self.madvise(mmap.MADV_DONTNEED, start, end - start + -end % HUGE_PAGE)


def map_file(file: BinaryIO) -> Bytes:
    """The bytes of an open file as a read-only array. Pages are read when first touched."""
    if not (size := (stamp := os.fstat(file.fileno())).st_size):
        return np.empty(0, np.uint8)
    if size <= MAX_COPIED:
        file.readinto(mapping := _Mapping(-1, size))  # type: ignore[attr-defined]
    else:
        mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(mapping, np.uint8)
    data.flags.writeable = False
    mapping.address, mapping.path, mapping.stamp = (
        data.ctypes.data,
        Path(file.name).absolute(),
        stamp,
    )
    return data


def _mapping(view: NDArray[Any]) -> _Mapping | None:
    owner: Any = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    mapping = getattr(owner, "obj", owner)
    return mapping if isinstance(mapping, _Mapping) else None


@contextmanager
def unchanged(*views: Bytes) -> Iterator[None]:
    """Raise if a file behind the views has been written to, before the block or during it. That
    takes the place of any other error. A file that was only removed or replaced is still whole."""

    def check() -> None:
        for mapping in filter(None, map(_mapping, views)):
            with suppress(OSError):
                old, new = mapping.stamp, mapping.path.stat()
                is_same = (old.st_size, old.st_mtime_ns) == (new.st_size, new.st_mtime_ns)
                if os.path.samestat(old, new) and not is_same:
                    raise ModelError(f"{mapping.path} changed after it was opened; start again")

    check()
    try:
        yield
    finally:
        check()


def release(view: NDArray[Any]) -> None:
    """Drop the pages behind a view of a mapped file from memory. Other arrays are left alone."""
    mapping = _mapping(view)
    if not (mapping and len(mapping) > MAX_COPIED and hasattr(mmap, "MADV_DONTNEED") and view.size):
        return
    start = view.ctypes.data - mapping.address
    end = start + sum((n - 1) * step for n, step in zip(view.shape, view.strides, strict=True))
    mapping.drop(start, end + view.itemsize)


def sha256(*arrays: Bytes) -> bytes:
    import hashlib  # Loading OpenSSL is slow, and most runs need no hash.

    digest = hashlib.sha256()
    for data in arrays:
        for at in range(0, data.size, 2 * HUGE_PAGE):
            digest.update((part := data[at : at + 2 * HUGE_PAGE]).data)
            release(part)
    return digest.digest()
