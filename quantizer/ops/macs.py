"""Multiply-accumulates, counted from shapes. A dimension chosen at run time counts as stored."""

from collections import Counter

from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.ir import Model, Op, Tensor

KERNELS = ("static", "dynamic", "float")


def _per(tensor: Tensor, axis: int) -> int:
    """The elements for each index of an axis. Old converters leave some shapes empty."""
    rank = len(tensor.shape)
    return tensor.size // max(tensor.shape[axis], 1) if -rank <= axis < rank else 0


def macs(op: Op) -> int:
    """For one run of the op. Only matrix products, convolutions and recurrent ops have any."""
    if (layout := row_of(op).weights) is None or layout.is_table:
        return 0
    source = op.required(layout.source)
    if layout.use == "recurrent":
        return _per(source, -1) * sum(t.size for t in map(op.operand, layout.operands) if t)
    if layout.use == "transposed":
        return source.size * _per(op.required(1), -1)
    if isinstance(layout.axis, int):
        return op.outputs[0].size * _per(op.required(1), layout.axis)
    depth = source.shape[-2 if op.options.get("adj_x") else -1] if len(source.shape) > 1 else 0
    return op.outputs[0].size * depth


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
