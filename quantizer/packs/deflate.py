"""Payloads: byte planes in one raw DEFLATE stream, each compressed in the way that suits it.

Codes are close to independent, so Huffman coding alone comes near their entropy, and is much
faster than bzip2. Searching for repeats pays on graphs, and run lengths on sparse differences.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from tflite_quantizer.packs.format import damaged
from tflite_quantizer.utils.system.mapping import Bytes

STRATEGIES = (zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_DEFAULT_STRATEGY)  # The fastest first.
# These two trade packing time against size. Round figures.
SAMPLE_BYTES = 1 << 13  # Each strategy is tried on this much of a plane.
WORTH_SLOWER = 0.97  # A slower strategy has to shrink the sample to this share.
_RAW = -15
_LAST_BLOCK = b"\x03\x00"


def _blocks(plane: Bytes, strategy: int | None) -> bytes:
    """Whole blocks that refer to nothing before them. Without a strategy they are stored."""
    level = 0 if strategy is None else 6
    packer = zlib.compressobj(level, zlib.DEFLATED, _RAW, 9, strategy or 0)
    return packer.compress(np.ascontiguousarray(plane).data) + packer.flush(zlib.Z_SYNC_FLUSH)


def _choose(plane: Bytes) -> tuple[int | None, float]:
    """The strategy that does best on a sample, and the size that it promises."""
    sample = plane
    if len(plane) > SAMPLE_BYTES:
        quarters = plane[: len(plane) // 4 * 4].reshape(4, -1)
        sample = quarters[:, : SAMPLE_BYTES // 4].ravel()
    best, least = None, len(sample) + 10  # Stored blocks have headers too.
    for strategy in STRATEGIES:
        if (size := len(_blocks(sample, strategy))) < WORTH_SLOWER * least:
            best, least = strategy, size
    return best, least * len(plane) / len(sample)


def deflate(*alternatives: Sequence[Bytes]) -> tuple[int, bytes]:
    """Compress the list of planes that promises to get smallest, and say which that is."""
    choices = [[_choose(plane) for plane in planes] for planes in alternatives]
    index = min(range(len(choices)), key=lambda i: sum(size for _, size in choices[i]))
    pairs = zip(alternatives[index], choices[index], strict=True)
    return index, b"".join([*(_blocks(plane, way) for plane, (way, _) in pairs), _LAST_BLOCK])


def inflate(payload: bytes, size: int) -> Bytes:
    """Exactly `size` bytes. Whatever the payload holds, only one more is ever made."""
    unpacker = zlib.decompressobj(_RAW)
    try:
        data = unpacker.decompress(payload, size + 1)
    except zlib.error:
        raise damaged("a payload is not a DEFLATE stream") from None
    if len(data) > size:
        raise damaged("a payload expands past its declared size")
    if len(data) < size or not unpacker.eof or unpacker.unused_data:
        raise damaged("a payload does not end where it should")
    return np.frombuffer(data, np.uint8)
