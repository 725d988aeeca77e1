"""The uniform grid: what is asked for (`Spec`), what is chosen (`UniformQuantParams`), rounding.

Algorithms see a weight as float32 `rows`, one for each output channel. A *group* is the part of
the rows that shares a scale.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.system.scratch import scratch

Floats = NDArray[np.float32]
Codes = NDArray[np.int8]
Indices = NDArray[np.intp]
Block = tuple[int, int]
"""A granularity: the rows and columns that share a scale, with -1 for the whole axis."""

PER_TENSOR: Block = (-1, -1)
PER_CHANNEL: Block = (1, -1)

# Far enough above the subnormal numbers that a product with an activation scale is normal too.
MIN_SCALE = np.float32(2.0**-80)
# Block scales are stored as float16 and XNNPACK reads them as bfloat16. Both hold this range.
MIN_BLOCK_SCALE = np.float32(2.0**-14)
MAX_BLOCK_SCALE = np.float32(65280)


class WeightError(QuantizerError):
    """Values that no grid can hold. The message completes "The tensor ..."."""


@dataclass(frozen=True, eq=False, slots=True)
class UniformQuantParams:
    """real = scale * (code - zero_point).

    `scale` and `zero_point` have the rank of the tensor, with one entry for each group.
    `quantized_dimension` is the channel axis, or None if one scale serves the whole tensor.
    An algorithm that rounds by itself returns its codes as `quantized_data`.
    """

    num_bits: int
    quantized_dimension: int | None
    scale: Floats
    zero_point: NDArray[np.int64]
    symmetric: bool = True
    block_size: int = 0
    quantized_data: Codes | None = None


@dataclass(frozen=True, slots=True)
class Spec:
    """The grid that an algorithm has to fit."""

    bits: int
    block: Block = PER_CHANNEL
    symmetric: bool = True
    full_range: bool = False  # Whether a symmetric grid may use the most negative code.

    @property
    def block_size(self) -> int:
        return max(self.block[1], 0)

    @property
    def highest(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def lowest(self) -> int:
        # Dynamic kernels get -128 wrong, and -8 too except in blocks.
        full = self.full_range or self.bits == 2 or (self.bits == 4 and self.block_size)
        return -self.highest - bool(full or not self.symmetric)

    def groups(self, rows: NDArray[Any]) -> NDArray[Any]:
        """A view of `rows` with one group in each row."""
        if self.block == PER_TENSOR:
            return rows.reshape(1, -1)
        return rows.reshape(-1, self.block_size) if self.block_size else rows

    def params(
        self, rows: NDArray[Any], scale: NDArray[Any], zero_point: NDArray[Any] | None = None
    ) -> UniformQuantParams:
        """Parameters from one value for each group, with the scales as a file can hold them."""
        per_tensor = self.block == PER_TENSOR
        scale = self.storable(scale).reshape(1 if per_tensor else len(rows), -1)
        if zero_point is None:
            zero_point = np.zeros(scale.shape, np.int64)
        zero_point = zero_point.astype(np.int64, copy=False).reshape(scale.shape)
        axis = None if per_tensor else 0
        return UniformQuantParams(
            self.bits, axis, scale, zero_point, self.symmetric, self.block_size
        )

    def storable(self, wanted: NDArray[Any]) -> Floats:
        """The nearest scales that are positive and that every runtime reads exactly."""
        least = MIN_BLOCK_SCALE if self.block_size else MIN_SCALE
        scale: Floats = np.maximum(wanted, least, dtype="f4")
        top = scale.max()
        if not top < np.inf:
            raise WeightError("holds NaN or infinite values")
        if self.block_size:
            if top > MAX_BLOCK_SCALE:
                raise WeightError("is too large for float16 block scales; quantize it per channel")
            bits = scale.view(np.uint32)
            bits += np.uint32(0x8000)
            bits &= np.uint32(0xFFFF0000)
        return scale


def peaks(magnitudes: Floats) -> Floats:
    """The maximum of each row of non-negative values. NaN wins."""
    # Such floats sort like their bits, and reduceat has far less overhead per row than max.
    starts = np.arange(0, magnitudes.size, magnitudes.shape[1])
    bits: NDArray[np.int32] = np.maximum.reduceat(magnitudes.reshape(-1).view(np.int32), starts)
    return bits.view(np.float32)


def absolute(values: Floats) -> Floats:
    """|values|, in a buffer that the next call to this or to `round_codes` overwrites."""
    return np.abs(values, out=scratch("steps", values.shape, np.float32))


def round_codes(
    values: Floats, scale: Floats, zero_point: NDArray[Any], spec: Spec, clip: bool = True
) -> Codes:
    """The nearest codes, ties to even, in a buffer that the next call overwrites."""
    steps = np.divide(values, scale, out=scratch("steps", values.shape, np.float32))
    np.rint(steps, out=steps)
    if not spec.symmetric:
        steps += zero_point.astype(np.float32)
    if clip or not spec.symmetric:
        steps.clip(spec.lowest, spec.highest, out=steps)
    codes = scratch("codes", values.shape, np.int8)
    np.copyto(codes, steps, casting="unsafe")
    return codes


def dequantize(codes: Codes, params: UniformQuantParams) -> Floats:
    # Each axis splits in two: which group, and where in the group.
    axes = zip(codes.shape, params.scale.shape, strict=True)
    split = [n for size, count in axes for n in (count, size // count)]
    groups = [n for count in params.scale.shape for n in (count, 1)]
    values = codes.astype(np.float32).reshape(split)
    if not params.symmetric:
        values -= params.zero_point.astype(np.float32).reshape(groups)
    values *= params.scale.reshape(groups)
    return values.reshape(codes.shape)
