"""Shapes that a model computes, though they are the same in every call."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.sweep import Sweep, nameless_entry
from tflite_quantizer.ops.constants import is_layout
from tflite_quantizer.ops.table import row_of, selects
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor
from tflite_quantizer.utils.modelfile.schema import numpy_type
from tflite_quantizer.utils.system.spool import Spool


def with_fixed_shapes(model: Model) -> tuple[Model, dict[Tensor, Tensor]]:
    """The model at its stored batch size, with constants for what it computes from shapes, and the
    tensor that now stands for each whose stored shape was untrue. One call on zeros shows both."""
    editor, computing = GraphEditor(model), set[Op]()
    for index in {entry.subgraph for entry in model.entry_points()}:
        graph = model.subgraphs[index]
        if any(-1 in tensor.signature[1:] or tensor.type == "STRING" for tensor in graph.inputs):
            continue
        ops, fixed = _survey(graph)
        with suppress(QuantizerError):  # Then the verifier names what is in the way.
            editor.swapped |= _settled(model, index, {t for op in ops for t in op.outputs}, fixed)
            computing |= ops
    editor.edited |= dict.fromkeys(computing)
    return editor.finish(is_layout), editor.swapped


def _survey(graph: Subgraph) -> tuple[set[Op], set[Tensor]]:
    """The ops that compute from shapes alone, and the tensors whose shape no value decides."""
    ops, known = set[Op](), {tensor for tensor in graph.tensors if tensor.data is not None}
    fixed, from_shapes = (
        {*graph.inputs, *known, *(t for t in graph.tensors if t.is_variable)},
        set[Tensor](),
    )
    for op in graph.ops:
        if not fixed.issuperset(op.operands):
            continue
        is_known = known.issuperset(op.operands) and not from_shapes.isdisjoint(op.operands)
        is_pure = not (op.callees or op.custom_code or "RANDOM" in op.kind)
        if (op.kind == "SHAPE" or (is_known and is_pure)) and not set(op.outputs) & set(
            graph.outputs
        ):
            ops.add(op)
            for found in (known, from_shapes, fixed):
                found.update(op.outputs)
        elif _has_fixed_outputs(op, known):
            fixed.update(op.outputs)
    return ops, fixed


def _has_fixed_outputs(op: Op, known: set[Tensor]) -> bool:
    """Whole numbers that are computed from values may be sizes, unless they index a table."""
    row = row_of(op)
    if not any(-1 in tensor.signature[1:] for tensor in op.outputs) and row.shape_operand is None:
        return not selects(op) or not any(-1 in tensor.signature for tensor in op.outputs)
    sizes = [t for t in op.operands[row.shape_operand != 0 :] if t.type in ("INT32", "INT64")]
    return not (selects(op) or op.callees) and (row.use == "lookup" or known.issuperset(sizes))


def _settled(
    model: Model, index: int, from_shapes: set[Tensor], fixed: set[Tensor]
) -> dict[Tensor, Tensor]:
    graph, spool, found = model.subgraphs[index], Spool(), {}
    opened = {t for op in graph.ops for t in op.outputs if t in fixed and -1 in t.signature[1:]}
    zeros = (spool.park(np.zeros(t.shape, numpy_type(t.type))) for t in graph.inputs)
    sweep = Sweep(model, index, [Call(nameless_entry(index, graph), tuple(zeros))])
    for stage in list(sweep.stages()) if from_shapes or opened else ():
        wanted = [t for op in stage for t in op.outputs if t in from_shapes or t in opened]
        for values in sweep.values(wanted):
            for tensor, value in values.items():
                extra = {k: v for k, v in tensor.extra.items() if k != "shape_signature"}
                data = np.array(value) if tensor in from_shapes else None
                found[tensor] = replace(tensor, shape=value.shape, data=data, extra=extra)
    return found
