"""An open batch axis, as Keras exports it, for targets that go by the shapes in the file."""

import math
from collections.abc import Callable
from dataclasses import replace

from tflite_quantizer.ops.constants import integers
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.utils.graph.edit import GraphEditor
from tflite_quantizer.utils.graph.ir import Op, Tensor

# By how much an op multiplies the batch, given its second operand.
_BATCH_FACTORS: dict[str, Callable[[list[int]], float]] = {
    "SPACE_TO_BATCH_ND": math.prod,
    "BATCH_TO_SPACE_ND": lambda blocks: 1 / math.prod(blocks),
    "TILE": lambda repeats: repeats[0],
}


def correct_batches(draft: Draft) -> Draft:
    """An open axis is stored as 1, which is untrue after an op that multiplies it."""
    editor = GraphEditor(draft.output)
    for op in draft.output.ops():
        operands = [editor.swapped.get(tensor, tensor) for tensor in op.operands]
        for tensor in (t for t in op.outputs if _has_open_batch(t)):
            batch = _batch(op, operands, tensor)
            if batch and batch != tensor.shape[0]:
                editor.swapped[tensor] = replace(tensor, shape=(batch, *tensor.shape[1:]))
    return replace(draft, output=editor.finish(lambda op: False))


def _has_open_batch(tensor: Tensor) -> bool:
    return tensor.signature[:1] == (-1,) and -1 not in tensor.signature[1:]


def _batch(op: Op, operands: list[Tensor], result: Tensor) -> int | None:
    row, opened = row_of(op), [tensor for tensor in operands if _has_open_batch(tensor)]
    if not opened or not (rest := math.prod(result.shape[1:])):
        return None
    if row.layout or row.joins:
        return sum(t.size for t in (operands if row.joins else operands[:1])) // rest
    if row.use == "dense":
        return operands[0].size // operands[1].shape[1] * operands[1].shape[0] // rest
    batch = max(tensor.shape[0] for tensor in opened)
    if op.kind not in _BATCH_FACTORS:
        return batch
    factors = integers(op.operand(1))
    return int(batch * _BATCH_FACTORS[op.kind](factors) + 0.5) if factors and all(factors) else None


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
    pinned = editor.finish(lambda op: False)
    warning = f"{draft.plan.target.name} needs fixed shapes, so the batch keeps its stored size"
    return replace(draft, output=pinned).warned(warning)


def _without_signature(tensor: Tensor) -> dict[str, object]:
    return {key: value for key, value in tensor.extra.items() if key != "shape_signature"}


def _stored_shape_holds(op: Op) -> bool:
    row = row_of(op)
    if row.layout or row.joins:
        return sum(t.size for t in op.operands[: None if row.joins else 1]) == op.outputs[0].size
    return op.kind not in _BATCH_FACTORS or integers(op.operand(1)) is not None
