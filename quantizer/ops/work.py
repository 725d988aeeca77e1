"""A rough measure of an op's time on an NPU, which mostly waits for memory."""

from collections.abc import Iterable

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.utils.graph.ir import Op, Tensor

MACS_PER_VALUE = 32  # So many take as long as moving one value. A round figure.
# For each value: a byte is read and two are written, or the reverse. Mostly an int16 op then
# applies or undoes channel gains.
CONVERSION = 3 + 4


def values(op: Op) -> list[Tensor]:
    return [tensor for tensor in (*op.operands, *op.outputs) if tensor.data is None]


def work(op: Op) -> float:
    """In int8. In int16 it is twice this."""
    return sum(tensor.size for tensor in values(op)) + macs(op) / MACS_PER_VALUE


def added_share(wide: Iterable[Op], narrow: Iterable[Op]) -> float:
    """The time that int16 in the `wide` ops adds, with the conversions around them."""
    wide, narrow = list(wide), list(narrow)
    inside, outside = ({t for op in ops for t in values(op)} for ops in (wide, narrow))
    added = sum(map(work, wide)) + CONVERSION * sum(tensor.size for tensor in inside & outside)
    return added / max(sum(map(work, wide + narrow)), 1)
