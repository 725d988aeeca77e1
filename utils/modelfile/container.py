"""The `.litertlm` container: a header that lists sections, then the sections."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np

from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import ModelError, damaged_model
from tflite_quantizer.utils.modelfile.flatbuffer import Decoder, Kind, Table
from tflite_quantizer.utils.modelfile.schema import BYTES, U8, U64
from tflite_quantizer.utils.modelfile.writer import COPY_BYTES, ModelFile
from tflite_quantizer.utils.system.mapping import Bytes, release

MAJOR_VERSION = 1
BLOCK = 1 << 14  # Sections start at multiples of this, so that runtimes can map them.
MODEL, SENTENCEPIECE, LLM_METADATA, HUGGING_FACE, WEIGHTS = 3, 4, 5, 6, 7
KINDS = {
    1: "binary data", MODEL: "model", SENTENCEPIECE: "SentencePiece tokenizer",
    LLM_METADATA: "LLM metadata", HUGGING_FACE: "Hugging Face tokenizer", WEIGHTS: "weights",
    8: "embedding metadata", 9: "executor metadata", 10: "TTS metadata", 11: "ASR metadata",
}  # fmt: skip

_PREFIX = struct.Struct("<8sIII4xQ")  # Magic, version, and the end of the header.
_STRING_TAG = 9


class _Loose(Table):
    """The header is copied rather than rebuilt, so fields that are not listed lose nothing."""

    def _unknown(self, *_: Any) -> tuple[()]:
        return ()


class _Place(Kind):
    """Where a field is, to be read when needed or overwritten in a copy."""

    def read(self, decoder: Decoder, at: int) -> int:
        return at


_AT = _Place()
_ROOT = _Loose("Header", {"system": _AT, "sections": _Loose("Sections", {"list": _AT})})
_SECTION = _Loose("Section", {"items": _AT, "start": _AT, "end": _AT, "kind": U8})
_ITEM = _Loose("KeyValuePair", {"key": BYTES, "tag": U8, "value": _AT})
_STRING = _Loose("StringValue", {"text": BYTES})


@dataclass(frozen=True, eq=False)
class Section:
    kind: int
    model_type: str | None
    start: int
    end: int
    # Places in the header's flatbuffer: of the section's table, and of its two offsets.
    table_at: int = 0
    start_at: int = 0
    end_at: int = 0


@dataclass(frozen=True)
class Container:
    data: Bytes
    version: tuple[int, int, int]
    header_end: int
    list_at: int  # Of the first entry in the list of sections.
    sections: tuple[Section, ...]  # In the header's order.

    def content(self, section: Section) -> Bytes:
        return self.data[section.start : section.end]

    @property
    def title(self) -> str:
        return f"a .litertlm container, version {'.'.join(map(str, self.version))}"

    @property
    def fixed_ends(self) -> str | None:
        """Why the types of its models' inputs and outputs must stay, if they must."""
        is_for_engine = any(section.kind == LLM_METADATA for section in self.sections)
        return "the LiteRT-LM engine runs no container with other types" if is_for_engine else None

    def with_changes(self, changes: Mapping[Section, ModelFile | None]) -> "ContainerFile":
        return ContainerFile(self, changes)

    def room_for(self, section: Section, size: int, spare: int) -> int:
        """What a section of `size` may grow to, if the container may grow by `spare` bytes."""
        if section is max(self.sections, key=lambda other: other.start):
            return size + spare  # The last section is not padded.
        return size + -size % BLOCK + spare // BLOCK * BLOCK

    def weights_for(self, model: Section) -> Section | None:
        """The section in which runtimes look for a model's external weights."""
        wanted = (WEIGHTS, model.model_type)
        return next((s for s in self.sections if (s.kind, s.model_type) == wanted), None)


def read_container(data: Bytes, name: str = "the container") -> Container:
    """Parse and check a container. `name` is for error messages."""
    try:
        _, major, minor, patch, header_end = _PREFIX.unpack(data[: _PREFIX.size].tobytes())
        if major != MAJOR_VERSION:
            raise ModelError(
                f"{name} has container version {major}.{minor}.{patch}, and only version "
                f"{MAJOR_VERSION} can be read; export it again, or upgrade tflite-quantizer"
            )
        if not _PREFIX.size < header_end <= min(data.size, limits.MAX_HEADER_BYTES):
            raise ValueError("the header does not end where it can")
        list_at, sections = _listed(data[_PREFIX.size : header_end])
        spans = sorted((section.start, section.end) for section in sections)
        edges = [header_end, *(edge for span in spans for edge in span), data.size]
        if any(first > second for first, second in pairwise(edges)):
            raise ValueError("its sections overlap, or run past the end of the file")
    except ModelError:
        raise
    except (struct.error, KeyError, ValueError) as error:
        cause = error if isinstance(error, ValueError) else "the header is incomplete"
        raise damaged_model(name, cause) from None
    return Container(data, (major, minor, patch), header_end, list_at, sections)


