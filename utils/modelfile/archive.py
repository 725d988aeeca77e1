"""The zip of labels and vocabularies that metadata tools append to a model."""

import io
import re
from typing import Any, BinaryIO

from tflite_quantizer.utils.system.mapping import Bytes

_END_RECORD = b"PK\x05\x06"
_END_RECORD_SIZE = 22
_MAX_COMMENT = 0xFFFF
_MAX_PADDING = 1 << 16
_START = rb"PK\x03\x04|P(K\x03?)?\Z"


class ArrayFile(io.RawIOBase):
    """A file over an array. io.BytesIO would copy the whole model."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._position :][: None if size < 0 else size].tobytes()
        self._position += len(chunk)
        return chunk


def find_archive(file: Bytes, model_end: int) -> bytes | None:
    """The end of `file`, from the first member of its appended zip on.

    Raises ValueError for a zip that begins after the model's data and is not whole.
    """
    tail = file[model_end:]
    last = tail[-_END_RECORD_SIZE - _MAX_COMMENT :].tobytes()
    archive = _whole_archive(file, last) if _END_RECORD in last else None
    if archive is None and re.search(_START, tail[:_MAX_PADDING].tobytes()):
        raise ValueError("the zip of labels at its end is incomplete")
    return archive


def _whole_archive(file: Bytes, last: bytes) -> bytes | None:
    import zipfile  # Most models have no archive, and this import would be a tenth of their job.

    record = last[last.rindex(_END_RECORD) :]
    comment_size = int.from_bytes(record[_END_RECORD_SIZE - 2 : _END_RECORD_SIZE], "little")
    try:
        with zipfile.ZipFile(ArrayFile(file)) as archive:
            starts = [member.header_offset for member in archive.infolist()]
            is_whole = len(archive.comment) == comment_size
            if is_whole and starts and 0 <= min(starts) <= max(starts) < archive.start_dir:
                return file[min(starts) :].tobytes()
    except (zipfile.BadZipFile, NotImplementedError):
        pass
    return None


class Window(io.RawIOBase):
    """A file as seen from `origin` on."""

    def __init__(self, file: BinaryIO, origin: int) -> None:
        self._file, self._origin = file, origin

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset if whence else self._origin + offset, whence) - self._origin

    def write(self, content: Any) -> int:
        return self._file.write(content)


def append_archive(archive: bytes, output: BinaryIO, origin: int = 0) -> None:
    """Copy a zip to the file's position, with offsets that count from the model's `origin`."""
    import zipfile

    file = Window(output, origin)
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(file, "w") as copy:
        # The members' own records hold no offsets, so they move as they are, still compressed.
        shift = file.tell()
        file.write(archive[: source.start_dir])
        for member in source.infolist():
            member.header_offset += shift
            copy.filelist.append(member)
        copy.start_dir, copy.comment = file.tell(), source.comment
