"""One tile of a model to a record and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.packs.deflate import deflate, inflate
from tflite_quantizer.packs.format import CODES, COPY, EXACT, LAYOUTS, NO_BASE, Record
from tflite_quantizer.utils.modelfile import packing
from tflite_quantizer.utils.system.mapping import Bytes
from tflite_quantizer.utils.system.scratch import scratch

Reference = tuple[int, Bytes]
"""An offset in the base, and the bytes there that may resemble a tile."""


@dataclass(frozen=True, slots=True)
class Grid:
    step: float
    tolerance: float  # The base's values stay if none is further off than this.


def energy(values: Floats) -> float:
    return float(np.square(values, out=scratch("energy", values.shape, np.float32)).sum())


def peak(values: Floats) -> float:
    return float(np.maximum(values.max(), -values.min()))


def encode_exact(tile: Bytes, width: int, references: Sequence[Reference]) -> Record:
    """Encode a tile without loss. Byte i of all `width`-byte values can form one plane."""
    sources = [(NO_BASE, tile)]
    if references:
        at, old = max(references, key=lambda reference: np.count_nonzero(reference[1] == tile))
        if not (difference := tile - old).any():
            return Record(COPY, 0, len(tile), at)
        sources.append((at, difference))
    # Masks and tables repeat whole values, which planes would tear apart.
    options = [(at, data, n) for at, data in sources for n in sorted({1, width})]
    index, payload = deflate(*(list(data.reshape(-1, n).T) for _, data, n in options))
    at, _, planes = options[index]
    return Record(EXACT, planes, len(tile), at, 0.0, payload)


def encode_floats(
    tile: Bytes, grid: Grid, references: Sequence[Reference]
) -> tuple[Record, Bytes] | None:
    """The record and the bytes that it decodes to, or None if the codes would not fit 16 bits.

    The difference is taken from what the device really holds, so the error is within half a step
    however many updates came before.
    """
    target, base_at, old = tile.view("<f4"), NO_BASE, None
    for at, candidate in references:
        difference = tile.view("<f4") - candidate.view("<f4")
        if peak(difference) <= grid.tolerance:
            return Record(COPY, 0, len(tile), at), candidate
        if energy(difference) < energy(target):  # Never so if the base holds NaN.
            target, base_at, old = difference, at, candidate
    steps = np.divide(target, np.float32(grid.step), out=scratch("steps", target.shape, np.float32))
    reach = peak(np.rint(steps, out=steps))
    low_bits = next((bits for bits in LAYOUTS[CODES] if reach <= 127 << bits), None)
    if low_bits is None:
        return None
    codes = steps.astype(np.int16)
    _, payload = deflate(_split(codes, low_bits))
    record = Record(CODES, low_bits, len(tile), base_at, grid.step, payload)
    return record, _values(codes, grid.step, old)


def decode(record: Record, old: Bytes | None) -> Bytes:
    """The bytes of an EXACT or CODES record, given those of the base that it refers to."""
    if record.kind == EXACT:
        planes = inflate(record.payload, record.size).reshape(record.layout, -1)
        tile = np.stack(list(planes), axis=1).ravel()
        return tile if old is None else tile + old
    count = record.size // 4
    planes = inflate(record.payload, count + (count * record.layout + 7) // 8)
    return _values(_join(planes[:count], planes[count:], record.layout), record.step, old)


def _split(codes: NDArray[np.int16], low_bits: int) -> list[Bytes]:
    """Signed high and low parts. The low one is noise, and the high one fits Huffman's 8 bits."""
    if not low_bits:
        return [codes.astype(np.uint8)]
    high = ((codes + (1 << low_bits - 1)) >> low_bits).astype(np.uint8)
    low = codes.astype(np.uint8)
    if low_bits == 4:
        low = packing.pack(low.view(np.int8), 4)
    return [high, low]


def _join(high: Bytes, low: Bytes, low_bits: int) -> NDArray[np.int32]:
    codes = high.view(np.int8).astype(np.int32)
    if low_bits:
        codes <<= low_bits
        codes += packing.unpack(low, 4, len(high)) if low_bits == 4 else low.view(np.int8)
    return codes


def _values(codes: NDArray[np.integer], step: float, old: Bytes | None) -> Bytes:
    """An exact product and at most one rounded sum, so that every machine gets the same bits."""
    values: Floats = np.multiply(codes, np.float32(step), dtype=np.float32)
    if old is not None:
        with np.errstate(all="ignore"):
            values += old.view("<f4")
    return values.astype("<f4", copy=False).view(np.uint8)
