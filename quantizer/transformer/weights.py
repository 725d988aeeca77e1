"""Gives an op its quantized weights: directly, or in weight-only mode through a DEQUANTIZE."""

from collections.abc import Mapping
from dataclasses import replace

from tflite_quantizer.algorithms.grid import PER_TENSOR
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.storage import stored_weights
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.transformer.emitter import Emitter
from tflite_quantizer.transformer.encoding import Encodings
from tflite_quantizer.transformer.lookup import gather_as_lookup
from tflite_quantizer.transformer.versions import dequantize_version, version
from tflite_quantizer.utils.graph.ir import Blocks, Op, Quantization, Tensor
from tflite_quantizer.utils.modelfile.schema import options_table


def rewrite_weights(op: Op, decision: Decision, encodings: Encodings, emitter: Emitter) -> Op:
    """Quantize the weights of an op whose activations stay float."""
    form = decision.form
    assert form is not None
    op = with_weights(op, decision, encodings, emitter)
    if form.mode == "dynamic" and op.kind == "GATHER":
        return gather_as_lookup(op, version("EMBEDDING_LOOKUP", form), emitter)
    if form.mode == "dynamic":
        op = with_options(op, {"asymmetric_quantize_inputs": True})  # Half the error after ReLU.
        needed = version(op.kind, form, *(["dynamic c"] if _has_groups(op) else []))
        op = replace(op, version=max(op.version, needed))
    if not form.is_float16:
        op = _with_plain_bias(op, decision, emitter)
    return op


def with_options(op: Op, wanted: Mapping[str, object]) -> Op:
    """`op` with those of the wanted options that its kind has."""
    table = op.options_type or row_of(op).options
    own = {k: v for k, v in wanted.items() if table and k in options_table(table).fields}
    return replace(op, options_type=table, options={**op.options, **own}) if own else op


def with_weights(op: Op, decision: Decision, encodings: Encodings, emitter: Emitter) -> Op:
    form = decision.form
    assert form is not None
    # Grouped dynamic kernels, and some targets' convolutions, always read a scale per channel.
    by_channel = _has_groups(op) or encodings.target.support(op.kind).scale_per_channel
    repeat = form.block == PER_TENSOR and form.mode != "weight_only" and by_channel
    operands = {}
    for weight in stored_weights(decision, form):
        operands[weight.operand] = _operand(op, weight, form, repeat, encodings, emitter)
        if weight.flipped:
            op = with_options(op, {"adj_y": not op.options.get("adj_y")})
    return op.with_operands(operands)


def _with_plain_bias(op: Op, decision: Decision, emitter: Emitter) -> Op:
    """The decision's bias, which may have been corrected, as a float32 constant. XNNPACK fails to
    load a dynamic op whose bias comes through a DEQUANTIZE, and leaves a weight-only one alone."""
    layout, bias = row_of(op).weights, decision.bias
    if not (bias and layout and layout.bias) or op.operand(layout.bias) is bias.origin:
        return op
    if bias not in emitter.made:
        name = emitter.new_name(bias.origin, "bias")
        data = bias.origin.data if bias.is_view and bias.origin.type == "FLOAT32" else bias.floats()
        emitter.made[bias] = Tensor(name, "FLOAT32", bias.shape, data)
    op = op.with_operands({layout.bias: emitter.made[bias]})
    return replace(op, version=max(op.version, row_of(op).versions.get("bias", 1)))


def _has_groups(op: Op) -> bool:
    """Whether this is a convolution whose filters each see only some of the input channels."""
    if (use := row_of(op).use) == "convolution":
        return op.operands[0].shape[-1:] != op.operands[1].shape[-1:]
    return use == "depthwise"


def _operand(
    op: Op, weight: Weight, form: Form, repeat: bool, encodings: Encodings, emitter: Emitter
) -> Tensor:
    """The tensor that takes the place of a weight."""
    old, shape = op.required(weight.operand), weight.constant.shape
    encoding = encodings.of(weight, form)
    encoding.readers += 1
    direct = form.mode != "weight_only"
    key = (encoding, shape, repeat, direct)
    if key in emitter.made:
        return emitter.made[key]

    tensor_type, quantization = f"INT{form.bits}", None
    if form.is_float16:
        tensor_type = "FLOAT16"
    elif form.block_size:
        grid = (shape[0], shape[1] // form.block_size)
        scales = Tensor(emitter.new_name(old, "scales"), "FLOAT16", grid, encoding.scales)
        quantization = Quantization(blocks=Blocks(scales, form.block_size))
    else:
        count = weight.channels if repeat else encoding.groups
        quantization = Quantization(
            encoding.repeated_scale if repeat else encoding.scales,
            encodings.zero_points(count) if form.symmetric else encoding.zero_points,
            weight.axis if repeat or form.block != PER_TENSOR else 0,
        )
    suffix = tensor_type.lower()
    name = emitter.successor_name(old, suffix) if direct else emitter.new_name(old, suffix)
    tensor = Tensor(name, tensor_type, shape, encoding.codes, quantization)
    if not direct:
        floats = Tensor(emitter.successor_name(old, "dequantized"), "FLOAT32", shape)
        needed = dequantize_version(tensor_type, encoding.groups > 1)
        tensor = emitter.emit("DEQUANTIZE", [tensor], floats, version=needed)
    emitter.made[key] = tensor
    return tensor