def _listed(header: Bytes) -> tuple[int, tuple[Section, ...]]:
    decoder = Decoder(header)
    entries = _entries(decoder, decoder.root(_ROOT)["sections"]["list"])
    return entries.start, tuple(_section(decoder, at) for at in entries)


def _entries(decoder: Decoder, at: int) -> range:
    start, length = decoder.vector(at, 4)
    if length > limits.MAX_HEADER_ENTRIES:
        raise ValueError(f"a list in the header has over {limits.MAX_HEADER_ENTRIES} entries")
    return range(start, start + 4 * length, 4)


def _section(decoder: Decoder, at: int) -> Section:
    fields = _SECTION.read(decoder, at)
    model_type = None
    for entry in _entries(decoder, fields["items"]) if "items" in fields else ():
        item = _ITEM.read(decoder, entry)
        if item["key"].data == b"model_type" and item.get("tag") == _STRING_TAG:
            text = _STRING.read(decoder, item["value"])["text"]
            model_type = text[: limits.MAX_SECTION_TYPE_BYTES].tobytes().decode()
            if text.size > limits.MAX_SECTION_TYPE_BYTES or not model_type.isprintable():
                raise ValueError("the type of a section is no name")
    places = fields["start"], fields["end"]
    start, end = (U64.read(decoder, place) for place in places)
    table_at = at + struct.unpack_from("<I", decoder.view, at)[0]
    return Section(fields.get("kind", 0), model_type, start, end, table_at, *places)


@dataclass(frozen=True)
class ContainerFile:
    """A container in which some sections are new models, and those that map to None are gone."""

    original: Container
    changes: Mapping[Section, ModelFile | None]

    @property
    def size(self) -> int:
        end = self.original.header_end
        for section in self._in_file_order():
            model = self.changes.get(section)
            end += -end % BLOCK + (model.size if model else section.end - section.start)
        return end + self._tail().size

    def write(self, file: BinaryIO) -> None:
        """Write to an empty file."""
        front = bytearray(self.original.data[: self.original.header_end])
        file.write(front)
        moved = {}
        for section in self._in_file_order():
            file.write(bytes(-file.tell() % BLOCK))
            start = file.tell()
            if model := self.changes.get(section):
                model.write(file)
            else:
                copy_out(self.original.content(section), file)
            moved[section] = replace(section, start=start, end=file.tell())
        copy_out(self._tail(), file)
        header = np.frombuffer(front, np.uint8)[_PREFIX.size :]
        _relist(header, self.original.list_at, [moved[section] for section in self._kept()])
        file.seek(0)
        file.write(front)
        file.seek(0, 2)

    def _kept(self) -> list[Section]:
        return [s for s in self.original.sections if self.changes.get(s, s) is not None]

    def _in_file_order(self) -> list[Section]:
        return sorted(self._kept(), key=lambda section: (section.start, section.end))

    def _tail(self) -> Bytes:
        ends = (section.end for section in self.original.sections)
        return self.original.data[max(ends, default=self.original.header_end) :]


def _relist(header: Bytes, list_at: int, sections: list[Section]) -> None:
    """Make the header list just these of its sections."""
    struct.pack_into("<I", header.data, list_at - 4, len(sections))
    # Fields of a damaged header can overlap, so that writing one changes another.
    with suppress(struct.error, KeyError, ValueError):
        for number, section in enumerate(sections):
            at = list_at + 4 * number
            struct.pack_into("<I", header.data, at, section.table_at - at)
            struct.pack_into("<Q", header.data, section.start_at, section.start)
            struct.pack_into("<Q", header.data, section.end_at, section.end)
        if list(map(vars, _listed(header)[1])) == list(map(vars, sections)):
            return
    raise ModelError("the container's header is damaged; export or download it again")


def copy_out(data: Bytes, file: BinaryIO) -> None:
    for at in range(0, data.size, COPY_BYTES):
        file.write((part := data[at : at + COPY_BYTES]).data)
        release(part)
