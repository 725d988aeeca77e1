"""MediaPipe's `.task` bundle: a zip of models and other files, which may hold further bundles.

Runtimes map its models in place, so new ones are stored uncompressed and aligned.
"""

import copy
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np

from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import ModelError, damaged_model
from tflite_quantizer.utils.modelfile import schema
from tflite_quantizer.utils.modelfile.archive import ArrayFile, Window
from tflite_quantizer.utils.modelfile.container import MODEL, SENTENCEPIECE, Section, copy_out
from tflite_quantizer.utils.modelfile.identify import is_bundle
from tflite_quantizer.utils.modelfile.writer import COPY_BYTES, ModelFile
from tflite_quantizer.utils.system.mapping import Bytes

ALIGNMENT, MAX_DEPTH = 64, 4
OTHER, TOKENIZER = 1, "TOKENIZER_MODEL"
_PADDING = struct.Struct("<HH")  # An extra field: the id that Android's zipalign uses, and a size.
_PADDING_ID, _HAS_DESCRIPTOR = 0xD935, 8
_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and of the extra fields.


@dataclass(frozen=True, eq=False)
class Member:
    info: zipfile.ZipInfo
    stored: Bytes
    content: Bytes
    section: Section
    inner: "Bundle | None"


@dataclass(frozen=True)
class Bundle:
    """It serves wherever a `Container` does. A model's type is its name in lower case."""

    members: tuple[Member, ...]
    prefix: bytes
    comment: bytes

    title = "a .task bundle"
    fixed_ends = "MediaPipe feeds and reads the models of a bundle"

    def _leaves(self) -> Iterator[Member]:
        for member in self.members:
            yield from member.inner._leaves() if member.inner else [member]

    @property
    def sections(self) -> tuple[Section, ...]:
        return tuple(member.section for member in self._leaves())

    def content(self, section: Section) -> Bytes:
        return next(member.content for member in self._leaves() if member.section is section)

    def weights_for(self, model: Section) -> None:
        return None

    def with_changes(self, changes: Mapping[Section, ModelFile | None]) -> "BundleFile":
        return BundleFile(self, changes)

    def room_for(self, section: Section, size: int, spare: int) -> int:
        return size + spare - MAX_DEPTH * ALIGNMENT


def read_bundle(data: Bytes, name: str, origin: int = 0, depth: int = 1) -> Bundle:
    try:
        with zipfile.ZipFile(ArrayFile(data)) as archive:
            listed = archive.infolist()
            if len(listed) > limits.MAX_HEADER_ENTRIES or depth > MAX_DEPTH:
                raise ValueError("it has too many members, or is nested too deeply")
            if sum(info.compress_size for info in listed) > data.size:
                raise ValueError("its members overlap")
            members = tuple(_member(archive, info, data, name, origin, depth) for info in listed)
            start = min((info.header_offset for info in listed), default=0)
            return Bundle(members, data[:start].tobytes(), archive.comment)
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        RuntimeError,
        EOFError,
        ValueError,
    ) as error:
        raise (
            error
            if isinstance(error, ModelError)
            else damaged_model(f"{name}, a zip archive or a .task bundle,", error)
        ) from None


def _member(
    archive: zipfile.ZipFile, info: zipfile.ZipInfo, data: Bytes, name: str, origin: int, depth: int
) -> Member:
    start = (
        info.header_offset + _HEADER.size + sum(_HEADER.unpack_from(data.data, info.header_offset))
    )
    content = stored = data[start : start + info.compress_size]
    if (
        info.header_offset < 0
        or stored.size != info.compress_size
        or not info.filename.isprintable()
    ):
        raise ValueError("a member runs past its end, or has no name")
    if info.compress_type != zipfile.ZIP_STORED:
        is_plain = info.compress_type == zipfile.ZIP_DEFLATED
        if not is_plain or info.file_size > limits.room(stored.size, limits.GRAPH_GROWTH):
            raise ValueError(f"{info.filename} is compressed as no bundle is")
        with archive.open(info) as file:
            content = np.frombuffer(file.read(info.file_size), np.uint8)
    is_model = content[4:8].tobytes() == schema.IDENTIFIER
    kind = MODEL if is_model else SENTENCEPIECE if info.filename == TOKENIZER else OTHER
    section = Section(kind, info.filename.lower(), origin + start, origin + start + stored.size)
    is_nested = info.filename.lower().endswith(".task") and is_bundle(content)
    inner = read_bundle(content, name, origin + start, depth + 1) if is_nested else None
    return Member(info, stored, content, section, inner)


@dataclass(frozen=True)
class BundleFile:
    """A bundle in which some members are new models. The others keep their bytes."""

    original: Bundle
    changes: Mapping[Section, ModelFile | None]

    @cached_property
    def _parts(self) -> "list[tuple[zipfile.ZipInfo, ModelFile | BundleFile | Bytes]]":
        parts, at = [], len(self.original.prefix)
        for member in self.original.members:
            info = copy.copy(member.info)
            new: ModelFile | BundleFile | None = self.changes.get(member.section)
            if member.inner and any(section in self.changes for section in member.inner.sections):
                new = BundleFile(member.inner, self.changes)
            if new:
                info.compress_type = zipfile.ZIP_STORED
                info.file_size = info.compress_size = new.size
            info.flag_bits &= ~_HAS_DESCRIPTOR
            info.header_offset, info.extra = at, b""
            gap = -(at + len(info.FileHeader()) + _PADDING.size) % ALIGNMENT
            info.extra = _PADDING.pack(_PADDING_ID, gap) + bytes(gap)
            at += len(info.FileHeader()) + info.compress_size
            parts.append((info, new or member.stored))
        return parts

    @property
    def _end(self) -> int:
        """Of the last member."""
        last = self._parts[-1][0]
        return last.header_offset + len(last.FileHeader()) + last.compress_size

    @property
    def size(self) -> int:
        return self._end + len(self._directory())

    def write(self, file: BinaryIO) -> None:
        """At the position of a file that can be read too, since checksums go ahead of the data."""
        origin = file.tell()
        file.write(self.original.prefix)
        for info, part in self._parts:
            file.write(info.FileHeader())
            if isinstance(part, np.ndarray):
                copy_out(part, file)
                continue
            start, info.CRC = file.tell(), 0
            part.write(file)
            file.seek(start)
            for at in range(0, part.size, COPY_BYTES):
                info.CRC = zlib.crc32(file.read(min(COPY_BYTES, part.size - at)), info.CRC)
            file.seek(origin + info.header_offset)
            file.write(info.FileHeader())
            file.seek(start + part.size)
        file.write(self._directory())

    def _directory(self) -> bytes:
        with zipfile.ZipFile(Window(file := io.BytesIO(), -self._end), "w") as archive:
            archive.filelist += (info for info, _ in self._parts)
            archive.comment = self.original.comment
        return file.getvalue()
