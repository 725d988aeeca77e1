"""Flatbuffer tables as dictionaries, read and written by one description of their fields.

Large arrays never enter the builder. Offsets in a flatbuffer only have to point forward, so the
arrays get places after the tables, and the caller streams them there.
"""

import struct
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils import limits
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.ir import Data

ALIGNMENT = 16
MAX_SIZE = 2**31 - 1
MAX_BUILT_ARRAY_BYTES = 1024  # Larger arrays are streamed, not copied in memory. A round figure.
MAX_VTABLE_BYTES = 256  # Room for 126 fields, well above any table in the schema.
UNKNOWN = "unknown scalars"
TABLE_COST, NUMBER_COST = 64, 8  # Rough bytes once decoded, counted against the graph limit.

Values = Mapping[str, Any]

_u32 = struct.Struct("<I").unpack_from
_i32 = struct.Struct("<i").unpack_from
_BUILDER_TYPES = {
    "?": "Bool", "b": "Int8", "B": "Uint8", "h": "Int16", "H": "Uint16",
    "i": "Int32", "I": "Uint32", "q": "Int64", "Q": "Uint64", "f": "Float32",
}  # fmt: skip
SCALAR_CODES = {name: code for code, name in _BUILDER_TYPES.items()}


class Decoder:
    """Reads one flatbuffer. A read out of bounds raises struct.error or ValueError."""

    def __init__(self, data: NDArray[np.uint8]) -> None:
        self.data = data
        self.view = data.data
        self.reach = 0  # The end of the last data that anything points to.
        # Offsets can name one table or string any number of times, so each use is counted.
        self.limit = min(limits.room(data.size, limits.GRAPH_GROWTH), limits.MAX_GRAPH_BYTES)
        self.spent = 0
        self.layouts: dict[tuple[Table, int], list[tuple[str, int, Callable[..., Any]]]] = {}

    def root(self, table: "Table") -> dict[str, Any]:
        return table.read(self, 0)

    def vector(self, at: int, itemsize: int, cost: int = 0) -> tuple[int, int]:
        """The start and the length of the vector that the offset at `at` points to.

        `cost` is what each item takes once it is decoded."""
        at += _u32(self.view, at)[0]
        (length,) = _u32(self.view, at)
        if (end := at + 4 + length * itemsize) > self.reach:
            self._extend(end)
        self.spent += cost * length
        if self.spent > self.limit:
            raise ModelError(limits.over("its graph, once unfolded,", self.limit, "bytes"))
        if length > limits.MAX_LIST and cost > 1:
            raise ModelError(limits.over("a list in it", limits.MAX_LIST, "entries"))
        return at + 4, length

    def outside(self, offset: int, size: int) -> NDArray[np.uint8] | None:
        """Data that follows the flatbuffer. Offsets 0 and 1 mean that there is none."""
        if offset <= 1:
            return None
        self._extend(max(offset + size, self.reach))
        return self.data[offset : offset + size]

    def _extend(self, end: int) -> None:
        if end > len(self.view):
            raise ValueError("its data runs past the end of the file")
        self.reach = end


@dataclass(frozen=True, slots=True)
class Placement:
    """Where an array belongs in the file, and the bytes that go just before it."""

    data: Data
    position: int
    prefix: bytes


@dataclass(frozen=True)
class Layout:
    """A file of `size` bytes: the tables, then zeros with the placed arrays among them."""

    tables: bytearray
    placements: list[Placement]
    size: int


