"""The layout of a pack, as docs/pack.md gives it, and every check that needs no decoding."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.limits import MAX_MODEL_BYTES, MAX_PACK_RECORDS
from tflite_quantizer.utils.system.mapping import Bytes, release, sha256

MAGIC = b"TFLQPACK"
VERSION = 1
HEADER = struct.Struct("<8sIQQ32s")  # Magic, version, model size, base size, base hash.
RECORD = struct.Struct("<BBQQfI")  # Kind, layout, size, base offset, step, payload size.
HASH_BYTES = 32
NO_BASE = 2**64 - 1

COPY, EXACT, CODES = range(3)
# The layouts of each kind: for EXACT the number of byte planes, for CODES the bits split off.
LAYOUTS = {COPY: (0,), EXACT: (1, 2, 4), CODES: (0, 4, 8)}

TILE_BYTES = 1 << 20  # Part of the format: it bounds the memory that decoding a record needs.
MAX_PAYLOAD_BYTES = 2 * TILE_BYTES
MIN_STEP, MAX_STEP = 2.0**-100, 2.0**100  # Products with a code are normal and finite.


class PackError(QuantizerError):
    """A pack is damaged or beyond the limits, or the base is not the one that it was made for."""


@dataclass(frozen=True, slots=True)
class Record:
    """How to make the next `size` bytes of the model."""

    kind: int
    layout: int
    size: int
    base_at: int = NO_BASE
    step: float = 0.0
    payload: bytes = b""

    def to_bytes(self) -> bytes:
        fields = (self.kind, self.layout, self.size, self.base_at, self.step, len(self.payload))
        return RECORD.pack(*fields) + self.payload


@dataclass(frozen=True, slots=True)
class Pack:
    """A pack whose checksum and records have been checked."""

    size: int
    model_hash: bytes
    base_size: int  # 0 if it needs no base.
    base_hash: bytes
    body: Bytes

    def records(self) -> Iterator[Record]:
        at = 0
        while at < len(self.body):
            if at + RECORD.size > len(self.body):
                raise damaged("a record is cut short")
            kind, layout, size, base_at, step, stored = RECORD.unpack_from(self.body.data, at)
            start, at = at, at + RECORD.size + stored
            if stored > MAX_PAYLOAD_BYTES or at > len(self.body):
                raise damaged("a payload is too long")
            payload = self.body[at - stored : at].tobytes()
            release(self.body[start:at])
            yield Record(kind, layout, size, base_at, step, payload)


def damaged(cause: str) -> PackError:
    return PackError(f"the pack is damaged ({cause}); download it again")


def check_limits(size: int, records: int = 0) -> None:
    if size > MAX_MODEL_BYTES or records > MAX_PACK_RECORDS:
        raise PackError(
            f"a pack holds at most {MAX_MODEL_BYTES >> 30} GiB in {MAX_PACK_RECORDS:,} records; "
            "split the model"
        )


def read_pack(data: Bytes) -> Pack:
    if data[: len(MAGIC)].tobytes() != MAGIC:
        raise PackError(f"the file is not a pack: it lacks {MAGIC.decode()}; see `tflq pack`")
    if len(data) < HEADER.size + 2 * HASH_BYTES:
        raise damaged("it is cut short")
    _, version, size, base_size, base_hash = HEADER.unpack_from(data.data)
    if version != VERSION:
        raise PackError(
            f"the pack is damaged, or has version {version} while this release reads version "
            f"{VERSION}; download it again, or upgrade tflite-quantizer"
        )
    if sha256(data[:-HASH_BYTES]) != data[-HASH_BYTES:].tobytes():
        raise damaged("its checksum does not match")
    check_limits(max(size, base_size))
    body, model_hash = data[HEADER.size : -2 * HASH_BYTES], data[-2 * HASH_BYTES : -HASH_BYTES]
    pack = Pack(size, model_hash.tobytes(), base_size, base_hash, body)
    total = 0
    for count, record in enumerate(pack.records(), 1):
        check_limits(size, count)
        _check_record(record, base_size)
        total += record.size
        if total > size:
            raise damaged("it expands past its declared size")
    if total < size:
        raise damaged("it falls short of its declared size")
    return pack


def _check_record(record: Record, base_size: int) -> None:
    if record.layout not in LAYOUTS.get(record.kind, ()):
        raise damaged("a record is of an unknown kind")
    is_copy, is_coded = record.kind == COPY, record.kind == CODES
    if (is_copy or record.base_at != NO_BASE) and record.base_at + record.size > base_size:
        raise damaged("a record reaches outside the base")
    unit, limit = 4 if is_coded else record.layout or 1, MAX_MODEL_BYTES if is_copy else TILE_BYTES
    if not 0 < record.size <= limit or record.size % unit or is_copy == bool(record.payload):
        raise damaged("a record has an impossible size")
    if not (is_step(record.step) if is_coded else record.step == 0):
        raise damaged("a record has an impossible step")


def round_step(step: float) -> float:
    """`step` rounded down to 8 significant bits, so that its product with a code is exact."""
    bits = np.array(step, np.float32).view(np.uint32) & np.uint32(0xFFFF0000)
    return float(bits.view(np.float32))


def is_step(step: float) -> bool:
    return MIN_STEP <= step <= MAX_STEP and step == round_step(step)
