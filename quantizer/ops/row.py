"""What the op table can say of an op. Code asks for these traits, and not for an op's name."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tflite_quantizer.utils.graph.ir import Op

Use = Literal["dense", "matmul", "convolution", "depthwise", "transposed", "lookup", "recurrent"]


@dataclass(frozen=True)
class Weights:
    """An op's constant operands, and how it uses them.

    `kernels` lists LiteRT's weight formats in each mode: bits, then t, c or b for scales per
    tensor, channel or block. Weight-only forms need no kernel: a DEQUANTIZE feeds the float op.
    """

    use: Use
    kernels: Mapping[str, str]
    operands: tuple[int, ...] = (1,)
    axis: int | Callable[[Op], int] = 0  # Of the output channels.
    source: int = 0  # The operand that the weights are applied to.
    bias: int | None = None
    needs_bias: bool = False  # The integer kernel rejects an omitted bias.
    vectors: tuple[int, ...] = ()  # Small operands that must have the type of the matrices.

    @property
    def is_table(self) -> bool:
        return self.use == "lookup"


@dataclass(frozen=True)
class Fixed:
    """The only int8 output parameters that a kernel takes. In int16 they are (2^-15, 0)."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Domain:
    """An operand that rounding must not take below zero, or if `is_strict` to zero."""

    operand: int
    is_strict: bool = True


@dataclass(frozen=True, kw_only=True)
class OpRow:
    # What a valid op looks like.
    inputs: str | None = None  # For each input its rank, * for any rank, or ? if it is optional.
    max_inputs: int = 0  # If there may be more than `inputs` lists.
    outputs: tuple[int, int] = (1, 1)  # The fewest and the most.
    values: slice | None = None  # The inputs that are floats exactly when the first output is.
    options: str | None = None  # Its options table, where we may have to add or require one.
    positive: tuple[str, ...] = ()  # Options that must be at least 1.

    # Its integer kernels. The output's parameters are free, the same as the data inputs', fixed,
    # or absent, as for indices and booleans. None means that there is no such kernel.
    scale: Literal["free", "same", "none"] | Fixed | None = None
    a8: int | None = None  # The op version for int8 activations, or None without that kernel.
    a16: int | None = None
    weights: Weights | None = None
    versions: Mapping[str, int] = field(default_factory=dict)  # By use: see `targets/versions.py`.
    # Which of the input scales sets a floor under the output's. Kernels overflow below it.
    floor: Literal["largest", "product", "square"] | None = None

    # What it computes.
    # Its output holds input values unchanged: all of them, some, or the largest ones.
    copies: Literal["all", "some", "largest"] | None = None
    # On a constant it only changes the type or shape, or permutes the axes.
    layout: Literal["same order", "permuted"] | None = None
    # A positive gain on each channel passes to the output: from the first input, from all inputs
    # together, or from any one of them.
    gain: Literal["first", "all", "any"] | None = None
    saturates: tuple[float, float] = (-math.inf, math.inf)  # Inputs beyond change nothing.
    domain: Domain | None = None
    shape_operand: int | None = None  # Its values decide the output's shape.
    yields: Literal["distribution", "probability"] | None = None
    takes_masks: bool = False  # An input far below the others counts as minus infinity.
    fuses: bool = False  # It can apply a ReLU to its own output.
    sums: bool = False  # Along the axes in operand 1.
    joins: bool = False
    compares: bool = False
    calls: bool = False  # It hands its operands to a subgraph, as raw bytes.
    uses_variable: bool = False
    selects: bool = False  # Its outputs list elements in an order that their values decide.

    @property
    def is_convolution(self) -> bool:
        return self.use in ("convolution", "depthwise", "transposed")

    @property
    def use(self) -> Use | None:
        return self.weights.use if self.weights else None

    def input_step(self, scales: Sequence[float]) -> float:
        """What one step of its inputs is worth in the output, for a row with a `floor`."""
        if self.floor == "largest":
            return scales[0] if self.gain == "first" else max(scales)
        return max(scales) ** 2 if self.floor == "square" else math.prod(scales)
