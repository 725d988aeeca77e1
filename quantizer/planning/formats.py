"""The integer formats of activations, and where each applies."""

from dataclasses import dataclass, field

import numpy as np

from tflite_quantizer.ops.row import Fixed
from tflite_quantizer.utils.graph.ir import Op, Port, Quantization, Tensor


@dataclass(frozen=True, slots=True)
class Format:
    """real = scale * (code - zero_point), for a whole tensor. The scale is a float32 value."""

    type: str
    scale: float
    zero_point: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "Format | None":
        given = tensor.quantization
        if tensor.type not in ("INT8", "UINT8", "INT16") or not given:
            return None
        scale, zero_point = given.scale, given.zero_point
        if isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray) and scale.size == 1:
            return cls(tensor.type, float(scale[0]), int(zero_point[0]) if zero_point.size else 0)
        return None

    @property
    def bits(self) -> int:
        return 16 if self.type == "INT16" else 8

    @property
    def span(self) -> tuple[float, float]:
        limits = np.iinfo(self.type.lower())
        low, high = limits.min - self.zero_point, limits.max - self.zero_point
        return low * self.scale, high * self.scale

    def quantization(self) -> Quantization:
        return Quantization(np.array([self.scale], "<f4"), np.array([self.zero_point], "<i8"))

    def as_type(self, byte_type: str) -> "Format":
        """The same grid of 256 values, as INT8 or UINT8."""
        shift = {("INT8", "UINT8"): 128, ("UINT8", "INT8"): -128}.get((self.type, byte_type), 0)
        return Format(byte_type, self.scale, self.zero_point + shift)


@dataclass(frozen=True)
class Formats:
    """Tensors not listed are float. A conversion goes where a port and its tensor differ."""

    made: dict[Tensor, Format] = field(default_factory=dict)
    read: dict[Port, Format] = field(default_factory=dict)


def is_conversion(op: Op) -> bool:
    """Whether a partly quantized model converts an activation to or from float here."""
    if op.kind not in ("QUANTIZE", "DEQUANTIZE") or len(op.operands) != 1 or len(op.outputs) != 1:
        return False
    floats, codes = (op.operands[0], op.outputs[0])[:: 1 if op.kind == "QUANTIZE" else -1]
    is_activation = op.operands[0].data is None
    return is_activation and floats.type == "FLOAT32" and Format.of(codes) is not None


def fixed_format(fixed: Fixed, bits: int) -> Format:
    return Format("INT8", fixed.scale, fixed.zero_point) if bits == 8 else Format("INT16", 2.0**-15)
