"""The op table: one row for each op, with the forms that LiteRT's kernels get right.

Many combinations that are not listed here load, run and return wrong numbers. Reading, planning,
the verifier, op versions, the docs and the per-op tests all derive from these rows. A target's
profile narrows them.
"""

from functools import partial
from math import inf

from tflite_quantizer.ops.row import Domain, Fixed, OpRow, Weights
from tflite_quantizer.utils.graph.ir import Op
from tflite_quantizer.utils.limits import MAX_LIST

NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)  # Values of fused_activation_function.
ACTIVATION_OPS = {RELU: "RELU", RELU_N1_TO_1: "RELU_N1_TO_1", RELU6: "RELU6", TANH: "TANH"}
SAME_PADDING, VALID_PADDING = range(2)

MANY = MAX_LIST
FIRST, SECOND, THIRD, TWO = slice(1), slice(1, 2), slice(2, 3), slice(2)
STRIDES = ("stride_w", "stride_h")
PROBABILITY, UNIT = Fixed(1 / 256, -128), Fixed(1 / 128, 0)
INT8, INT8_INT4 = "8t 8c", "8t 8c 4t 4c"
LOOKUP = {"dynamic": "8t 8c 4t 4c 2t 2c 4b 2b", "a8": "8t"}
HYBRID, INTEGER = {"dynamic": "8t"}, {"dynamic": "8t", "a8": "8t"}


def _kernels(dynamic: str, a8: str, a16: str) -> dict[str, str]:
    return {"dynamic": dynamic, "a8": a8, "a16": a16}


def _lstm(kernels: dict[str, str], *directions: int, auxiliary: range = range(0)) -> Weights:
    """Each direction has eight gate matrices, three peepholes, four biases and a projection."""
    matrices = [first + i for first in directions for i in (*range(8), 15)]
    peepholes = tuple(first + i for first in directions for i in (8, 9, 10))
    return Weights("recurrent", kernels, (*matrices, *auxiliary), vectors=peepholes)


# Families of ops. A row names what sets its op apart from the family.
unary = partial(OpRow, inputs="*", values=FIRST)
binary = partial(OpRow, inputs="**", values=TWO)
free = partial(unary, scale="free")
arithmetic = partial(binary, scale="free")
conv = partial(free, inputs="44?", positive=STRIDES)
conv3d = partial(unary, positive=(*STRIDES, "stride_d"))
pool = partial(unary, inputs="4", positive=(*STRIDES, "filter_width", "filter_height"))
mover = partial(unary, scale="same", copies="some")
reshape = partial(mover, a8=1, a16=1, copies="all", layout="same order", gain="first")
join = partial(mover, a8=2, a16=3, max_inputs=MANY, values=slice(None), joins=True)
discrete = partial(OpRow, scale="none", inputs="**", a8=2)
comparison = partial(discrete, compares=True)
call = partial(OpRow, scale="free", a8=1, a16=1, max_inputs=MANY, outputs=(0, MANY), calls=True)

