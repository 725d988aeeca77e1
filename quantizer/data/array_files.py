"""Arrays in .npy and .npz files, read a sample at a time. Nothing is ever unpickled."""

import io
import math
import os
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.graph.codes import Array

_PREFIX_BYTES = 12  # Magic, version, and the length of the header.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError),
    *(SyntaxError, TokenError, TypeError, OverflowError, LookupError),  # From parsing a header.
)


@dataclass(frozen=True)
class StoredArray:
    """An array of which only the header has been read."""

    label: str
    file: IO[bytes]
    start: int
    stored_bytes: int  # Its size in the file, which may be compressed.
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    def pieces(self, shape: tuple[int, ...]) -> Iterator[Array]:
        """The whole array, as consecutive pieces of one shape."""
        size, total = math.prod(shape), math.prod(self.shape)
        self._rewind()
        if self.fortran_order:
            whole = self._read(total).reshape(self.shape, order="F")
            yield from whole.reshape(-1, *shape)
        else:
            for _ in range(total // size if size else 0):
                yield self._read(size).reshape(shape)

    def chunks(self, size: int) -> Iterator[Array]:
        """The elements in the file's order, at most `size` at a time."""
        total = math.prod(self.shape)
        self._rewind()
        return (self._read(min(size, total - at)) for at in range(0, total, size))

    def whole(self) -> Array:
        if not all(self.shape):
            return np.zeros(0, self.dtype)
        room = limits.room(self.stored_bytes, limits.ARRAY_GROWTH)
        if math.prod(self.shape) * self.dtype.itemsize > room:
            raise DataError(limits.over(f"{self.label}, once unpacked,", room, "bytes"))
        return np.asarray(next(self.pieces(self.shape)))

    def _rewind(self) -> None:
        with _blaming(self.label):
            self.file.seek(self.start)

    def _read(self, count: int) -> Array:
        if count * self.dtype.itemsize > limits.MAX_SAMPLE_BYTES:
            raise DataError(limits.over(self.label, limits.MAX_SAMPLE_BYTES, "bytes"))
        with _blaming(self.label):
            return np.frombuffer(self.file.read(count * self.dtype.itemsize), self.dtype, count)


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or not a .npy or .npz file"
        raise DataError(f"cannot read {label}: {cause}") from None


def _header(file: IO[bytes], label: str, size: int, stored_bytes: int) -> StoredArray:
    with _blaming(label), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns about old header formats.
        head = io.BytesIO(file.read(_PREFIX_BYTES + limits.MAX_ARRAY_HEADER_BYTES))
        is_first_version = np.lib.format.read_magic(head) == (1, 0)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, fortran_order, dtype = read(head)
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise DataError(f"{label} holds {dtype}; save plain arrays of numbers instead")
    is_possible = len(shape) <= limits.MAX_RANK and min(shape, default=0) >= 0
    if not is_possible or math.prod(filter(None, shape)) > limits.MAX_ELEMENTS:
        raise DataError(f"cannot read {label}: it is damaged, since no array has its shape")
    if head.tell() + math.prod(shape) * dtype.itemsize > size:
        raise DataError(f"cannot read {label}: it is cut short or damaged; save it again")
    return StoredArray(label, file, head.tell(), stored_bytes, shape, fortran_order, dtype)


def _members(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if len(members) > limits.MAX_ARRAYS:
        raise DataError(limits.over(str(path), limits.MAX_ARRAYS, "arrays"))
    # Other methods unpack without bound in one read, and members that overlap multiply the file.
    methods = {member.compress_type for member in members}
    is_plain = methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
    if not is_plain or sum(member.compress_size for member in members) > path.stat().st_size:
        raise DataError(f"cannot read {path}: it is damaged, or was not saved by numpy.savez")
    return members


@contextmanager
def open_arrays(path: Path) -> Iterator[StoredArray | dict[str, StoredArray]]:
    """The array of a .npy file, or those of a .npz file by name."""
    with ExitStack() as stack:
        with _blaming(str(path)):
            file = stack.enter_context(path.open("rb"))
            arrays: StoredArray | dict[str, StoredArray]
            if file.peek(2)[:2] == b"PK":
                archive = stack.enter_context(zipfile.ZipFile(file))
                arrays = {}
                for member in _members(archive, path):
                    inner, name = stack.enter_context(archive.open(member)), member.filename
                    sizes = member.file_size, member.compress_size
                    arrays[name[:-4]] = _header(inner, f"{path}:{name}", *sizes)
            else:
                size = path.stat().st_size
                arrays = _header(file, str(path), size, size)
        yield arrays


@contextmanager
def rereadable(item: object) -> Iterator[Any]:
    """`item`, or for the path of a pipe that of a copy, since arrays are read out of order."""
    if not isinstance(item, str | os.PathLike) or not Path(item).is_fifo():
        yield item
        return
    with tempfile.TemporaryDirectory() as folder:
        with (
            Path(item).open("rb") as pipe,
            (copy := Path(folder, Path(item).name)).open("wb") as file,
        ):
            shutil.copyfileobj(pipe, file)
        try:
            yield copy
        except DataError as error:
            raise DataError(str(error).replace(str(copy), os.fspath(item))) from None
