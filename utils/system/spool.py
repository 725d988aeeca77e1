"""Arrays parked in a temporary file, so that memory does not follow their number."""

import tempfile
import threading
import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

# These trade time against memory and disk space. Round figures.
MAX_IN_MEMORY = 1 << 20  # A larger spool moves to disk.
MIN_PATCHED_BYTES = 1 << 14  # Smaller arrays are always stored whole.
MAX_PATCH_SHARE = 1 / 8  # So is an array whose patch would exceed this share of its size.
_WORD = np.dtype("<u4")


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing fails as the last write did.
        file.close()


class Spool:
    """The file goes away with the last array parked in it. Only reading is thread-safe."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, _discard, self._file)
        self._bases: dict[Hashable, int] = {}  # The offset of each series' last whole array.

    @property
    def size(self) -> int:
        return self._file.seek(0, 2)

    def park(self, array: NDArray[Any], series: Hashable = None) -> "Parked":
        """Arrays of one `series` may be much alike, as a KV cache is from step to step. Then only
        the elements that differ from an earlier one are stored."""
        if array.dtype == object:  # LiteRT's strings.
            array = array.astype(bytes)
        offset, layout = self.size, (array.dtype, array.shape)
        content, base = np.ascontiguousarray(array).reshape(-1).view(np.uint8), None
        if series is not None and MIN_PATCHED_BYTES <= array.nbytes < 1 << 32:
            base_offset = self._bases.setdefault((series, layout), offset)
            base = Parked(self, base_offset, array.nbytes, *layout)
            patch = _patch(content, base) if base.offset < offset else None
            if patch is None:
                self._bases[series, layout], base = offset, None
            else:
                content = patch
        try:
            self._file.seek(offset)
            self._file.write(content.data)
            self._file.flush()
        except OSError as error:
            cause = f"{error.strerror}; samples wait there, so free some space or set TMPDIR"
            raise OSError(error.errno, cause, tempfile.tempdir) from None
        return Parked(self, offset, content.size, *layout, base)

    def read(self, offset: int, nbytes: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(nbytes)


@dataclass(frozen=True, slots=True)
class Parked:
    spool: Spool
    offset: int
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    base: "Parked | None" = None  # If so, the bytes are a patch: positions of words, then words.

    def load(self) -> NDArray[Any]:
        """A read-only copy."""
        content = self.spool.read(self.offset, self.nbytes)
        if self.base is None:
            return np.ndarray(self.shape, self.dtype, content)
        array = self.base.load().copy()
        positions, words = np.frombuffer(content, _WORD).reshape(2, -1)
        array.reshape(-1).view(_WORD)[positions] = words
        array.flags.writeable = False
        return array


def _patch(content: NDArray[np.uint8], base: Parked) -> NDArray[np.uint8] | None:
    """What turns `base` into `content`, if that is short."""
    if content.size % _WORD.itemsize:
        return None
    words = content.view(_WORD)
    differs = words != base.load().reshape(-1).view(_WORD)
    if 2 * np.count_nonzero(differs) > MAX_PATCH_SHARE * words.size:
        return None
    positions = np.flatnonzero(differs)
    return np.concatenate([positions.astype(_WORD), words[positions]]).view(np.uint8)
