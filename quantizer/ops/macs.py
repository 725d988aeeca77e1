"""Multiply-accumulates, counted from shapes. A dimension chosen at run time counts as stored."""

from collections import Counter
from collections.abc import Callable

from tflite_quantizer.ops.table import RECURRENT_OPS, row_of
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

KERNELS = ("static", "dynamic", "float")


def _per(tensor: Tensor, axis: int) -> int:
    """The elements for each index of an axis. Old converters leave some shapes empty."""
    rank = len(tensor.shape)
    return tensor.size // max(tensor.shape[axis], 1) if -rank <= axis < rank else 0


def _depth(op: Op) -> int:
    shape = op.required(0).shape
    return shape[-2 if op.options.get("adj_x") else -1] if len(shape) > 1 else 0


def _recurrent(op: Op) -> int:
    layout = row_of(op).weights
    assert layout is not None
    matrices = filter(None, map(op.operand, layout.operands))
    return _per(op.required(0), -1) * sum(matrix.size for matrix in matrices)


_COUNTS: dict[str, Callable[[Op], int]] = {
    "FULLY_CONNECTED": lambda op: op.outputs[0].size * _per(op.required(1), 0),
    "CONV_2D": lambda op: op.outputs[0].size * _per(op.required(1), 0),
    "DEPTHWISE_CONV_2D": lambda op: op.outputs[0].size * _per(op.required(1), -1),
    "CONV_3D": lambda op: op.outputs[0].size * _per(op.required(1), -1),
    "TRANSPOSE_CONV": lambda op: op.required(2).size * _per(op.required(1), -1),
    "CONV_3D_TRANSPOSE": lambda op: op.required(2).size * _per(op.required(1), -1),
    "BATCH_MATMUL": lambda op: op.outputs[0].size * _depth(op),
    **dict.fromkeys(RECURRENT_OPS, _recurrent),
}


def macs(op: Op) -> int:
    """For one run of the op. Only matrix products, convolutions and recurrent ops have any."""
    return abs(_COUNTS[op.kind](op)) if op.kind in _COUNTS else 0


def kernel(op: Op) -> str:
    """Which of KERNELS multiplies in an op that has weights."""
    layout = row_of(op).weights
    assert layout is not None
    if "INT" in op.required(layout.source).type:
        return "static"
    weights = filter(None, map(op.operand, layout.operands))
    return "dynamic" if any("INT" in tensor.type for tensor in weights) else "float"


def mac_shares(model: Model) -> dict[str, float]:
    """The share of each of KERNELS. Every subgraph counts once, even a loop's body."""
    counts: Counter[str] = Counter()
    for op in model.ops():
        if count := macs(op):
            counts[kernel(op)] += count
    return {name: counts[name] / max(counts.total(), 1) for name in KERNELS}
