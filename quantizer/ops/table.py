"""What the runtimes' kernels do right, one row for each op.

Many combinations that are not listed here load, run and return wrong numbers. Planning, the
verifier, op versions, the table in the docs and the per-op tests all derive from these rows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tflite_quantizer.utils.graph.ir import Op


@dataclass(frozen=True)
class Weights:
    """An op's constant operands.

    `kernels` lists the weight formats of each mode: bits, then t, c or b for scales per tensor,
    channel or block. Weight-only forms need no kernel, since a DEQUANTIZE feeds the float op.
    """

    kernels: Mapping[str, str]
    operands: tuple[int, ...] = (1,)
    axis: int | Callable[[Op], int] = 0  # Of the output channels.
    source: int = 0  # The operand that the weights are applied to.
    bias: int | None = None
    needs_bias: bool = False  # The integer kernel rejects an omitted bias.
    vectors: tuple[int, ...] = ()  # Small operands that must have the type of the matrices.
    is_table: bool = False  # Rows are looked up, not multiplied.
    is_fragile: bool = False  # So few and so sensitive that wildcard rules give them more bits.


@dataclass(frozen=True)
class Fixed:
    """The only int8 output parameters that a kernel takes. In int16 they are (2^-15, 0)."""

    scale: float
    zero_point: int


# The output's parameters are free, the same as the data inputs', or absent (indices, booleans).
Scale = Literal["free", "same", "none"] | Fixed


@dataclass(frozen=True)
class OpRow:
    scale: Scale | None = None  # None: no kernel for integer activations.
    a8: int | None = None  # The op version for int8 activations, or None without such a kernel.
    a16: int | None = None
    micro: tuple[int, ...] = (8, 16)  # The activation widths that TFLite Micro has.
    weights: Weights | None = None
    versions: Mapping[str, int] = field(default_factory=dict)  # By feature: see `versions.py`.
    # The least output scale at which the kernel is still right, from the scales of its inputs.
    floor: Literal["largest", "product", "square"] | None = None
    # Inputs beyond these bounds change nothing, so the producer need not represent them.
    saturates: tuple[float, float] = (-math.inf, math.inf)


M8, NO_M = (8,), ()
INF = math.inf
PROBABILITY, UNIT = Fixed(1 / 256, -128), Fixed(1 / 128, 0)
INT8, INT8_INT4 = "8t 8c", "8t 8c 4t 4c"
LOOKUP = {"dynamic": "8t 8c 4t 4c 2t 2c 4b 2b", "a8": "8t", "micro a8": "8t"}
RECURRENT = {"dynamic": "8t"}
INTEGER_RECURRENT = RECURRENT | {"a8": "8t", "micro a8": "8t"}


def _kernels(
    dynamic: str, a8: str, a16: str, micro: tuple[str, str] | None = None
) -> dict[str, str]:
    micro_a8, micro_a16 = micro or (a8, a16)
    return {"dynamic": dynamic, "a8": a8, "a16": a16, "micro a8": micro_a8, "micro a16": micro_a16}


def _lstm(kernels: Mapping[str, str], *directions: int, auxiliary: tuple[int, ...] = ()) -> Weights:
    """Each direction has eight gate matrices, three peepholes, four biases and a projection."""
    matrices = [first + i for first in directions for i in (*range(8), 15)]
    peepholes = tuple(first + i for first in directions for i in (8, 9, 10))
    return Weights(kernels, (*matrices, *auxiliary), vectors=peepholes)


# fmt: off
OPS: dict[str, OpRow] = {
    "FULLY_CONNECTED": OpRow("free", 4, 11,
        weights=Weights(
            _kernels("8t 8c 4t 4c 2t 2c 4b", "8t 8c 4t 4c 2c", INT8_INT4, ("8t 8c 4t", INT8)),
            bias=2),
        versions={"dynamic": 9, "dynamic c": 12, "dynamic b": 12, "dynamic w4": 10, "a8 w4": 10,
                  "a16 w4": 13, "w2": 14}),
    "CONV_2D": OpRow("free", 3, 8,
        weights=Weights(_kernels(INT8_INT4, INT8_INT4, INT8_INT4, (INT8_INT4, INT8)), bias=2,
                        needs_bias=True),
        versions={"dynamic": 2, "dynamic c": 5, "w4": 7}),
    "DEPTHWISE_CONV_2D": OpRow("free", 3, 5,
        weights=Weights(_kernels(INT8, INT8_INT4, INT8), axis=3, bias=2, needs_bias=True,
                        is_fragile=True),
        versions={"dynamic": 6, "w4": 7}),
    "TRANSPOSE_CONV": OpRow("free", 2, 5,
        weights=Weights(_kernels(INT8, INT8, INT8), source=2, bias=3),
        versions={"dynamic": 2}),
    "BATCH_MATMUL": OpRow("free", 2, 3, floor="product",
        weights=Weights(_kernels(INT8, "8t", "8t", ("8t", "")),
                        axis=lambda op: -2 if op.options.get("adj_y") else -1),
        versions={"dynamic": 4}),
    "CONV_3D": OpRow(weights=Weights({}, axis=4)),
    "CONV_3D_TRANSPOSE": OpRow(weights=Weights({}, axis=3, source=2)),
    "EMBEDDING_LOOKUP": OpRow("same", 3, micro=M8,
        weights=Weights(LOOKUP, is_table=True),
        versions={"dynamic": 3, "dynamic c": 4, "w4": 4, "w2": 5}),
    # GATHER cannot dequantize, so in dynamic mode it becomes an EMBEDDING_LOOKUP.
    "GATHER": OpRow("same", 2, 4, M8,
        weights=Weights(LOOKUP, (0,), lambda op: op.options.get("axis", 0), 1, is_table=True)),

    "LSTM": OpRow(weights=_lstm(RECURRENT, 1), versions={"dynamic": 4}),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": OpRow("free", 1, micro=M8,
        weights=_lstm(INTEGER_RECURRENT, 1), versions={"dynamic": 3}),
    "BIDIRECTIONAL_SEQUENCE_LSTM": OpRow(
        weights=_lstm(RECURRENT, 1, 18, auxiliary=tuple(range(40, 48))), versions={"dynamic": 3}),
    "RNN": OpRow(weights=Weights(RECURRENT, (1, 2)), versions={"dynamic": 3}),
    "UNIDIRECTIONAL_SEQUENCE_RNN": OpRow(
        weights=Weights(RECURRENT, (1, 2)), versions={"dynamic": 3}),
    "BIDIRECTIONAL_SEQUENCE_RNN": OpRow(
        weights=Weights(RECURRENT, (1, 2, 5, 6, 10, 11)), versions={"dynamic": 3}),
    "SVDF": OpRow("free", 3, micro=M8,
        weights=Weights(INTEGER_RECURRENT, (1, 2)), versions={"dynamic": 4}),

    "ADD": OpRow("free", 2, 3, floor="largest"),
    "SUB": OpRow("free", 2, 5, floor="largest"),
    "MUL": OpRow("free", 2, 4, floor="product", versions={"amplifies": 3}),
    "DIV": OpRow("free", 1, 1, M8),
    "SQUARED_DIFFERENCE": OpRow("free", 2, micro=M8, floor="square"),
    "MEAN": OpRow("free", 2, 3, floor="largest"),
    "SUM": OpRow("free", 2, 1, floor="largest"),
    "REDUCE_PROD": OpRow("free", 2, 2, NO_M),
    "ABS": OpRow("free", 2, 3, floor="largest"),
    "RSQRT": OpRow("free", 2, 3),
    "SQRT": OpRow("free", 2, 2, NO_M),
    "EXP": OpRow("free", 2, 2, NO_M),
    "LOG": OpRow("free", 2, 2, NO_M),
    "RELU": OpRow("free", 2, 3, floor="largest", saturates=(0, INF)),
    "RELU6": OpRow("same", 2, 3, saturates=(0, 6)),  # Free on LiteRT, but not on Micro.
    "RELU_N1_TO_1": OpRow("free", 1, None, NO_M, floor="largest", saturates=(-1, 1)),
    "RELU_0_TO_1": OpRow("free", 1, None, NO_M, floor="largest", saturates=(0, 1)),
    "LEAKY_RELU": OpRow("free", 1, 2, floor="largest"),
    "PRELU": OpRow("free", 1, 1, floor="largest"),
    "ELU": OpRow("free", 1, None, M8, saturates=(-8, INF)),
    "GELU": OpRow("free", 2, 1, NO_M, saturates=(-5, INF)),
    "HARD_SWISH": OpRow("free", 1, None, M8, floor="largest", saturates=(-3, INF)),

    "LOGISTIC": OpRow(PROBABILITY, 2, 3, saturates=(-12, 12)),
    "SOFTMAX": OpRow(PROBABILITY, 2, 3),
    "TANH": OpRow(UNIT, 2, 3, saturates=(-6, 6)),
    "L2_NORMALIZATION": OpRow(UNIT, 2, None, M8),
    "LOG_SOFTMAX": OpRow(Fixed(1 / 16, 127), 2, None, M8),

    "RESHAPE": OpRow("same", 1, 1),
    "SQUEEZE": OpRow("same", 1, 1),
    "EXPAND_DIMS": OpRow("same", 1, 1),
    "TRANSPOSE": OpRow("same", 2, 5),
    "CONCATENATION": OpRow("same", 2, 3),
    "PACK": OpRow("same", 2, 3),
    "UNPACK": OpRow("same", 2, 4),
    "SPLIT": OpRow("same", 2, 4),
    "SPLIT_V": OpRow("same", 2, 1),
    "SLICE": OpRow("same", 2, 4),
    "STRIDED_SLICE": OpRow("same", 2, 1),
    "GATHER_ND": OpRow("same", 1, 3, M8),
    "PAD": OpRow("same", 2, 3),
    "PADV2": OpRow("same", 2, 3),
    "MIRROR_PAD": OpRow("same", 2, 3, M8),
    "FILL": OpRow("same", 3, 3, M8),
    "TILE": OpRow("same", 3, 1, NO_M),
    "BROADCAST_TO": OpRow("same", 3, 3),
    "REVERSE_V2": OpRow("same", 3, 1),
    "DEPTH_TO_SPACE": OpRow("same", 2, None, M8),
    "SPACE_TO_DEPTH": OpRow("same", 2, None, M8),
    "BATCH_TO_SPACE_ND": OpRow("same", 2, 4, M8),
    "SPACE_TO_BATCH_ND": OpRow("same", 2, 4, M8),
    "DYNAMIC_UPDATE_SLICE": OpRow("same", 1, 4),
    "SELECT": OpRow("same", 2, 1, NO_M),
    "SELECT_V2": OpRow("same", 1, 1),
    "MAXIMUM": OpRow("same", 2, 4),
    "MINIMUM": OpRow("same", 2, 4),
    "REDUCE_MAX": OpRow("same", 2, 3, M8),
    "REDUCE_MIN": OpRow("same", 2, 3, M8),
    "TOPK_V2": OpRow("same", 2, 3, NO_M),
    "NEG": OpRow("same", 1, 1, NO_M),
    "MAX_POOL_2D": OpRow("same", 2, 3),
    "AVERAGE_POOL_2D": OpRow("same", 2, 3),
    "RESIZE_BILINEAR": OpRow("same", 2, 4, M8),
    "RESIZE_NEAREST_NEIGHBOR": OpRow("same", 2, 4),

    "CAST": OpRow(Fixed(1, 0), 1, None, M8),  # From integers, whose values are their own codes.
    "SHAPE": OpRow("none", 1, 1),
    "RANK": OpRow("none", 1, 1, NO_M),
    "ARG_MAX": OpRow("none", 2, None, M8),
    "ARG_MIN": OpRow("none", 2, None, M8),
    "EQUAL": OpRow("none", 2, 5, M8),
    "NOT_EQUAL": OpRow("none", 2, 4, M8),
    "LESS": OpRow("none", 2, 3, M8),
    "LESS_EQUAL": OpRow("none", 2, 1, M8),
    "GREATER": OpRow("none", 2, 1, M8),
    "GREATER_EQUAL": OpRow("none", 2, 3, M8),

    # These hand bytes to a variable or another subgraph, whose parameters must agree.
    "ASSIGN_VARIABLE": OpRow("same", 1, 1),
    "READ_VARIABLE": OpRow("same", 1, 1),
    "WHILE": OpRow("free", 1, 1),
    "IF": OpRow("free", 1, 1),
    "STABLEHLO_COMPOSITE": OpRow("free", 1, 1, NO_M),
}
# fmt: on

NO_KERNELS = OpRow()
# Where float is no option, these are spelt out in other ops: see `rewrites/lowering.py`.
LOWERED = ("SQUARE", "SQUARED_DIFFERENCE", "HARD_SWISH")
CALLERS = ("WHILE", "IF", "STABLEHLO_COMPOSITE")
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
RECURRENT_OPS = tuple(kind for kind, row in OPS.items() if row.weights and row.weights.operands[1:])


def row_of(op: Op) -> OpRow:
    return OPS.get(op.kind, NO_KERNELS)


def input_step(kind: str, scales: Sequence[float]) -> float:
    """What one step of its inputs is worth in the output of an op whose row has a `floor`."""
    floor = OPS[kind].floor
    if floor == "largest":
        return scales[0] if kind == "PRELU" else max(scales)
    return max(scales) ** 2 if floor == "square" else math.prod(scales)
