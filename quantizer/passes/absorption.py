"""Bias absorption: an offset that a channel always has moves into the next layers' biases."""

import numpy as np

from tflite_quantizer.algorithms.activations.observer import Doubles
from tflite_quantizer.ops.constants import Constant
from tflite_quantizer.ops.table import VALID_PADDING, fused_activation, row_of
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.columns import group_count
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.utils.graph.ir import Tensor

# Offsets move only if this share of the channels gets this many times narrower, which is over
# half a bit. Less is not worth relying on the calibrated range. Round figures, not tuned.
MIN_SHARE, MIN_NARROWING = 0.25, 1.5


def absorb_biases(draft: Draft) -> Draft:
    editor = Editor(draft)
    for decision in draft.plan.decisions:
        if not (decision.is_int8 and decision.bias):
            continue
        (tensor,) = decision.op.outputs
        readers = [editor.decisions.get(op) for op in editor.index.users[tensor]]
        sinks = [reader for reader in readers if reader and _can_restore(reader, tensor)]
        seen = editor.observed.get(tensor)
        is_private = sinks and len(sinks) == len(readers) and tensor not in editor.index.outputs
        if not (is_private and seen and seen.channels and channels.has_rows(decision)):
            continue
        low, high = seen.channels.likely_range()
        # Behind a ReLU, only what a channel never falls below can go.
        offsets = low.clip(0) if fused_activation(decision.op) else (low + high) / 2
        before, after = np.maximum(-low, high), np.maximum(offsets - low, high - offsets)
        if np.mean(before > MIN_NARROWING * after) < MIN_SHARE:
            continue
        shifted = channels.rescaled(tensor, np.ones_like(offsets), editor, offsets)
        editor.set_output(decision.op, shifted)
        _add_to_bias(decision, -offsets, editor)
        for sink in sinks:
            rows = sink.weights[0].rows()
            if row_of(sink.op).use == "depthwise":
                lost = rows.sum(axis=1) * np.repeat(offsets, len(rows) // len(offsets))
            else:
                lost = rows.reshape(len(rows), -1, len(offsets)).sum(axis=1) @ offsets
            editor.set_operand(sink.op, 0, shifted)
            _add_to_bias(sink, lost, editor)
    return editor.done()


def _can_restore(decision: Decision, tensor: Tensor) -> bool:
    """Whether a bias can make up for an offset on this input: padding would not have it."""
    op, use = decision.op, row_of(decision.op).use
    if not (decision.bias and decision.is_static and channels.has_columns(decision, tensor)):
        return False
    if use == "dense":
        return True
    kernel = decision.weights[0].constant.shape[1:3]
    is_unpadded = kernel == (1, 1) or op.options.get("padding") == VALID_PADDING
    is_plain = use == "convolution" and group_count(decision, tensor) == 1
    return is_unpadded and (is_plain or use == "depthwise")


def _add_to_bias(decision: Decision, amounts: Doubles, editor: Editor) -> None:
    layout = row_of(decision.op).weights
    assert layout and layout.bias
    old = editor.current(decision.op).required(layout.bias)
    values = (editor.constants.get(old) or Constant(old, old.shape)).floats().ravel() + amounts
    editor.set_operand(
        decision.op, layout.bias, editor.constant(old, "shifted", values.astype("f4"))
    )
