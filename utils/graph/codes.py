"""Between real numbers and the codes of a tensor with one scale."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.utils.graph.ir import Tensor

Array = NDArray[Any]


def _parameters(tensor: Tensor) -> tuple[float, int] | None:
    given = tensor.quantization
    if given and isinstance(given.scale, np.ndarray) and given.scale.size == 1:
        stored = given.zero_point.tolist() if isinstance(given.zero_point, np.ndarray) else []
        return float(given.scale[0]), stored[0] if stored else 0
    return None


def to_real(values: Array, tensor: Tensor) -> Array:
    """What the values of a tensor stand for."""
    if values.dtype.kind in "iu" and (parameters := _parameters(tensor)):
        return (values.astype(np.float32) - np.float32(parameters[1])) * np.float32(parameters[0])
    return values


def real_range(tensor: Tensor) -> tuple[float, float] | None:
    """The lowest and the highest real number that a tensor of codes can hold."""
    if tensor.type not in ("INT8", "UINT8", "INT16") or not (parameters := _parameters(tensor)):
        return None
    (scale, zero_point), limits = parameters, np.iinfo(tensor.type.lower())
    return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale


def is_real(tensor: Tensor) -> bool:
    """Whether the tensor holds floats, or codes that stand for real numbers."""
    return "FLOAT" in tensor.type or real_range(tensor) is not None


def from_real(values: Array, tensor: Tensor) -> Array:
    """Real values in the type that a tensor takes."""
    if tensor.type == "STRING":
        return values
    dtype = np.dtype(tensor.type.lower())
    if values.dtype.kind == "f" and dtype.kind in "iu" and (parameters := _parameters(tensor)):
        limits = np.iinfo(dtype)
        with np.errstate(over="ignore"):
            values = np.rint(values / parameters[0]) + parameters[1]
        values = np.clip(values, limits.min, limits.max)
    return np.asarray(values).astype(dtype, copy=False)


def scale_count(tensor: Tensor) -> int:
    given = tensor.quantization
    return given.scale.nbytes // 4 if given and given.scale is not None else 0
