"""Checks each op's operands and options against its row, so that later code may rely on them."""

from collections.abc import Callable, Sequence

from tflite_quantizer.ops.row import OpRow
from tflite_quantizer.ops.table import MANY, row_of
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor

# From an op's counts of inputs and outputs, those of each subgraph that it calls.
_CALLS: dict[str, Callable[[int, int], list[tuple[int, int]]]] = {
    "CALL_ONCE": lambda inputs, outputs: [(0, 0)],
    "IF": lambda inputs, outputs: [(inputs - 1, outputs)] * 2,
    "WHILE": lambda inputs, outputs: [(outputs, 1), (inputs, inputs)],
    "STABLEHLO_COMPOSITE": lambda inputs, outputs: [(inputs, outputs)],
}


def check_operands(model: Model) -> None:
    """Raises ValueError for an op that no runtime would accept."""
    for op in model.ops():
        if problem := _op_problem(op, model.subgraphs):
            raise ValueError(f"op {op.position}, {op.kind}, {problem}")


def _op_problem(op: Op, graphs: Sequence[Subgraph]) -> str | None:
    if (row := row_of(op)).inputs is None:
        return None
    if problem := _operand_problem(op, row):
        return problem
    for name in row.positive:
        if op.options.get(name, 0) < 1:
            return f"has no positive {name}"
    for tensor in op.inputs[row.values] if row.values else ():
        if tensor and tensor.type != (output := op.outputs[0]).type and _clash(tensor, output):
            return f"turns {tensor.type} into {output.type}"
    if row.scale == "none" and "FLOAT" in op.outputs[0].type:
        return f"yields {op.outputs[0].type}"
    layout = row.weights
    if layout and layout.bias and (bias := op.operand(layout.bias)) and bias.data is not None:
        shape, axis = op.required(1).shape, -2 if layout.use == "dense" else layout.axis
        if len(shape) in (2, 4) and isinstance(axis, int) and bias.size != shape[axis]:
            return "has a bias that does not fit its weights"
    return _call_problem(op, row, graphs) if op.kind in _CALLS else None


def _clash(given: Tensor, output: Tensor) -> bool:
    """Floats meet integers. Only stored codes, such as a table's, come out as floats."""
    is_stored_codes = given.quantization is not None and given.data is not None
    return ("FLOAT" in given.type) != ("FLOAT" in output.type) and not is_stored_codes


def _operand_problem(op: Op, row: OpRow) -> str | None:
    inputs, ranks, (fewest, most) = op.inputs, row.inputs or "", row.outputs
    if len(inputs) > (row.max_inputs or len(ranks)) or not fewest <= len(op.outputs) <= most:
        return f"has {len(inputs)} inputs and {len(op.outputs)} outputs"
    if row.max_inputs == MANY and None in inputs:
        return f"lacks its operand {inputs.index(None)}"
    for index, rank in enumerate(ranks):
        if rank == "?":
            continue
        if index >= len(inputs) or (tensor := inputs[index]) is None:
            return f"lacks its operand {index}"
        is_known = rank != "*" and (tensor.shape or tensor.data is not None)
        if is_known and len(tensor.shape) != int(rank):
            return f"needs {rank} dimensions in its operand {index}, not {len(tensor.shape)}"
    return None


def _call_problem(op: Op, row: OpRow, graphs: Sequence[Subgraph]) -> str | None:
    if op.options_type != row.options:
        return "lacks its options"
    called = [graphs[index] for index in op.callees if 0 <= index < len(graphs)]
    counts = [(len(graph.inputs), len(graph.outputs)) for graph in called]
    if counts != _CALLS[op.kind](len(op.inputs), len(op.outputs)):
        return "calls a subgraph that is missing, or has other inputs and outputs"
    return None
