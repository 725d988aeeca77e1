"""Pins an open batch axis, as Keras exports it, to its stored length for targets without
run-time shapes."""

from dataclasses import replace

import numpy as np

from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Op, Tensor

# An open axis is stored as 1, which is untrue after an op that multiplies it.
_KEEP_SIZE = ("RESHAPE", "CONCATENATION", "PACK")
_MULTIPLY = ("SPACE_TO_BATCH_ND", "TILE")
# The operand that spells out the result's shape, which Keras computes from the batch.
_SHAPE_OPERANDS = {"RESHAPE": 1, "TRANSPOSE_CONV": 0}


def pin_batch(draft: Draft) -> Draft:
    """Does nothing if the model has no open axis, or others than the batch."""
    model = draft.output
    editor, tensors = GraphEditor(model), (t for graph in model.subgraphs for t in graph.tensors)
    new = {t: replace(t, extra=_without_signature(t)) for t in tensors if -1 in t.signature}
    if not new or any(-1 in t.signature[1:] for t in new):
        return draft
    if not all(_stored_shape_holds(op) for op in model.ops() if new.keys() & op.outputs):
        return draft
    editor.swapped |= new
    from_shapes: set[Tensor | None] = set()
    for op in model.ops():
        computed = {tensor for tensor in op.operands if tensor.data is None}
        if op.kind == "SHAPE" or (computed and computed <= from_shapes):
            from_shapes.update(op.outputs)
        if op.kind in _SHAPE_OPERANDS and op.operand(at := _SHAPE_OPERANDS[op.kind]) in from_shapes:
            shape = np.array(op.outputs[0].shape, "<i4")
            editor.set_operand(op, at, Tensor(op.required(at).name, "INT32", shape.shape, shape))
    pinned = editor.finish(lambda op: op.outputs and from_shapes.issuperset(op.outputs))
    warning = f"{draft.plan.target.name} needs fixed shapes, so the batch keeps its stored size"
    return replace(draft, output=pinned).warned(warning)


def _without_signature(tensor: Tensor) -> dict[str, object]:
    return {key: value for key, value in tensor.extra.items() if key != "shape_signature"}


def _stored_shape_holds(op: Op) -> bool:
    sources = op.operands[:1] if op.kind == "RESHAPE" else op.operands
    if op.kind in _KEEP_SIZE:
        return sum(tensor.size for tensor in sources) == op.outputs[0].size
    return op.kind not in _MULTIPLY
