"""How a positive gain on each channel (the last axis) of a tensor passes through ops.

An op either *carries* the gain from some operands to its output, or *absorbs* it in a constant.
"""

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.activations.gains import Reader
from tflite_quantizer.algorithms.activations.observer import Channels, Doubles, Observed
from tflite_quantizer.algorithms.grid import PER_CHANNEL, PER_TENSOR
from tflite_quantizer.algorithms.registry import MIN_MAX
from tflite_quantizer.ops.constants import integers
from tflite_quantizer.ops.table import (
    NO_ACTIVATION,
    RELU,
    RELU6,
    STRIDES,
    VALID_PADDING,
    fused_activation,
    row_of,
)
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.columns import group_count, source_of
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.graph.ir import Op, Tensor

SAMPLED_ROWS = 96  # Of a weight, to estimate its column sizes within about a tenth.
RESCALED = "/rescaled"  # Ends the name of a tensor that holds gain * x + offset in each channel.


def carriers(op: Op, editor: Editor) -> list[int] | None:
    """The operands that must have a gain for the output to have it, or None if none would do.

    Constants among them are simply multiplied.
    """
    if len(op.outputs) != 1 or not op.outputs[0].shape or fused_activation(op) > RELU:
        return None
    row, channels = row_of(op), op.outputs[0].shape[-1:]
    if row.gain == "all":
        wide = all(t in editor.constants or t.shape[-1:] == channels for t in op.operands)
        return [0, 1] if wide else None
    if row.gain == "any" and op.inputs[0] is not op.inputs[1]:
        # One factor is enough. Of a gated product, take the value and not the gate.
        ranked = sorted(range(2), key=lambda i: _gate_likeness(op.required(i), editor))
        chosen = op.required(ranked[0])
        return ranked[:1] if chosen in editor.constants or chosen.shape[-1:] == channels else None
    if row.gain != "first" or op.required(0).shape[-1:] != channels:
        return None
    if row.sums or op.kind == "PAD":
        given, rank = integers(op.operand(1)), len(op.required(0).shape)
        if given is None or (row.sums and rank - 1 in [axis % rank for axis in given]):
            return None
    return [0]


def _gate_likeness(tensor: Tensor, editor: Editor) -> tuple[int, int]:
    """Orders a product's factors: constants, then large tensors, then linear layers' outputs."""
    if tensor in editor.constants or tensor in editor.gates:
        return 0, 0
    producer = editor.index.producers.get(tensor)
    is_linear = producer and row_of(producer).weights and fused_activation(producer) <= RELU
    return -tensor.size + (1 << 62), 0 if is_linear else 1


def has_rows(decision: Decision | None, allow_relu6: bool = False) -> bool:
    """Whether the op's weights and bias can absorb a gain on its output."""
    if not decision or not source_of(decision) or decision.weights[0].flipped:
        return False
    layout, op = row_of(decision.op).weights, decision.op
    has_bias = layout and layout.bias and op.operand(layout.bias)
    allowed = (NO_ACTIVATION, RELU, *([RELU6] if allow_relu6 else []))
    return fused_activation(op) in allowed and bool(decision.bias or not has_bias)


def has_columns(decision: Decision | None, tensor: Tensor) -> bool:
    """Whether the op's weights can absorb a gain on this input."""
    return bool(decision and source_of(decision) is tensor and not decision.weights[0].flipped)


def scale_rows(decision: Decision, gains: Doubles, editor: Editor) -> None:
    (weight,), layout = decision.weights, row_of(decision.op).weights
    shape = [-1 if axis == weight.axis else 1 for axis in range(len(weight.constant.shape))]
    editor.multiply(decision.op, weight.operand, gains.reshape(shape))
    if decision.bias and layout and layout.bias:
        editor.multiply(decision.op, layout.bias, gains)