class Encoder:
    """Builds one flatbuffer."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder(1 << 16)
        self.builder.Prep(ALIGNMENT, 0)  # Makes the size of the tables a multiple of this.
        self.shared: dict[Hashable, int] = {}
        self.templates: dict[Hashable, _Template] = {}
        self.trailing: list[Placement] = []  # Positions count from the end of the tables.
        self.outside: list[tuple[int, Data]] = []
        self.end = 0

    def reserve(self, data: Data, prefix: bytes) -> int:
        position = _aligned(self.end + len(prefix))
        self.trailing.append(Placement(data, position, prefix))
        self.end = position + data.nbytes
        return position

    def finish(self, table: "Table", values: Values, identifier: bytes | None) -> Layout:
        self.builder.Finish(table.write(self, values), identifier)
        tables = bytearray(self.builder.Output())
        start = len(tables)
        # These come last, since everything that a 32-bit offset points to must lie within 2 GB.
        for at, data in self.outside:
            struct.pack_into("<Q", tables, start - at, start + self.reserve(data, b""))
        placements = [Placement(p.data, start + p.position, p.prefix) for p in self.trailing]
        # XNNPACK may read a few bytes past the last array.
        return Layout(tables, placements, start + _aligned(self.end) + ALIGNMENT)


def _aligned(position: int) -> int:
    return position + -position % ALIGNMENT


class Kind:
    """The type of a field. All but scalars are stored apart, behind an offset."""

    field_code = "I"  # The `struct` code of what the table itself holds.

    def read(self, decoder: Decoder, at: int) -> Any:
        raise NotImplementedError

    def write(self, encoder: Encoder, value: Any) -> Any:
        """Write what is stored apart from the table, and return its offset, or else the value."""
        return value


class Scalar(Kind):
    def __init__(self, code: str) -> None:
        self.field_code, self.unpack = code, struct.Struct("<" + code).unpack_from

    def read(self, decoder: Decoder, at: int) -> Any:
        return self.unpack(decoder.view, at)[0]


class FilePosition(Scalar):
    """The position of data outside the flatbuffer. Read as a number, written from the data."""

    def __init__(self) -> None:
        super().__init__("Q")


class Text(Kind):
    """A string. Bytes that are not UTF-8 survive the round trip as lone surrogates."""

    def read(self, decoder: Decoder, at: int) -> str:
        start, length = decoder.vector(at, 1, 1)
        if start + length == len(decoder.view):
            raise ValueError("a string lacks its end")
        return str(decoder.view[start : start + length], "utf-8", "surrogateescape")

    def write(self, encoder: Encoder, value: str) -> Any:
        return encoder.builder.CreateString(value, errors="surrogateescape")


class Numbers(Kind):
    """A short vector, as a tuple. Equal ones are written once."""

    def __init__(self, code: str) -> None:
        self.code = code
        self.itemsize = struct.calcsize("<" + code)

    def read(self, decoder: Decoder, at: int) -> tuple[Any, ...]:
        start, length = decoder.vector(at, self.itemsize, NUMBER_COST)
        return struct.unpack_from(f"<{length}{self.code}", decoder.view, start)

    def write(self, encoder: Encoder, value: tuple[Any, ...]) -> int:
        key = (self.code, value)
        if key not in encoder.shared:
            content = struct.pack(f"<{len(value)}{self.code}", *value)
            encoder.shared[key] = _build_vector(encoder, content, len(value), self.itemsize)
        return encoder.shared[key]


class Vector(Kind):
    """A vector of any length, as a view of the file. Each object is written once."""

    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(dtype)

    def read(self, decoder: Decoder, at: int) -> Any:
        start, length = decoder.vector(at, self.dtype.itemsize)
        return decoder.data[start : start + length * self.dtype.itemsize].view(self.dtype)

    def write(self, encoder: Encoder, value: Data) -> int:
        key = (self, id(value))
        if key not in encoder.shared:
            length = value.nbytes // self.dtype.itemsize
            if isinstance(value, np.ndarray) and value.nbytes <= MAX_BUILT_ARRAY_BYTES:
                alignment = ALIGNMENT if self.dtype.itemsize == 1 else self.dtype.itemsize
                encoder.shared[key] = _build_vector(encoder, value.tobytes(), length, alignment)
            else:
                # The builder counts offsets back from its end, so what follows it is negative.
                encoder.shared[key] = 4 - encoder.reserve(value, struct.pack("<I", length))
        return encoder.shared[key]


def _build_vector(encoder: Encoder, content: bytes, length: int, alignment: int) -> int:
    builder = encoder.builder
    builder.Prep(max(alignment, 4), len(content))
    offset: int = builder.CreateByteVector(content)
    struct.pack_into("<I", builder.Bytes, builder.Head(), length)  # Elements, not bytes.
    return offset


class _Template:
    """Tables with the same fields share a vtable and a layout, so each takes one call to pack.
    Building them field by field would be half of the time for a large graph."""

    def __init__(self, encoder: Encoder, fields: list[tuple[int, Kind]]) -> None:
        sizes = [struct.calcsize("<" + kind.field_code) for _, kind in fields]
        self.order = sorted(range(len(fields)), key=lambda index: -sizes[index])
        self.alignment = end = max([4, *sizes])
        codes, places = "<i" + "x" * (end - 4), [0] * max((s + 1 for s, _ in fields), default=0)
        self.offsets, self.positions = [], []  # Of those kinds: the field's index and its place.
        for index in self.order:
            slot, kind = fields[index]
            if not isinstance(kind, Scalar):
                self.offsets.append((index, end))
            elif isinstance(kind, FilePosition):
                self.positions.append((index, end))
            codes, places[slot], end = codes + kind.field_code, end, end + sizes[index]
        self.layout = struct.Struct(codes)
        for number in reversed([4 + 2 * len(places), end, *places]):
            encoder.builder.PrependVOffsetT(number)
        self.vtable = encoder.builder.Offset()

    def write(self, encoder: Encoder, written: list[Any]) -> int:
        builder = encoder.builder
        builder.Prep(self.alignment, self.layout.size)
        builder.head -= self.layout.size
        start: int = builder.Offset()
        for index, place in self.offsets:
            written[index] = start - place - written[index]
        for index, place in self.positions:
            encoder.outside.append((start - place, written[index]))
            written[index] = 0
        ordered = map(written.__getitem__, self.order)
        self.layout.pack_into(builder.Bytes, builder.head, self.vtable - start, *ordered)
        return start


@dataclass(frozen=True, eq=False)
class Table(Kind):
    """A table, as a dictionary of the fields that are present. `fields` is in slot order.

    Equal `plain` tables are written once. They hold no indices that could go stale, so scalars
    from a newer schema are carried along; any other unknown field is refused.
    """

    name: str
    fields: Mapping[str, Kind]
    plain: bool = False
    slots: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "slots", {name: slot for slot, name in enumerate(self.fields)})

    def read(self, decoder: Decoder, at: int) -> dict[str, Any]:
        at += _u32(decoder.view, at)[0]
        key = (self, at - _i32(decoder.view, at)[0])
        layout = decoder.layouts.get(key)
        if layout is None:
            layout = decoder.layouts[key] = self._layout(decoder, key[1])
        return {name: read(decoder, at + offset) for name, offset, read in layout}

    def _layout(self, decoder: Decoder, vtable: int) -> list[tuple[str, int, Callable[..., Any]]]:
        """How to read each field of the tables that share a vtable."""
        if vtable < 0:
            raise ValueError("a table starts before the file does")
        length, table_size = struct.unpack_from("<HH", decoder.view, vtable)
        if length > MAX_VTABLE_BYTES:
            raise ValueError("a table has more fields than any schema")
        offsets = struct.unpack_from(f"<{max(length // 2 - 2, 0)}H", decoder.view, vtable + 4)
        layout: list[tuple[str, int, Callable[..., Any]]] = []
        for slot, (name, kind) in enumerate(self.fields.items()):
            if slot < len(offsets) and (offset := offsets[slot]):
                tag = offsets[slot - 1]
                read = kind.bind(offset - tag, tag) if isinstance(kind, Union) else kind.read
                layout.append((name, offset, read))
        if any(offsets[len(self.fields) :]):
            layout.append((UNKNOWN, 0, lambda d, at: self._unknown(d, at, offsets, table_size)))
        return layout

    def _unknown(
        self, decoder: Decoder, at: int, offsets: tuple[int, ...], table_size: int
    ) -> tuple[tuple[int, str, int], ...]:
        """(slot, type code, value) of each unknown field. Its width follows from its room."""
        scalars = []
        for slot, offset in enumerate(offsets[len(self.fields) :], len(self.fields)):
            if not offset:
                continue
            room = min((o for o in offsets if o > offset), default=table_size) - offset
            widths = ((8, "Q"), (4, "I"), (2, "H"))
            code = next((c for n, c in widths if n <= room and (at + offset) % n == 0), "B")
            (value,) = struct.unpack_from("<" + code, decoder.view, at + offset)
            low = value & 0xFFFFFFFF
            could_be_offset = code in "QI" and low % 4 == 0 and 0 < low < len(decoder.view) - at
            if could_be_offset or not self.plain:
                raise ModelError(
                    f"field {slot} of the table {self.name} is newer than this tflite-quantizer "
                    "and would be lost; upgrade tflite-quantizer"
                )
            scalars.append((slot, code, value))
        return tuple(scalars)

    def write(self, encoder: Encoder, value: Values) -> int:
        if self.plain or not value:
            key = (self, *value.items())
            if key not in encoder.shared:
                encoder.shared[key] = self._build(encoder, value)
            return encoder.shared[key]
        return self._build(encoder, value)

    def _build(self, encoder: Encoder, values: Values) -> int:
        kinds, unknown = self.fields, values.get(UNKNOWN, ())
        names = [name for name, value in values.items() if value is not None and name != UNKNOWN]
        written = [kinds[name].write(encoder, values[name]) for name in names]
        if not (template := encoder.templates.get(key := (self, unknown, *names))):
            fields = [(self.slots[name], kinds[name]) for name in names]
            fields += [(slot, Scalar(code)) for slot, code, _ in unknown]
            template = encoder.templates[key] = _Template(encoder, fields)
        return template.write(encoder, written + [value for _, _, value in unknown])


@dataclass(frozen=True, eq=False)
class Tables(Kind):
    """A vector of tables, as a list. It is written from any iterable."""

    table: Table

    def read(self, decoder: Decoder, at: int) -> list[dict[str, Any]]:
        start, length = decoder.vector(at, 4, TABLE_COST)
        return [self.table.read(decoder, at) for at in range(start, start + 4 * length, 4)]

    def write(self, encoder: Encoder, value: Any) -> int:
        offsets = np.array([self.table.write(encoder, values) for values in value], np.int64)
        encoder.builder.Prep(4, 0)
        own = encoder.builder.Offset() + 4 * np.arange(len(offsets), 0, -1)
        return _build_vector(encoder, (own - offsets).astype("<u4").tobytes(), len(offsets), 4)


@dataclass(frozen=True, eq=False)
class Union(Kind):
    """One of several tables, as (tag, values). The slot before it holds the tag."""

    table_for: Callable[[int], Table]

    def bind(self, distance: int, tag_offset: int) -> Callable[[Decoder, int], Any]:
        def read(decoder: Decoder, at: int) -> tuple[int, dict[str, Any]] | None:
            tag = decoder.view[at - distance] if tag_offset else 0
            return (tag, self.table_for(tag).read(decoder, at)) if tag else None

        return read

    def write(self, encoder: Encoder, value: tuple[int, Values]) -> int:
        return self.table_for(value[0]).write(encoder, value[1])
