"""Which tables an input indexes."""

from collections.abc import Iterator

from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.ir import Subgraph, Tensor

MAX_TYPES = 16  # A smaller table holds kinds of token, such as segments, and not words.


def table_sizes(indices: Tensor, graph: Subgraph) -> Iterator[int]:
    """The lengths of the tables that an input, or integers computed from it, index."""
    derived = {indices}
    for op in graph.ops:
        layout = row_of(op).weights
        if layout and layout.is_table and op.operand(layout.source) in derived:
            shape = op.required(layout.operands[0]).shape
            yield from shape[op.options.get("axis", 0) :][:1]
        elif op.kind == "GATHER_ND" and op.operand(1) in derived:
            yield from op.required(0).shape[: (op.required(1).shape or (1,))[-1]]
        elif op.kind != "SHAPE" and not derived.isdisjoint(op.operands):
            derived.update(tensor for tensor in op.outputs if "INT" in tensor.type)
