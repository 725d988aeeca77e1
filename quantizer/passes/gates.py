"""Lets channel gains pass swish, hard swish and squeeze-excite, where those cannot stay float.

A swish is x * gate(x). A gain passes through the product, but the gate needs the true x. So the
gate gets a depthwise 1x1 layer ahead of it, whose weights can undo any gain exactly.
"""

from dataclasses import replace
from itertools import permutations

import numpy as np

from tflite_quantizer.algorithms.activations import gains as choice
from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.ops.table import NO_ACTIVATION, RELU6, fused_activation
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.balancing import MIN_IMPROVEMENT_WITH_MUL, balance_channels
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.bounds import SWISH_FLOOR, find_swishes
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.utils.graph.ir import Op, Tensor


def open_gates(draft: Draft) -> Draft:
    editor = Editor(draft)
    for graph in draft.plan.model.subgraphs:
        for gate, product in find_swishes(graph):
            if _is_worth_it(gate, [gate, product], editor):
                seen = _keep_saturation(x := gate.required(0), editor)
                span = Observed.spanning(seen.low, min(seen.high, -SWISH_FLOOR))
                editor.set_operand(gate, 0, _depthwise(x, 1, 0, gate, span, editor))
        for op in (op for op in graph.ops if op.kind == "HARD_SWISH"):
            if _is_worth_it(op, [op], editor):
                _spell_hard_swish(op, editor)
    return editor.done()


def balance_excitations(draft: Draft) -> Draft:
    """Squeeze-excite multiplies each channel by a gate, and so undoes the balance. A depthwise
    layer on the gate, which is tiny, gives the product gains of its own."""
    editor, gates = Editor(draft), set()
    for op in (d.op for d in draft.plan.decisions if d.is_int8 and d.op.kind == "MUL"):
        at = min(range(2), key=lambda index: op.required(index).size)
        gate, (product,) = op.required(at), op.outputs
        is_gate = gate.shape[1:] == (1, 1, *product.shape[3:]) and gate.size < product.size
        maker = editor.index.producers.get(gate)
        if not (is_gate and maker and _is_int8(maker, editor)):
            continue
        if channels.useful(gate, editor) and _is_uneven(product, editor):
            source, factor = _before_factor(maker, editor)
            gates.add(new := _depthwise(source, factor, 0, op, editor.observed[gate], editor))
            editor.set_operand(op, at, new)
    return balance_channels(editor.done(), gates) if gates else draft


def _before_factor(op: Op, editor: Editor) -> tuple[Tensor, float]:
    """A hard sigmoid ends in a product with 1/6, which the depthwise layer can take over."""
    (result,) = op.outputs
    is_private = len(editor.index.users[result]) == 1 and result not in editor.index.outputs
    for x, other in permutations(op.operands) if op.kind == "MUL" and is_private else ():
        factor = editor.constants.get(other)
        if factor and factor.size == 1 and x.shape == result.shape and not fused_activation(op):
            editor.edited[op] = None
            return x, float(factor.floats().item())
    return result, 1


def _is_int8(op: Op, editor: Editor) -> bool:
    return op in editor.decisions and editor.decisions[op].is_int8


def _is_uneven(tensor: Tensor, editor: Editor) -> bool:
    if (seen := channels.useful(tensor, editor)) is None:
        return False
    limits = np.full(len(seen.low), np.inf)
    return choice.for_activations([seen], [], True, MIN_IMPROVEMENT_WITH_MUL, limits) is not None


def _is_worth_it(gate: Op, ops: list[Op], editor: Editor) -> bool:
    x, decisions = gate.required(0), editor.decisions
    layer = decisions.get(maker) if (maker := editor.index.producers.get(x)) else None
    is_private = set(editor.index.users[x]) == set(ops) and x not in editor.index.outputs
    if not (layer and is_private and len(x.shape) == 4 and channels.has_rows(layer)):
        return False
    if fused_activation(layer.op) or not all(_is_int8(op, editor) for op in (layer.op, *ops)):
        return False
    if not channels.useful(x, editor) or layer.storage in editor.shared:
        return False
    is_spelt_anyway = not editor.draft.plan.target.has_width(gate.kind, 8)
    return is_spelt_anyway or _is_uneven(x, editor)


def _keep_saturation(x: Tensor, editor: Editor) -> Observed:
    """The spelt-out ops no longer show that x may be clipped from below, so its statistics must."""
    seen, (low, _) = editor.observed[x], editor.draft.bounds.useful(x) or (0, 0)
    editor.observed[x] = replace(seen, low=low, channels=channels.useful(x, editor))
    return editor.observed[x]


def _spell_hard_swish(op: Op, editor: Editor) -> None:
    """u * relu6(6 u + 3), where the layer before it makes u = x / 6."""
    x = op.required(0)
    sixth = np.full(x.shape[-1], 1 / 6)
    _keep_saturation(x, editor)
    layer, u = editor.decisions[editor.index.producers[x]], editor.like(x, "sixth")
    editor.observed[u] = editor.observed[channels.rescaled(x, sixth, editor)]
    editor.set_output(layer.op, u)
    channels.scale_rows(layer, sixth, editor)
    gate = _depthwise(u, 6, 3, op, Observed.spanning(0, 6), editor, RELU6)
    editor.edited[op] = replace(
        op, kind="MUL", inputs=(u, gate), options_type="MulOptions", options={}, version=1
    )


def _depthwise(
    x: Tensor,
    weight: float,
    bias: float,
    before: Op,
    seen: Observed,
    editor: Editor,
    activation: int = NO_ACTIVATION,
) -> Tensor:
    result, width, form = editor.like(x, "gate"), x.shape[-1], editor.decisions[before].form
    assert form is not None
    editor.observed[result] = seen
    layer = channels.depthwise(x, np.full(width, weight), result, editor, bias, activation)
    return editor.add(layer, before, channels.exact_form(form))
