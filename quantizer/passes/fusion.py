"""Fuses an int8 ReLU into the op before it. On its own it would leave XNNPACK."""

from tflite_quantizer.passes.channels import NO_ACTIVATION, RELU, RELU6, activation
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.plan import Plan

_ACTIVATIONS = {"RELU": RELU, "RELU6": RELU6}
_FUSING = ("ADD", "SUB", "MUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def fuse_activations(plan: Plan) -> Plan:
    editor = Editor(plan)
    narrow = {d.op for d in plan.decisions if d.form and d.form.kernel == "a8"}
    for op in (d.op for d in plan.decisions if d.op in narrow and d.op.kind in _ACTIVATIONS):
        between = op.required(0)
        earlier = editor.producers.get(between)
        is_private = len(editor.users[between]) == 1 and between not in editor.exposed
        if not (earlier and earlier in narrow and earlier.options_type and is_private):
            continue
        if earlier.kind in _FUSING and activation(earlier) == NO_ACTIVATION:
            editor.set_output(
                earlier, op.outputs[0], fused_activation_function=_ACTIVATIONS[op.kind]
            )
            editor.remove(op)
    return editor.finish()
