"""Fuses an int8 ReLU into the op before it. On its own it would leave XNNPACK."""

from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.speed import FUSED_ACTIVATIONS, fusion_partner


def fuse_activations(draft: Draft) -> Draft:
    editor = Editor(draft)
    narrow = dict.fromkeys(d.op for d in draft.plan.decisions if d.is_int8)
    for op in narrow:
        if (earlier := fusion_partner(op, editor.index)) and earlier in narrow:
            activation = FUSED_ACTIVATIONS[op.kind]
            editor.set_output(earlier, op.outputs[0], fused_activation_function=activation)
            editor.edited[op] = None
    return editor.done()
