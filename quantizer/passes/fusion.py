"""Fuses an int8 ReLU into the op before it. On its own it would leave XNNPACK."""

from tflite_quantizer.ops.table import NO_ACTIVATION, RELU, RELU6, fused_activation, row_of
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.draft import Draft

_ACTIVATIONS = {"RELU": RELU, "RELU6": RELU6}


def fuse_activations(draft: Draft) -> Draft:
    editor = Editor(draft)
    narrow = {d.op for d in draft.plan.decisions if d.is_int8}
    for op in (d.op for d in draft.plan.decisions if d.op in narrow and d.op.kind in _ACTIVATIONS):
        between = op.required(0)
        earlier = editor.index.producers.get(between)
        is_private = len(editor.index.users[between]) == 1 and between not in editor.index.outputs
        if not (earlier and earlier in narrow and earlier.options_type and is_private):
            continue
        if row_of(earlier).fuses and fused_activation(earlier) == NO_ACTIVATION:
            editor.set_output(
                earlier, op.outputs[0], fused_activation_function=_ACTIVATIONS[op.kind]
            )
            editor.edited[op] = None
    return editor.done()
