"""Conversions between float32 and float16, several times faster than NumPy's own casts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils.system.scratch import scratch

MAX = 65504.0
MIN_NORMAL = 2.0**-14
_FAST_ABOVE = 4096  # Below this many values, one NumPy call beats several. A round figure.
_EXPONENT_GAP = np.float32(2.0**112)  # 2^(127 - 15), from the two formats' exponent biases.


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Contiguous float32 values: the array itself, or a buffer that the next call overwrites."""
    if values.dtype == np.float32 and values.flags.c_contiguous and values.flags.aligned:
        return values
    result = scratch("float32", values.shape, np.float32)
    if values.dtype == np.float16 and values.size > _FAST_ABOVE:
        bits = result.view(np.int32)
        np.copyto(bits, values.view(np.int16))  # Widening copies the sign into the new bits.
        bits <<= 13
        bits &= np.int32(-0x70000001)
        result *= _EXPONENT_GAP
        if max(result.max(), -result.min()) <= MAX:  # Otherwise there was infinity or NaN.
            return result
    with np.errstate(over="ignore"):
        np.copyto(result, values, casting="unsafe")
    return result


def to_float16(values: NDArray[np.float32]) -> NDArray[np.float16]:
    """The nearest float16 values, ties to even. No magnitude may exceed `MAX`."""
    if values.size <= _FAST_ABOVE:
        return values.astype(np.float16)
    bits = values.view(np.uint32)
    # Adding 2^13 times a value's power of two makes the hardware round it to 11 bits, and leaves
    # those bits at the low end of the sum.
    power = np.bitwise_and(bits, np.uint32(0x7F800000), out=scratch("steps", bits.shape, np.uint32))
    power.clip(np.uint32(113 << 23), np.uint32(255 << 23), out=power)  # Subnormals share one step.
    power += np.uint32(13 << 23)
    total = np.abs(values, out=scratch("total", bits.shape, np.float32))
    total += power.view(np.float32)
    half = total.view(np.uint32)
    power >>= np.uint32(13)
    half += power
    half -= np.uint32(126 << 10)
    np.right_shift(bits, np.uint32(16), out=power)
    power &= np.uint32(0x8000)
    half |= power
    return half.astype(np.uint16).view(np.float16)
