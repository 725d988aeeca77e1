"""ADAQUANT (FedOBD, arXiv 2208.05174): a tensor's range decides how many levels it gets.

The formula alone depends on the tensor's units, so a model's weights also clear a noise floor.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tflite_quantizer.algorithms.grid import WeightError
from tflite_quantizer.algorithms.tiling import float_tiles
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.system.scratch import scratch

# Both trade size for accuracy, and no tuning is recorded for either. A smaller weight gives more
# levels. The floor is a weight's least signal-to-noise ratio, of which 6 dB cost one bit.
DEFAULT_WEIGHT = 0.01
NOISE_FLOOR_DB = 32.0
MAX_NOISE_FLOOR_DB = 150.0  # Beyond the precision of float32.
MAX_BITS = 16
_GAUSSIAN_DEVIATION = math.sqrt(math.pi / 2)  # Of a Gaussian whose mean magnitude is 1.


def check_options(weight: float, noise_floor: float = NOISE_FLOOR_DB) -> None:
    if not 0 < weight < math.inf:
        raise QuantizerError(f"weight must be a positive number, not {weight}")
    if not 0 <= noise_floor <= MAX_NOISE_FLOOR_DB:
        raise QuantizerError(
            f"the noise floor must be from 0 to {MAX_NOISE_FLOOR_DB:.0f} dB, not {noise_floor}"
        )


def formula_bits(span: float, source_bits: int = 32, weight: float = DEFAULT_WEIGHT) -> int:
    """The paper's bit width, at least 1, for `source_bits`-bit values whose range is `span`."""
    levels = math.sqrt(span * source_bits * math.log(4) / weight)
    return max((math.ceil(min(levels, 2.0**64)) - 1).bit_length(), 1)


@dataclass(frozen=True, slots=True)
class Spread:
    """A tensor's range and signal level, from which its quantization step is chosen."""

    span: float  # Not finite if a value is not.
    signal: float

    def floor_step(self, noise_floor: float = NOISE_FLOOR_DB) -> float:
        """The widest step whose rounding noise, step² / 12, is `noise_floor` dB below signal²."""
        return self.signal * math.sqrt(12) * math.pow(10, -noise_floor / 20)


def measure_spread(values: NDArray[Any]) -> Spread:
    """Reads the values once, a tile at a time.

    The signal is their standard deviation, or that of a Gaussian with the same mean magnitude if
    that is less: a few large channels must not set the noise that all the others get.
    """
    extremes, total, magnitude, energy = [], 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for _, tile in float_tiles(values.reshape(-1, 1)):
            extremes += [float(tile.min()), float(tile.max())]
            work = scratch("spread", tile.shape, np.float32)
            total += float(tile.sum())
            magnitude += float(np.abs(tile, out=work).sum())
            energy += float(np.square(tile, out=work).sum())
        span = float(np.ptp(extremes))
    mean = total / values.size
    deviation = math.sqrt(max(0.0, energy / values.size - mean * mean))
    return Spread(span, min(deviation, _GAUSSIAN_DEVIATION * magnitude / values.size, span))


@dataclass(frozen=True, eq=False, slots=True)
class AdaQuantTensor:
    """value = offset + code * span / (2^bits - 1).

    `bits` is 0 for a constant tensor, which has no payload, and None for one that passed through,
    whose payload is its own bytes. Codes are little-endian, in one byte or in two.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    bits: int | None
    payload: bytes = b""
    offset: float = 0.0
    span: float = 0.0
    compressed: bool = False

    @property
    def nbytes(self) -> int:
        return len(self.payload)

    def dequantize(self) -> NDArray[Any]:
        """An array of the original shape and dtype."""
        if self.bits is None:
            return np.frombuffer(self.payload, self.dtype).reshape(self.shape).copy()
        if self.bits == 0:
            return np.full(self.shape, self.offset, self.dtype)
        import bz2

        stored = bz2.decompress(self.payload) if self.compressed else self.payload
        codes = np.frombuffer(stored, _code_type(self.bits)).astype(np.float64)
        values: NDArray[Any] = self.offset + codes * self.span / (2**self.bits - 1)
        return values.astype(self.dtype).reshape(self.shape)


def adaquant_array(
    array: ArrayLike, *, weight: float = DEFAULT_WEIGHT, compression: bool = True
) -> AdaQuantTensor:
    """Quantize by the published formula. A smaller `weight` gives more levels.

    With `compression`, the codes go through bzip2 if that makes them smaller. Arrays that are not
    floats, or that would not get narrower, pass through.
    """
    check_options(weight)
    values = np.asarray(array)
    if values.dtype.hasobject:
        raise WeightError("the array holds Python objects; pass numbers")
    tensor = AdaQuantTensor(values.shape, values.dtype, None)
    if not (values.size and values.dtype.name in ("float16", "bfloat16", "float32", "float64")):
        return replace(tensor, payload=values.tobytes())
    wide = values.astype(np.float64).ravel()
    if not np.isfinite(wide).all():
        raise WeightError("the array holds NaN or infinite values; replace them first")
    offset = float(wide.min())
    span = float(wide.max()) - offset
    if not span:
        return replace(tensor, bits=0, offset=offset)
    bits = formula_bits(span, 8 * values.itemsize, weight)
    if bits > MAX_BITS or _code_type(bits).itemsize >= values.itemsize:
        return replace(tensor, payload=values.tobytes())
    codes = np.rint((wide - offset) / span * (2**bits - 1)).astype(_code_type(bits))
    tensor = replace(tensor, bits=bits, payload=codes.tobytes(), offset=offset, span=span)
    if compression:
        import bz2  # Only this function and its inverse need it.

        if len(smaller := bz2.compress(tensor.payload)) < tensor.nbytes:
            return replace(tensor, payload=smaller, compressed=True)
    return tensor


def _code_type(bits: int) -> np.dtype[Any]:
    return np.dtype("<u1" if bits <= 8 else "<u2")
