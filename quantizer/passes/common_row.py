"""Takes what all rows of an output projection have in common out of its weights.

Some language models keep one row, far larger than what tells tokens apart, in every row of their
head. It shifts all logits alike, and would use up most of the grid.
"""

import numpy as np

from tflite_quantizer.ops.table import fused_activation, row_of
from tflite_quantizer.passes.channels import SAMPLED_ROWS
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.plan import Decision, Plan
from tflite_quantizer.utils.graph.ir import Op
from tflite_quantizer.utils.grouping import group_by

# Of the rows' energy. From here on the rest gains a bit. Below a half, the rows of frequent tokens,
# which lie far from the mean, were seen to grow.
MIN_SHARE = 0.75


def _heads(plan: Plan) -> list[Decision]:
    outputs = {tensor for graph in plan.model.subgraphs for tensor in graph.outputs}

    def is_head(d: Decision) -> bool:
        is_plain = row_of(d.op).use == "dense" and not (fused_activation(d.op) or d.is_static)
        return is_plain and d.op.outputs[0] in outputs and "rotation" in d.steps

    def has_common_row(d: Decision) -> bool:
        rows = d.weights[0].constant.sample(SAMPLED_ROWS)
        return bool(np.square(rows.mean(axis=0)).mean() > MIN_SHARE * np.square(rows).mean())

    readers = group_by((d for d in plan.decisions if d.weights), lambda d: d.storage).values()
    return [d for own in readers if all(map(is_head, own)) and has_common_row(own[0]) for d in own]


def split_common_rows(draft: Draft) -> Draft:
    """A float layer of that one row computes the shift, and an ADD restores it."""
    if not (heads := _heads(draft.plan)):
        return draft
    editor = Editor(draft)
    for head in heads:
        op, (result,) = head.op, head.op.outputs
        row = head.weights[0].constant.sample(SAMPLED_ROWS).mean(axis=0, keepdims=True)
        editor.subtract(op, 1, row)
        editor.set_output(op, rest := editor.like(result, "rest"))
        extra = {"shape_signature": (*result.signature[:-1], 1)}
        shift = editor.like(result, "shift", shape=(*result.shape[:-1], 1), extra=extra)
        operands = op.required(0), editor.constant(result, "common_row", row), None
        layer = Op(op.kind, operands, (shift,), op.options_type, op.options, op.version)
        editor.add(layer, op)
        editor.add(Op("ADD", (rest, shift), (result,), "AddOptions"), op, after=True)
    return editor.done()
