"""Gives an op its quantized weights: directly, or in weight-only mode through a DEQUANTIZE."""

from collections.abc import Mapping
from dataclasses import replace

from tflite_quantizer.algorithms.float16 import to_float16
from tflite_quantizer.algorithms.grid import PER_TENSOR
from tflite_quantizer.ops.table import ACTIVATION_OPS, NO_ACTIVATION, fused_activation, row_of
from tflite_quantizer.planning.kernel_faults import has_groups
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.planning.storage import stored_weights
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.targets.versions import dequantize_version, features, version
from tflite_quantizer.transformer.emitter import Emitter
from tflite_quantizer.transformer.encoding import Encodings
from tflite_quantizer.transformer.lookup import gather_as_lookup
from tflite_quantizer.utils.graph.ir import Blocks, Op, Quantization, Tensor
from tflite_quantizer.utils.modelfile.schema import options_table


def rewrite_weights(op: Op, decision: Decision, encodings: Encodings, emitter: Emitter) -> Op:
    """Quantize the weights of an op whose activations stay float."""
    form = decision.form
    assert form is not None
    op = with_weights(op, decision, encodings, emitter)
    use = features(decision.op, form) | ({"c"} if has_groups(op) else set())
    if form.mode == "dynamic" and op.kind == "GATHER":
        resizes = encodings.target.resizes and not encodings.target.fixed_shapes
        return gather_as_lookup(op, version("EMBEDDING_LOOKUP", use), resizes, emitter)
    if form.mode == "dynamic":
        op = with_options(op, {"asymmetric_quantize_inputs": True})  # Half the error after ReLU.
        op = replace(op, version=max(op.version, version(op.kind, use)))
    if form.block_size and fused_activation(op):
        op = _with_separate_activation(op, decision, emitter)
    return (_with_half_bias if form.is_float16 else _with_plain_bias)(op, decision, emitter)


def with_options(op: Op, wanted: Mapping[str, object]) -> Op:
    """`op` with those of the wanted options that its kind has."""
    table = op.options_type or row_of(op).options
    own = {k: v for k, v in wanted.items() if table and k in options_table(table).fields}
    return replace(op, options_type=table, options={**op.options, **own}) if own else op


def with_weights(op: Op, decision: Decision, encodings: Encodings, emitter: Emitter) -> Op:
    form = decision.form
    assert form is not None
    # Grouped dynamic kernels, and some targets' convolutions, always read a scale per channel.
    by_channel = has_groups(op) or encodings.target.support(op.kind).scale_per_channel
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


def _with_half_bias(op: Op, decision: Decision, emitter: Emitter) -> Op:
    """TFLite 2.19 and LiteRT 1.1 to 1.3 fail on float16 filters beside a float32 bias, or get them
    wrong."""
    layout, bias = row_of(op).weights, decision.bias
    if not (bias and layout and layout.bias and row_of(op).is_convolution):
        return op
    if bias.origin.type == "FLOAT16" and bias.origin.data is not None:
        return op
    if (key := (bias.key, "FLOAT16")) not in emitter.made:
        halves = to_float16(bias.finite_floats())
        stored = Tensor(emitter.new_name(bias.origin, "float16"), "FLOAT16", bias.shape, halves)
        floats = Tensor(emitter.new_name(bias.origin, "bias"), "FLOAT32", bias.shape)
        needed = dequantize_version("FLOAT16")
        emitter.made[key] = emitter.emit("DEQUANTIZE", [stored], floats, version=needed)
    return op.with_operands({layout.bias: emitter.made[key]})


def _with_separate_activation(op: Op, decision: Decision, emitter: Emitter) -> Op:
    """Up to LiteRT 2.3, the builtin kernel for blocks skips a fused one."""
    result, *others = op.outputs
    linear = emitter.like(result, "linear")
    emitter.insert(
        Op(ACTIVATION_OPS[fused_activation(op)], (linear,), (result,)), decision.op, True
    )
    plain = with_options(op, {"fused_activation_function": NO_ACTIVATION})
    return replace(plain, outputs=(linear, *others))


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

    tensor_type, quantization = f"INT{form.stored_bits}", None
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
        # GPUs take a filter's channels, but not the version that declares them.
        declared = encoding.groups > 1 and not row_of(op).is_convolution
        needed = dequantize_version(tensor_type, declared)
        tensor = emitter.emit("DEQUANTIZE", [tensor], floats, version=needed)
    emitter.made[key] = tensor
    return tensor
