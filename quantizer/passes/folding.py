"""Folds a constant gain into the rows of the layer before it, as for a transformer's LayerScale."""

from collections import Counter

import numpy as np

from tflite_quantizer.algorithms.grid import PER_TENSOR
from tflite_quantizer.ops.table import NO_ACTIVATION, fused_activation, row_of
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.editor import Editor, untouchable
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.speed import gains_after_layers
from tflite_quantizer.utils.graph.ir import Op, Tensor


def fold_gains(draft: Draft) -> Draft:
    """Each row has its own scale, so the codes stay as they would have been."""
    editor, decisions = Editor(draft), draft.plan.decisions
    uses = Counter(weight.constant.storage for d in decisions for weight in d.weights)
    fixed = untouchable(decisions)
    for layer, product, factor in gains_after_layers(draft.plan):
        op, form, (between,) = layer.op, layer.form, layer.op.outputs
        own = editor.decisions.get(product)
        is_private = len(editor.index.users[between]) == 1 and between not in editor.index.outputs
        is_linear = channels.has_rows(layer) and fused_activation(op) == NO_ACTIVATION
        has_own_rows = uses[layer.storage] == 1 and layer.storage not in fixed
        if not (is_private and is_linear and has_own_rows and form) or form.block == PER_TENSOR:
            continue
        if ((own and own.form and own.form.activations) or None) != form.activations:
            continue
        activation, gains = fused_activation(product), factor.floats().ravel()
        if activation == NO_ACTIVATION or (row_of(op).fuses and op.options_type):
            options = {"fused_activation_function": activation} if activation else {}
            editor.set_output(op, _without(product, between, editor), **options)
            channels.scale_rows(layer, gains.astype(float), editor)
    return editor.done()


def _without(product: Op, between: Tensor, editor: Editor) -> Tensor:
    """Removes the MUL, and returns what the layer must make. If it added axes, a RESHAPE does."""
    (result,), editor.edited[product] = product.outputs, None
    if result.shape == between.shape:
        return result
    scaled = editor.like(between, "scaled")
    if result in editor.observed:
        editor.observed[scaled] = editor.observed[result]
    shape = editor.constant(result, "shape", np.array(result.signature, "<i4"))
    editor.edited[product] = Op(
        "RESHAPE", (scaled, shape), (result,), position=product.position, identity=product.identity
    )
    return scaled
