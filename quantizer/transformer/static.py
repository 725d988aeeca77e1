"""Completes an op whose activations are integers: weights, bias, options and version."""

import math
from dataclasses import replace

import numpy as np

from tflite_quantizer.ops.row import Domain
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.formats import Format, Formats
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.targets.versions import features, version
from tflite_quantizer.transformer.conversions import in_format
from tflite_quantizer.transformer.emitter import Emitter
from tflite_quantizer.transformer.encoding import Encodings
from tflite_quantizer.transformer.recurrent import RECURRENT_REWRITES, Seen
from tflite_quantizer.transformer.weights import with_options, with_weights
from tflite_quantizer.utils.graph.ir import Op, Quantization, Tensor
from tflite_quantizer.utils.modelfile.schema import TYPES

INT16_OPTIONS = {
    "pot_scale_int16": False,  # Otherwise scales that happen to be powers of two fail.
    "quantized_bias_type": TYPES.number("INT64"),  # Otherwise the accumulator has 32 bits.
}
MIN_GAIN = 2.0**-28  # The least requantization multiplier. Kernels cannot shift further.


def rewrite_static(op: Op, decision: Decision, encodings: Encodings, emitter: Emitter) -> Op:
    """`op` is the decision's op on integer activations."""
    form, layout = decision.form, row_of(op).weights
    assert form and form.activations
    if op.kind in RECURRENT_REWRITES:
        op = RECURRENT_REWRITES[op.kind](op, encodings.observed, emitter)
    elif decision.weights and layout and layout.is_table:
        op = _with_table(op, decision, encodings, emitter)
    elif decision.weights:
        op = _with_weights_and_bias(op, decision, encodings, emitter)
    elif row_of(op).domain or op.kind == "NEG":
        op = _guarded(op, decision, emitter)
    elif op.kind == "CAST":
        op = with_options(op, {"out_data_type": TYPES.number(op.outputs[0].type)})
    if form.activations.bits == 16:
        op = with_options(op, INT16_OPTIONS)
    use = features(decision.op, form, bool(decision.weights))
    if op.kind == "MUL" and math.prod(map(_scale, op.operands)) >= _scale(op.outputs[0]):
        use |= {"amplifies"}
    return replace(op, version=max(op.version, version(op.kind, use)))


def _scale(tensor: Tensor) -> float:
    given = Format.of(tensor)
    assert given is not None
    return given.scale


def _with_table(op: Op, decision: Decision, encodings: Encodings, emitter: Emitter) -> Op:
    """A lookup copies codes, so the table takes the format of the result."""
    (weight,), given = decision.weights, Format.of(op.outputs[0])
    old = op.inputs[weight.operand]
    assert given and old
    key = (weight.constant.key, weight.constant.shape, given)
    if key not in emitter.made:
        table = in_format(old, given, emitter.successor_name(old, "int8"))
        emitter.made[key] = replace(table, data=encodings.table(weight).codes)
    return op.with_operands({weight.operand: emitter.made[key]})


def _with_weights_and_bias(
    op: Op, decision: Decision, encodings: Encodings, emitter: Emitter
) -> Op:
    (weight,), form, layout = decision.weights, decision.form, row_of(op).weights
    assert form and form.activations and layout
    source, encoding = op.inputs[layout.source], encodings.of(weight, form)
    assert source is not None
    encoding.raise_floor(np.float64(MIN_GAIN * _scale(op.outputs[0]) / _scale(source)))
    is_shared = encoding.readers > 0
    op = with_weights(op, decision, encodings, emitter)
    # XNNPACK's weight cache mixes up ops that share weights and have no bias to tell them apart.
    # CMSIS-NN's int16 kernels crash without one.
    is_needed = layout.needs_bias or (row_of(op).is_convolution and form.activations.bits == 16)
    if layout.bias is None or not (decision.bias or is_needed or is_shared):
        return op
    values = decision.bias.finite_floats() if decision.bias else np.zeros(1, np.float32)
    bias_type = "INT32" if form.activations.bits == 8 else "INT64"
    weights = op.inputs[weight.operand]
    assert weights and weights.quantization and weights.quantization.scale is not None
    count = weights.quantization.scale.nbytes // 4
    values = np.broadcast_to(values.ravel(), weight.channels)
    correct = encodings.corrects(weight, form)
    bits = encodings.target.bias_bits
    bias = encoding.add_bias(values, _scale(source), bias_type, bits, count, correct)
    quantization = Quantization(bias.scales, encodings.zero_points(count))
    name = emitter.new_name(op.operand(layout.bias) or op.outputs[0], "bias")
    tensor = Tensor(name, bias_type, (weight.channels,), bias.codes, quantization)
    return op.with_operands({layout.bias: tensor})


def guard_float(op: Op, source: Op, formats: Formats, seen: Seen, emitter: Emitter) -> Op:
    """Keep a float op's operand positive, if an integer op may have rounded it to zero."""
    index = (row_of(op).domain or Domain(0)).operand
    operand, original = op.operands[index], source.operands[index]
    if original not in formats.made or original not in seen or seen[original].low <= 0:
        return op
    least = np.array([formats.made[original].scale / 2], "<f4")
    shape = (1,) * min(len(operand.shape), 1)
    bound = Tensor(emitter.new_name(operand, "least"), "FLOAT32", shape, least)
    guarded = replace(operand, name=emitter.new_name(operand, "positive"))
    return op.with_operands({index: emitter.emit("MAXIMUM", [operand, bound], guarded)})


def _guarded(op: Op, decision: Decision, emitter: Emitter) -> Op:
    """Put a MAXIMUM ahead of the op. Rounding can take an operand out of the op's domain, and NEG
    wraps around at the lowest code, which any value below the calibrated range takes."""
    domain = row_of(op).domain
    index = domain.operand if domain else 0
    operand = op.operands[index]
    given = Format.of(operand)
    assert given and decision.form
    limits = np.iinfo(given.type.lower())
    code = min(given.zero_point + domain.is_strict, limits.max) if domain else limits.min + 1
    if operand.data is not None or code == limits.min:
        return op
    name, shape = emitter.new_name(operand, "least"), (1,) * min(len(operand.shape), 1)
    bound = Tensor(name, given.type, shape, np.array([code], limits.dtype), given.quantization())
    guarded = in_format(operand, given, emitter.new_name(operand, "positive"))
    needed = version("MAXIMUM", features(op, decision.form, has_weights=False))
    emitter.emit("MAXIMUM", [operand, bound], guarded, version=needed)
    return op.with_operands({index: guarded})
