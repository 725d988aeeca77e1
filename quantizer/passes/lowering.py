"""Spells out ops that have no good integer kernel of the wanted width in ops that do."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.ops.table import RELU6, STRIDES
from tflite_quantizer.passes import channels
from tflite_quantizer.passes.editor import Editor
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.kernel_faults import is_strided_pointwise
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils.graph.ir import Op, Tensor

TABLE_SPLIT = 64  # Above this share of the range, the table's error stays under 2%.


def lower_ops(draft: Draft) -> Draft:
    editor = Editor(draft)
    for decision in draft.plan.decisions:
        op, form = decision.op, decision.form
        given = form and form.activations
        if given and (
            not draft.plan.target.has_width(op.kind, given.bits)
            or _outruns_table(op, given.bits, editor)
        ):
            for step in _SPELLINGS[op.kind](op, editor):
                editor.add(step, op, form)
                editor.decisions[step] = editor.decisions[step].becomes(form, decision.reason)
            editor.edited[op] = None
        elif form and given and decision.weights and _loses_stride(op, form, draft.plan.target):
            _stride_first(op, form, editor)
    return editor.done()


def _loses_stride(op: Op, form: Form, target: Target) -> bool:
    devices = filter(None, (target, target.also_on))
    is_named = any("strided_pointwise" in device.support(op.kind).faults for device in devices)
    return is_named and form.kernel == "a8" and is_strided_pointwise(op, replace(form, bits=8))


def _stride_first(op: Op, form: Form, editor: Editor) -> None:
    """GPUs get an integer 1x1 convolution with a stride wrong. A depthwise one picks the pixels."""
    x, strides = op.required(0), {name: op.options[name] for name in STRIDES}
    shape = (*op.outputs[0].shape[:3], x.shape[3])
    extra = (
        {"shape_signature": (*op.outputs[0].signature[:3], shape[3])} if -1 in x.signature else {}
    )
    picked = editor.like(x, "strided", shape=shape, extra=extra)
    editor.observed[picked] = editor.observed[x]
    picking = channels.depthwise(x, np.ones(shape[3]), picked, editor)
    editor.add(
        replace(picking, options={**picking.options, **strides}), op, channels.exact_form(form)
    )
    editor.set_operand(op, 0, picked)
    editor.set_output(op, op.outputs[0], **dict.fromkeys(STRIDES, 1))


def _outruns_table(op: Op, bits: int, editor: Editor) -> bool:
    """The int16 LOG kernel interpolates in a table of 256 steps, and is far off in the first."""
    seen = editor.observed.get(op.required(0)) if op.kind == "LOG" and bits == 16 else None
    return bool(seen and seen.low < seen.high / TABLE_SPLIT and op.outputs[0] in editor.observed)


def _between(like: Tensor, suffix: str, low: float, high: float, editor: Editor) -> Tensor:
    tensor = editor.like(like, suffix)
    editor.observed[tensor] = Observed.spanning(low, high)
    return tensor


def _product(a: Tensor, b: Tensor, result: Tensor) -> Op:
    return Op("MUL", (a, b), (result,), "MulOptions")


def _square(op: Op, editor: Editor) -> list[Op]:
    return [_product(op.required(0), op.required(0), op.outputs[0])]


def _squared_difference(op: Op, editor: Editor) -> list[Op]:
    (result,) = op.outputs
    reach = math.sqrt(editor.observed[result].high)
    difference = _between(result, "difference", -reach, reach, editor)
    subtraction = Op("SUB", op.inputs, (difference,), "SubOptions")
    return [subtraction, _product(difference, difference, result)]


def _hard_swish(op: Op, editor: Editor) -> list[Op]:
    """x * relu6(x + 3) / 6"""
    x, (result,) = op.required(0), op.outputs
    seen = editor.observed[result]
    gate = _between(result, "gate", 0, 6, editor)
    sixfold = _between(result, "sixfold", 6 * seen.low, 6 * seen.high, editor)
    three, sixth = (editor.constant(result, "term", np.array([n], "f4")) for n in (3, 1 / 6))
    options = {"fused_activation_function": RELU6}
    shift = Op("ADD", (x, three), (gate,), "AddOptions", options)
    return [shift, _product(x, gate, sixfold), _product(sixfold, sixth, result)]


def _leaky_relu(op: Op, editor: Editor) -> list[Op]:
    x, (result,) = op.required(0), op.outputs
    slopes = np.full(x.shape[-1:], op.options.get("alpha", 0), np.float32)
    return [Op("PRELU", (x, editor.constant(result, "slopes", slopes)), (result,))]


def _logarithm(op: Op, editor: Editor) -> list[Op]:
    """log(max(x, t)) + log(min(x, t) / t), so that small values get a table of their own."""
    x, (result,) = op.required(0), op.outputs
    seen, lowest = editor.observed[x], editor.observed[result].low
    split = seen.high / TABLE_SPLIT
    bound, inverse = (
        editor.constant(result, "split", np.array([n], "f4")) for n in (split, 1 / split)
    )
    large = _between(result, "large", split, seen.high, editor)
    small = _between(result, "small", seen.low, split, editor)
    share = _between(result, "share", seen.low / split, 1, editor)
    upper = _between(result, "upper", math.log(split), math.log(seen.high), editor)
    lower = _between(result, "lower", lowest - math.log(split), 0, editor)
    return [
        Op("MAXIMUM", (x, bound), (large,)),
        Op("LOG", (large,), (upper,)),
        Op("MINIMUM", (x, bound), (small,)),
        _product(small, inverse, share),
        Op("LOG", (share,), (lower,)),
        Op("ADD", (upper, lower), (result,), "AddOptions"),
    ]


_SPELLINGS: dict[str, Callable[[Op, Editor], list[Op]]] = {
    "LOG": _logarithm,
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": _squared_difference,
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leaky_relu,
}
