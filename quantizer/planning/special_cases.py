"""Integer kernels that are right for only some uses of their op."""

from collections.abc import Callable, Sequence

from tflite_quantizer.ops.constants import integers
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.targets.profile import CPU, Target
from tflite_quantizer.utils.graph.ir import Op

Check = Callable[[Op, Sequence[Weight], Form, Target], str | None]

_RELU, _TANH = 1, 4  # Values of fused_activation_function.
_LSTM_LAYER_NORM, _LSTM_EXTRAS = range(20, 24), (9, 10, 11, 16)  # Peepholes and projection.
_MICRO_SOFTMAX_SUM = 512  # A larger sum of exponentials asks for a shift beyond 31 bits.


def _needs_constant_weights(op: Op, weights: Sequence[Weight], form: Form, _: Target) -> str | None:
    # A product of two activations sometimes comes as a FULLY_CONNECTED without bias.
    is_product = op.kind == "FULLY_CONNECTED" and op.operand(2) is None and form.kernel == "a8"
    return None if weights or is_product else "its integer kernel needs constant weights"


def _lstm(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> str | None:
    if any(op.operand(index) for index in _LSTM_LAYER_NORM):
        return "the ranges inside a layer-normalized LSTM cannot be observed"
    if op.options.get("fused_activation_function") != _TANH:
        return "its integer kernel knows only tanh"
    if target.is_micro and (op.operand(1) is None or any(map(op.operand, _LSTM_EXTRAS))):
        return "micro has no LSTM with peepholes, a projection or coupled gates"
    return _needs_constant_weights(op, weights, form, target)


def _svdf(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> str | None:
    if op.options.get("fused_activation_function") != _RELU:
        return "its integer kernel knows only ReLU"
    return _needs_constant_weights(op, weights, form, target)


def _cast(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> str | None:
    if op.operands[0].type not in ("BOOL", "INT32", "INT64") or not target.integer_only:
        return "it converts between types"
    return None


def _space_to_batch(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> str | None:
    padding = integers(op.operand(2))
    if target.is_micro and (padding is None or any(padding)):
        return "micro pads it with the wrong value"
    return None


def _softmax(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> str | None:
    length = op.operands[0].shape[-1] if op.operands[0].shape else 1
    if target.is_micro and form.kernel == "a8" and length >= _MICRO_SOFTMAX_SUM:
        return "micro's int8 kernel aborts on a flat row of this length"
    return None


def _composite(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> str | None:
    if target is CPU and op.options.get("name") != "odml.npu_call":
        return "the runtime may replace it with a float kernel"
    return None


STATIC_OBSTACLES: dict[str, Check] = {
    "FULLY_CONNECTED": _needs_constant_weights,
    "CONV_2D": _needs_constant_weights,
    "DEPTHWISE_CONV_2D": _needs_constant_weights,
    "TRANSPOSE_CONV": _needs_constant_weights,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "SVDF": _svdf,
    "CAST": _cast,
    "SOFTMAX": _softmax,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "STABLEHLO_COMPOSITE": _composite,
}
