"""Kernels that are right for only some uses of their op."""

from collections.abc import Callable, Sequence

from tflite_quantizer.algorithms.grid import PER_CHANNEL
from tflite_quantizer.ops.constants import integers
from tflite_quantizer.ops.table import (
    RELU,
    STRIDES,
    TANH,
    fused_activation,
    row_of,
)
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.targets.profile import Fault, Target
from tflite_quantizer.utils.graph.ir import Op

LSTM_LAYER_NORM, LSTM_EXTRAS = range(20, 24), (9, 10, 11, 16)  # The extras: peepholes, projection.
LONG_ROW = 512  # A sum of this many exponentials asks for a shift beyond 31 bits.


def has_groups(op: Op) -> bool:
    """Whether this is a convolution whose filters each see only some of the input channels."""
    if (use := row_of(op).use) == "convolution":
        return op.operands[0].shape[-1:] != op.operands[1].shape[-1:]
    return use == "depthwise"


def is_strided_pointwise(op: Op, form: Form) -> bool:
    is_strided = any(op.options.get(stride, 1) > 1 for stride in STRIDES)
    return form.bits == 8 and is_strided and op.required(1).shape[1:3] == (1, 1)


STATIC, ANY = ("static",), ("static", "dynamic")
# The faults that a profile can name: the reason, the modes, and whether a use of the op meets it.
FAULTS: dict[Fault, tuple[Reason, tuple[str, ...], Callable[[Op, Form], object]]] = {
    "lstm_variants": (
        Reason.LSTM_VARIANT,
        STATIC,
        lambda op, _: op.operand(1) is None or any(map(op.operand, LSTM_EXTRAS)),
    ),
    "wrong_padding": (
        Reason.WRONG_PADDING,
        STATIC,
        lambda op, _: any(integers(op.operand(2)) or [1]),
    ),
    "long_rows": (
        Reason.LONG_ROWS,
        STATIC,
        lambda op, form: form.kernel == "a8" and op.operands[0].shape[-1:] >= (LONG_ROW,),
    ),
    "replaced_by_name": (
        Reason.REPLACED_BY_NAME,
        STATIC,
        lambda op, _: op.options.get("name") != "odml.npu_call",
    ),
    "groups": (
        Reason.WRONG_GROUPS,
        STATIC,
        lambda op, form: (form.kernel == "a16" or form.stored_bits < 8) and has_groups(op),
    ),
    # A static one is spelt out instead: see `passes/lowering.py`.
    "strided_pointwise": (Reason.STRIDED_POINTWISE, ("dynamic",), is_strided_pointwise),
    "dequantized_matrix": (
        Reason.DEQUANTIZED_MATRIX,
        ("weight_only",),
        lambda _, form: not form.is_float16,
    ),
    "dequantized_groups": (
        Reason.DEQUANTIZED_GROUPS,
        ("weight_only",),
        lambda op, form: not form.is_float16 and has_groups(op),
    ),
    "dequantized_table": (Reason.DEQUANTIZED_TABLE, ("weight_only",), lambda _, form: True),
    "coarse_table": (Reason.COARSE_TABLE, ANY, lambda _, form: form.block != PER_CHANNEL),
}


def named_fault(op: Op, form: Form, target: Target) -> Reason | None:
    """The first of the target's own faults that the op meets in this form."""
    for reason, modes, applies in map(FAULTS.__getitem__, target.support(op.kind).faults):
        if form.mode in modes and applies(op, form):
            return reason
    return None


def kernel_fault(op: Op, weights: Sequence[Weight], form: Form, target: Target) -> Reason | None:
    """For a static `form` that the op has a kernel for."""
    use, support = row_of(op).use, target.support(op.kind)
    if op.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        if any(map(op.operand, LSTM_LAYER_NORM)):
            return Reason.LSTM_LAYER_NORM
        if fused_activation(op) != TANH:
            return Reason.ONLY_TANH
    if op.kind == "SVDF" and fused_activation(op) != RELU:
        return Reason.ONLY_RELU
    # A cast to codes is worth its risks only where the op cannot stay float.
    is_whole = op.operands and op.operands[0].type in ("BOOL", "INT32", "INT64")
    if op.kind == "CAST" and (not is_whole or "float" in support.modes):
        return Reason.CONVERTS
    # A product of two activations sometimes comes as a dense layer without a bias.
    is_product = use == "dense" and op.operand(2) is None and form.kernel == "a8"
    may_lack_weights = use in (None, "lookup", "matmul") or is_product
    return None if weights or may_lack_weights else Reason.NEEDS_WEIGHTS