# fmt: off
OPS: dict[str, OpRow] = {
    "FULLY_CONNECTED": free(a8=4, a16=11, inputs="**?", outputs=(1, 2), fuses=True,
        options="FullyConnectedOptions",
        weights=Weights("dense", _kernels("8t 8c 4t 4c 2t 2c 4b", "8t 8c 4t 4c 2c", INT8_INT4),
                        bias=2),
        versions={"dynamic": 9, "dynamic c": 12, "dynamic b": 14, "dynamic w4": 10, "a8 w4": 10,
                  "a16 w4": 13, "w2": 14}),
    "CONV_2D": conv(a8=3, a16=8, fuses=True, versions={"dynamic": 2, "dynamic c": 5, "w4": 7},
        weights=Weights("convolution", _kernels(*[INT8_INT4] * 3), bias=2, needs_bias=True)),
    "DEPTHWISE_CONV_2D": conv(a8=3, a16=5, fuses=True, versions={"dynamic": 6, "w4": 7},
        weights=Weights("depthwise", _kernels(INT8, INT8_INT4, INT8), axis=3, bias=2,
                        needs_bias=True)),
    "TRANSPOSE_CONV": conv(a8=2, a16=5, inputs="*44?", values=THIRD, shape_operand=0,
        weights=Weights("transposed", _kernels(INT8, INT8, INT8), source=2, bias=3),
        versions={"dynamic": 2, "bias": 3}),
    "BATCH_MATMUL": free(a8=2, a16=3, inputs="**", floor="product", options="BatchMatMulOptions",
        weights=Weights("matmul", _kernels(INT8, "8t", "8t"),
                        axis=lambda op: -2 if op.options.get("adj_y") else -1),
        versions={"dynamic": 4}),
    "CONV_3D": conv3d(inputs="55?", weights=Weights("convolution", {}, axis=4)),
    "CONV_3D_TRANSPOSE": conv3d(inputs="*55?", values=THIRD,
        weights=Weights("transposed", {}, axis=3, source=2)),
    "EMBEDDING_LOOKUP": mover(a8=3, inputs="**", values=SECOND, weights=Weights("lookup", LOOKUP),
        versions={"dynamic": 3, "dynamic c": 4, "w4": 4, "w2": 5}),
    # GATHER cannot dequantize, so in dynamic mode it becomes an EMBEDDING_LOOKUP.
    "GATHER": mover(a8=2, a16=4, inputs="**",
        weights=Weights("lookup", LOOKUP, (0,), lambda op: op.options.get("axis", 0), source=1)),

    "LSTM": unary(max_inputs=24, outputs=(1, 4), weights=_lstm(HYBRID, 1), versions={"dynamic": 4}),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": free(a8=1, inputs="*?222?222????111??**", max_inputs=24,
        weights=_lstm(INTEGER, 1), versions={"dynamic": 3}),
    "BIDIRECTIONAL_SEQUENCE_LSTM": unary(inputs="*?222?222????111", max_inputs=48, outputs=(1, 2),
        weights=_lstm(HYBRID, 1, 18, auxiliary=range(40, 48)), versions={"dynamic": 3}),
    "RNN": unary(inputs="*22**", weights=Weights("recurrent", HYBRID, (1, 2)),
        versions={"dynamic": 3}),
    "UNIDIRECTIONAL_SEQUENCE_RNN": unary(inputs="*22**",
        weights=Weights("recurrent", HYBRID, (1, 2)), versions={"dynamic": 3}),
    "BIDIRECTIONAL_SEQUENCE_RNN": unary(inputs="*22**22**???", outputs=(1, 2),
        weights=Weights("recurrent", HYBRID, (1, 2, 5, 6, 10, 11)), versions={"dynamic": 3}),
    "SVDF": free(a8=3, inputs="*22?*", positive=("rank",),
        weights=Weights("recurrent", INTEGER, (1, 2)), versions={"dynamic": 4}),

    "ADD": arithmetic(a8=2, a16=3, floor="largest", gain="all", fuses=True, options="AddOptions"),
    "SUB": arithmetic(a8=2, a16=5, floor="largest", gain="all", fuses=True, options="SubOptions"),
    "MUL": arithmetic(a8=2, a16=4, floor="product", gain="any", fuses=True,
        versions={"amplifies": 3}),
    "DIV": arithmetic(a8=1, a16=1, domain=Domain(1)),
    "SQUARED_DIFFERENCE": arithmetic(a8=2, floor="square"),
    "PRELU": arithmetic(a8=1, a16=1, floor="largest", gain="first"),
    "MEAN": free(a8=2, a16=3, inputs="**", floor="largest", gain="first", sums=True),
    "SUM": free(a8=2, a16=1, inputs="**", floor="largest", gain="first", sums=True),
    "REDUCE_PROD": free(a8=2, a16=2, inputs="**"),
    "ABS": free(a8=2, a16=3, floor="largest"),
    "RSQRT": free(a8=2, a16=3, domain=Domain(0)),
    "SQRT": free(a8=2, a16=2, domain=Domain(0, is_strict=False)),
    "LOG": free(a8=2, a16=2, domain=Domain(0)),
    "EXP": free(a8=2, a16=2, takes_masks=True),
    "RELU": free(a8=2, a16=3, floor="largest", gain="first", saturates=(0, inf)),
    "RELU6": unary(scale="same", a8=2, a16=3, saturates=(0, 6)),  # Micro cannot rescale it.
    "RELU_N1_TO_1": free(a8=1, floor="largest", saturates=(-1, 1)),
    "RELU_0_TO_1": free(a8=1, floor="largest", saturates=(0, 1)),
    "LEAKY_RELU": free(a8=1, a16=2, floor="largest", gain="first"),
    "ELU": free(a8=1, saturates=(-8, inf)),
    "GELU": free(a8=2, a16=1, saturates=(-5, inf)),
    "HARD_SWISH": free(a8=1, floor="largest", saturates=(-3, inf)),
    "NEG": unary(scale="same", a8=1, a16=1),

    "LOGISTIC": unary(scale=PROBABILITY, a8=2, a16=3, saturates=(-12, 12), yields="probability"),
    "SOFTMAX": unary(scale=PROBABILITY, a8=2, a16=3, takes_masks=True, yields="distribution"),
    "TANH": unary(scale=UNIT, a8=2, a16=3, saturates=(-6, 6)),
    "L2_NORMALIZATION": unary(scale=UNIT, a8=2),
    "LOG_SOFTMAX": unary(scale=Fixed(1 / 16, 127), a8=2, takes_masks=True),

    "RESHAPE": reshape(inputs="*?", shape_operand=1),
    "SQUEEZE": reshape(),
    "EXPAND_DIMS": reshape(inputs="**"),
    "TRANSPOSE": mover(a8=2, a16=5, inputs="**", copies="all", layout="permuted"),
    "CONCATENATION": join(),
    "PACK": join(),
    "UNPACK": mover(a8=2, a16=4, outputs=(1, MANY)),
    "SPLIT": mover(a8=2, a16=4, inputs="**", outputs=(1, MANY), values=SECOND),
    "SPLIT_V": mover(a8=2, a16=1, inputs="***", outputs=(1, MANY)),
    "SLICE": mover(a8=2, a16=4, inputs="***", shape_operand=2),
    "STRIDED_SLICE": mover(a8=2, a16=1, inputs="****"),
    "GATHER_ND": mover(a8=1, a16=3, inputs="**"),
    "PAD": mover(a8=2, a16=3, inputs="**?", shape_operand=1, gain="first"),
    "PADV2": mover(a8=2, a16=3, inputs="**?", shape_operand=1),
    "MIRROR_PAD": mover(a8=2, a16=3, inputs="**"),
    "FILL": mover(a8=3, a16=3, inputs="**", values=SECOND, shape_operand=0),
    "TILE": mover(a8=3, a16=1, inputs="**", copies="all", shape_operand=1),
    "BROADCAST_TO": mover(a8=3, a16=3, inputs="**", copies="all", shape_operand=1),
    "REVERSE_V2": mover(a8=3, a16=1, inputs="**"),
    "DEPTH_TO_SPACE": mover(a8=2, inputs="4", positive=("block_size",)),
    "SPACE_TO_DEPTH": mover(a8=2, inputs="4", positive=("block_size",)),
    "BATCH_TO_SPACE_ND": mover(a8=2, a16=4, inputs="***"),
    "SPACE_TO_BATCH_ND": mover(a8=2, a16=4, inputs="***"),
    "DYNAMIC_UPDATE_SLICE": mover(a8=1, a16=4, inputs="***", values=TWO),
    "SELECT": mover(a8=2, a16=1, inputs="***", values=slice(1, 3)),
    "SELECT_V2": mover(a8=1, a16=1, inputs="***", values=slice(1, 3)),
    "MAXIMUM": mover(a8=2, a16=4, inputs="**", values=TWO, copies="largest"),
    "MINIMUM": mover(a8=2, a16=4, inputs="**", values=TWO),
    "REDUCE_MAX": mover(a8=2, a16=3, inputs="**", copies="largest"),
    "REDUCE_MIN": mover(a8=2, a16=3, inputs="**"),
    "TOPK_V2": mover(a8=2, a16=3, inputs="**", outputs=(2, 2), selects=True),
    "MAX_POOL_2D": pool(scale="same", a8=2, a16=3, copies="largest", gain="first"),
    "AVERAGE_POOL_2D": pool(scale="same", a8=2, a16=3, gain="first"),
    "RESIZE_BILINEAR": unary(scale="same", a8=2, a16=4, inputs="**", shape_operand=1, gain="first"),
    "RESIZE_NEAREST_NEIGHBOR": mover(a8=2, a16=4, inputs="**", shape_operand=1, gain="first"),

    # Integers that are cast to float are their own codes.
    "CAST": OpRow(scale=Fixed(1, 0), a8=1, inputs="*", layout="same order"),
    "SHAPE": discrete(a8=1, a16=1, inputs="*", saturates=(0, 0)),
    "RANK": discrete(a8=1, a16=1, inputs="*"),
    "ARG_MAX": discrete(takes_masks=True),
    "ARG_MIN": discrete(),
    "EQUAL": comparison(a16=5),
    "NOT_EQUAL": comparison(a16=4),
    "LESS": comparison(a16=3),
    "LESS_EQUAL": comparison(a16=1),
    "GREATER": comparison(a16=1),
    "GREATER_EQUAL": comparison(a16=3),

    "ASSIGN_VARIABLE": OpRow(scale="same", a8=1, a16=1, inputs="**", outputs=(0, 0),
        uses_variable=True),
    "READ_VARIABLE": OpRow(scale="same", a8=1, a16=1, inputs="*", uses_variable=True),
    "WHILE": call(inputs="", options="WhileOptions"),
    "IF": call(inputs="*", options="IfOptions"),
    "STABLEHLO_COMPOSITE": call(inputs="", options="StableHLOCompositeOptions"),

    # These have no kernel for integer activations.
    "QUANTIZE": OpRow(inputs="*", layout="same order"),
    "DEQUANTIZE": OpRow(inputs="*", layout="same order"),
    "DENSIFY": unary(layout="same order"),
    "SIN": unary(),
    "COS": unary(),
    "SQUARE": unary(),
    "POW": binary(),
    "ADD_N": unary(max_inputs=MANY, values=slice(None)),
    "L2_POOL_2D": pool(),
    "RANGE": OpRow(shape_operand=1),
    "WHERE": OpRow(shape_operand=0, selects=True),
    "NON_MAX_SUPPRESSION_V4": OpRow(selects=True),
    "NON_MAX_SUPPRESSION_V5": OpRow(selects=True),
    "UNIQUE": OpRow(shape_operand=0),
    "VAR_HANDLE": OpRow(inputs=""),
    "CALL_ONCE": OpRow(inputs="", outputs=(0, 0), options="CallOnceOptions"),
}
# fmt: on

UNKNOWN = OpRow()
# The custom op that ends most detectors. Its outputs are boxes, classes, scores and their count.
DETECTION_OP = "TFLite_Detection_PostProcess"


def row_of(op: Op) -> OpRow:
    return OPS.get(op.kind, UNKNOWN)


def fused_activation(op: Op) -> int:
    return int(op.options.get("fused_activation_function", NO_ACTIVATION))


def selects(op: Op) -> bool:
    return row_of(op).selects or op.custom_code == DETECTION_OP
