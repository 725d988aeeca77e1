"""Recognizes a layer or RMS normalization that is spelt out in elementary ops."""

from collections.abc import Container

from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Op, Tensor

SQUARES = ("SQUARE", "SQUARED_DIFFERENCE", "POW")
CENTRING = ("SUB", "ABS", "RESHAPE")
MEMBERS = (
    *SQUARES,
    *CENTRING,
    "MEAN",
    "SUM",
    "ADD",
    "MUL",
    "DIV",
    "RSQRT",
    "SQRT",
    "MAXIMUM",
    "NEG",
)
MAX_DEPTH = 12  # Ops from the input to the root. Exporters use about half as many.


def activations(op: Op, constants: Container[Tensor]) -> list[Tensor]:
    return [t for t in op.operands if t.type == "FLOAT32" and not (t.is_variable or t in constants)]


def normalized_input(root: Op, index: GraphIndex, constants: Container[Tensor]) -> Tensor | None:
    """If `root` is the square root of a sum of squares: what was squared, before centring."""
    if root.kind not in ("RSQRT", "SQRT"):
        return None
    tensor, is_summed, is_squared = root.operands[0], False, False
    for _ in range(MAX_DEPTH):
        op = index.producers.get(tensor)
        inputs = activations(op, constants) if op else []
        if not (op and inputs and op.kind in (CENTRING if is_squared else MEMBERS)):
            break
        is_summed |= row_of(op).sums
        is_squared |= op.kind in SQUARES or (op.kind == "MUL" and op.inputs[0] is op.inputs[1])
        tensor = inputs[0]
    return tensor if is_summed and is_squared else None


def members(source: Tensor, index: GraphIndex, constants: Container[Tensor]) -> list[Op]:
    """The ops that compute from one tensor alone, elementwise or by reductions."""
    region, inside = [], [source]
    for tensor in inside:
        for op in index.users[tensor]:
            is_closed = op.kind in MEMBERS and set(activations(op, constants)) <= set(inside)
            if is_closed and op not in region:
                region.append(op)
                inside += op.outputs
    return region