def undo_in_columns(decision: Decision, gains: Doubles, editor: Editor) -> None:
    (weight,), source = decision.weights, source_of(decision)
    assert source is not None
    groups, rank, inverse = group_count(decision, source), len(weight.constant.shape), 1 / gains
    if row_of(decision.op).use == "depthwise":
        factor = np.repeat(inverse, weight.channels // groups)
    elif groups > 1:
        factor = np.repeat(inverse.reshape(groups, 1, 1, -1), weight.channels // groups, axis=0)
    else:
        factor = inverse[:, None] if weight.axis == rank - 1 else inverse
    editor.multiply(decision.op, weight.operand, factor)


def as_reader(decision: Decision) -> Reader | None:
    """None for an op that keeps groups of channels apart, or whose weights stay float."""
    (weight,), source, form = decision.weights, source_of(decision), decision.form
    if not source or group_count(decision, source) > 1 or not form or form.is_float16:
        return None
    rows = weight.constant.sample(SAMPLED_ROWS, weight.axis)
    rows = rows.reshape(len(rows), -1, source.shape[-1])
    return Reader(rows, form.spec.highest, form.block == PER_TENSOR)


def useful(tensor: Tensor, editor: Editor) -> Channels | None:
    """The statistics of each channel, cut to the values that its readers can tell apart."""
    seen, span = editor.observed.get(tensor), editor.draft.bounds.useful(tensor)
    if not (seen and seen.channels and span) or len(seen.channels.low) != tensor.shape[-1]:
        return None
    low, high = (np.clip(end, *span) for end in (seen.channels.low, seen.channels.high))
    return replace(seen.channels, low=low, high=high)


def with_gains(old: Channels, gains: Doubles, offsets: Doubles | float = 0) -> Channels:
    low, high = ((end - offsets) * gains for end in old.likely_range())
    mean = (old.mean - offsets) * gains
    squares = (old.variance * gains**2 + mean**2) * old.count
    return Channels(low, high, mean * old.count, squares, old.count, is_likely=True)


def rescaled(
    tensor: Tensor, gains: Doubles, editor: Editor, offsets: Doubles | float = 0
) -> Tensor:
    """A tensor for gains * (x - offsets), with statistics to match."""
    new = replace(tensor, name=tensor.name.removesuffix(RESCALED) + RESCALED)
    if (seen := editor.observed.get(tensor)) and (old := seen.channels):
        channels = with_gains(old, gains, offsets)
        low, high = float(channels.low.min()), float(channels.high.max())
        editor.observed[new] = Observed.spanning(low, high, channels)
    return new


def multiplication(source: Tensor, factors: Doubles, result: Tensor, editor: Editor) -> Op:
    constant = editor.constant(result, "gains", factors.astype(np.float32))
    return Op("MUL", (source, constant), (result,), "MulOptions")


def depthwise(
    source: Tensor,
    factors: Doubles,
    result: Tensor,
    editor: Editor,
    bias: float = 0,
    activation: int = NO_ACTIVATION,
) -> Op:
    """A multiplication as a 1x1 layer. With a scale for each channel, its factors stay exact."""
    weights = editor.constant(result, "gains", factors.astype(np.float32).reshape(1, 1, 1, -1))
    biases = editor.constant(result, "bias", np.full(len(factors), bias, np.float32))
    options = dict.fromkeys((*STRIDES, "depth_multiplier"), 1)
    options |= {"padding": VALID_PADDING, "fused_activation_function": activation}
    inputs = source, weights, biases
    return Op("DEPTHWISE_CONV_2D", inputs, (result,), "DepthwiseConv2DOptions", options)


def exact_form(like: Form) -> Form:
    return replace(like, bits=8, block=PER_CHANNEL, algorithm=MIN_MAX, options=())


def add_gains(
    source: Tensor,
    gains: Doubles,
    result: Tensor,
    editor: Editor,
    beside: Op,
    form: Form | None,
    after: bool = False,
) -> Tensor:
    """An NPU takes up to eight times as long for a MUL by a constant as for such a layer."""
    if form and len(source.shape) == 4 and not editor.draft.plan.target.has_float:
        return editor.add(depthwise(source, gains, result, editor), beside, exact_form(form), after)
    return editor.add(multiplication(source, gains, result, editor), beside, form, after)


def fold(
    tensor: Tensor, readers: Collection[Op], editor: Editor, shared: Container[int]
) -> list[Op] | None:
    """The ops that make `tensor`, back to constants that can absorb a gain on it, or None if
    anything but `readers` would see the gain. `shared` is the storage that must not change."""
    op = editor.index.producers.get(tensor)
    if op is None or editor.output(op) is not tensor:
        return None
    if tensor in editor.index.outputs or not set(editor.index.users[tensor]) <= set(readers):
        return None
    if has_rows(decision := editor.decisions.get(op)):
        return [op] if decision and decision.storage not in shared else None
    if (indices := carriers(op, editor)) is None:
        return None
    chain = [op]
    for operand in (op.required(index) for index in indices):
        if operand not in editor.constants:
            earlier = fold(operand, [op], editor, shared)
            if earlier is None or op.inputs.count(operand) > 1:
                return None
            chain += earlier
    return chain


def apply_gains(ops: Iterable[Op], gains: Doubles, editor: Editor) -> dict[Tensor, Tensor]:
    """Give the outputs of `ops` the gains. Returns their new tensors."""
    ops = list(ops)
    new = {op.outputs[0]: rescaled(op.outputs[0], gains, editor) for op in ops}
    for op in ops:
        editor.set_output(op, new[op.outputs[0]])
        if has_rows(decision := editor.decisions.get(op), allow_relu6=True) and decision:
            scale_rows(decision, gains, editor)
            continue
        for index in carriers(op, editor) or ():
            if op.required(index) in editor.constants:
                editor.multiply(op, index, gains)
            elif op.required(index) in new:
                editor.set_operand(op, index, new[op.required(index)])
    return new


def supply(
    tensor: Tensor,
    readers: Sequence[Op],
    gains: Doubles,
    editor: Editor,
    shared: Container[int],
    form: Form | None = None,
) -> Tensor:
    """`tensor` with gains, for `readers`: folded into earlier constants, or else through a MUL."""
    chain = fold(tensor, readers, editor, shared)
    # On integer ops a folded gain needs statistics of the channels of every tensor on its way.
    made = [editor.observed.get(op.outputs[0]) for op in chain or () if editor.is_static(op)]
    if chain and all(seen and seen.channels for seen in made):
        return apply_gains(chain, gains, editor)[tensor]
    return add_gains(tensor, gains, rescaled(tensor, gains, editor), editor, readers[0], form)
