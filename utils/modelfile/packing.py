"""Sub-byte integers as LiteRT stores them: first element in the lowest bits, no row padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(codes: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The stored bytes of `codes`. Below 8 bits, `codes` must hold one int8 per element."""
    data = codes.reshape(-1).view(np.uint8)
    if bits < 8 and (spare := -data.size % (8 // bits)):
        data = np.concatenate([data, np.zeros(spare, np.uint8)])
    while bits < 8:
        # Seen as uint16, neighbours merge without strided access: 2 bits to 4, 4 to 8.
        pairs = data.view("<u2") & np.uint16(((1 << bits) - 1) * 0x0101)
        pairs |= pairs >> np.uint16(8 - bits)
        data = pairs.astype(np.uint8)
        bits *= 2
    return data


def unpack(data: NDArray[np.uint8], bits: int, count: int, signed: bool = True) -> NDArray[Any]:
    """The first `count` elements of packed `data`, one byte each."""
    topmost = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return (topmost.view(np.int8 if signed else np.uint8) >> (8 - bits)).reshape(-1)[:count]
