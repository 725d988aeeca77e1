"""The part of each tensor's range that its readers can tell apart.

Whatever lies beyond may saturate. That is how a mask of minus infinity keeps its effect without
setting a range, and why the input of a ReLU spends no codes on negative values.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL, Observed
from tflite_quantizer.algorithms.activations.ranges import (
    DEFAULT_RANGE_METHOD,
    Range,
    choose_range,
    with_room,
)
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.recipe.rule import Activations
from tflite_quantizer.utils.graph.codes import real_range
from tflite_quantizer.utils.graph.index import GraphIndex
from tflite_quantizer.utils.graph.ir import Model, Op, Subgraph, Tensor

EVERYTHING: Range = (-math.inf, math.inf)
MASK_MARGIN = 12.0  # A masked score then weighs at most e^-12 of any other.
MIN_INFINITY = 1e8  # A value below minus this, and far below the rest, stands for minus infinity.
# int16 ranges are this much wider than the samples need, for data not seen. It costs 0.6 of 16
# bits, so the exact figure matters little.
INT16_HEADROOM = 1.5
# Comparisons work to 1/256 in real units, and only with scales under 1.
COMPARABLE_WIDTHS = (0.75, 240.0)
SWISH_FLOOR = -7.0  # Below this, x * sigmoid(x) is within 0.007 of zero.


def find_swishes(graph: Subgraph) -> Iterator[tuple[Op, Op]]:
    """Each x * sigmoid(x), as its gate and its product."""
    index = GraphIndex(graph)
    for gate in (op for op in graph.ops if row_of(op).yields == "probability"):
        readers = index.users[gate.outputs[0]]
        is_private = len(readers) == 1 and gate.outputs[0] not in index.outputs
        if is_private and readers[0].kind == "MUL" and gate.required(0) in readers[0].inputs:
            yield gate, readers[0]


class Bounds:
    """`seen` holds the statistics of the model's activations, if there are any."""

    def __init__(self, model: Model, seen: Mapping[Tensor, Observed]) -> None:
        self.model, self.seen, self.constants = model, seen, find_constants(model)
        self._extents: dict[Tensor, Range | None] = {}
        self._ranges: dict[tuple[Tensor, Activations], Range | None] = {}
        self._needed: dict[Tensor, Range] = {}
        self._is_walked = False

    def needed(self, tensor: Tensor) -> Range:
        """Values beyond these bounds change no output. The first call walks the model backwards."""
        unwalked, self._is_walked = () if self._is_walked else self.model.subgraphs, True
        for graph in unwalked:
            self._needed |= dict.fromkeys(graph.outputs, EVERYTHING)
            gated = {op for pair in find_swishes(graph) for op in pair}
            for op in reversed(graph.ops):
                for index, operand in enumerate(op.inputs):
                    if operand is not None and op in gated and operand.type == "FLOAT32":
                        is_product = op.kind == "MUL"
                        self._need(operand, (SWISH_FLOOR, math.inf if is_product else -SWISH_FLOOR))
                    elif operand is not None and operand.type == "FLOAT32":
                        self._need(operand, self._needed_by(op, index))
        return self._needed.get(tensor, EVERYTHING)

    def extent(self, tensor: Tensor) -> Range | None:
        """The lowest and the highest value, or None if calibration never saw the tensor."""
        if tensor not in self._extents:
            seen, constant = self.seen.get(tensor), self.constants.get(tensor)
            found = constant.extent() if constant else (seen.low, seen.high) if seen else None
            self._extents[tensor] = found if tensor.size else (0.0, 0.0)
        return self._extents[tensor]

    def useful(self, tensor: Tensor) -> Range | None:
        """The part of the tensor's extent that is needed."""
        if (extent := self.extent(tensor)) is None:
            return None
        low, high = self.needed(tensor)
        return min(max(extent[0], low), high), max(min(extent[1], high), low)

    def range(self, tensor: Tensor, activations: Activations) -> Range | None:
        """What the tensor's codes should span."""
        if (tensor, activations) not in self._ranges:
            self._ranges[tensor, activations] = self._range(tensor, activations)
        return self._ranges[tensor, activations]

    def _range(self, tensor: Tensor, activations: Activations) -> Range | None:
        useful, seen = self.useful(tensor), self.seen.get(tensor)
        if useful is None or seen is None or tensor in self.constants:
            return useful
        low, high = choose_range(seen, activations.method, activations.bits, useful)
        if activations.method == DEFAULT_RANGE_METHOD:
            low, high = with_room(seen, useful if seen.keeps_extremes else (low, high))
        room, limits = INT16_HEADROOM if activations.bits == 16 else 1, self.needed(tensor)
        low, high = max(low * room, limits[0]), min(high * room, limits[1])
        return min(low, useful[0]) if self.is_masked(tensor) else low, high

    def is_masked(self, tensor: Tensor) -> bool:
        extent, useful = self.extent(tensor), self.useful(tensor)
        return bool(extent and useful and extent[0] <= MASK_LEVEL < useful[0])

    def obstacle(self, op: Op, data: Sequence[Tensor]) -> Reason | None:
        """Why the values of these float operands and results rule out an integer kernel."""
        if reason := next(filter(None, map(self.range_obstacle, data)), None):
            return reason
        if op.kind == "DIV" and op.inputs[1] not in self.constants:
            if (divisor := self.extent(op.operands[1])) and divisor[0] < 0:
                return Reason.ZERO_DIVISOR
        elif row_of(op).compares:
            ends = [0.0, *(end for tensor in data for end in self.extent(tensor) or ())]
            if not COMPARABLE_WIDTHS[0] < max(ends) - min(ends) < COMPARABLE_WIDTHS[1]:
                return Reason.INCOMPARABLE
        elif op.kind == "CAST" and max(map(abs, self.extent(op.outputs[0]) or (0,))) > 127:
            return Reason.BEYOND_INT8
        return None

    def range_obstacle(self, tensor: Tensor) -> Reason | None:
        if (useful := self.useful(tensor)) is None:
            return Reason.UNREACHED
        low, high = useful
        if not math.isfinite(low + high) or -low >= max(MIN_INFINITY, 1e4 * abs(high)):
            return Reason.INFINITE
        return None

    def _need(self, tensor: Tensor, needed: Range) -> None:
        low, high = self._needed.get(tensor, needed)
        self._needed[tensor] = min(low, needed[0]), max(high, needed[1])

    def _needed_by(self, op: Op, index: int) -> Range:
        row, tensor = row_of(op), op.inputs[index]
        assert tensor is not None
        if op.kind == "QUANTIZE" and (limits := real_range(op.outputs[0])):
            return limits
        if row.takes_masks:
            seen = self.seen.get(tensor)
            if seen is None or not seen.low <= MASK_LEVEL < seen.unmasked_low / 4 < math.inf:
                return EVERYTHING
            return seen.unmasked_low - MASK_MARGIN / (op.options.get("beta") or 1), math.inf
        if row.saturates != EVERYTHING or not op.outputs:
            return row.saturates
        result = [self._needed.get(output, EVERYTHING) for output in op.outputs]
        low, high = min(r[0] for r in result), max(r[1] for r in result)
        if row.copies == "largest" and (seen := self.seen.get(op.outputs[0])):
            masked = (extent := self.extent(tensor)) and extent[0] <= MASK_LEVEL
            return max(low, seen.low) if masked else low, high
        if row.copies:
            return low, high
        # Arithmetic is followed back only for masks: elsewhere it gains little.
        if op.kind in _BACKWARD and len(op.operands) == 2:
            own, other = self.extent(tensor), self.extent(op.operands[1 - index])
            if own and other and self.is_masked(op.outputs[0]):
                return _BACKWARD[op.kind](low, own, other, index)
            is_huge = own and 0 < high < -MASK_LEVEL <= own[1]
            if own and other and op.kind == "MUL" and is_huge and other[0] >= 0:
                # A mask that is subtracted is the mirror image of one that is added.
                least, most = _through_product(-high, (-own[1], -own[0]), other, index)
                return -most, -least
        return EVERYTHING


def _through_sum(low: float, own: Range, other: Range, index: int) -> Range:
    return low - max(other[1], 0), math.inf


def _through_difference(low: float, own: Range, other: Range, index: int) -> Range:
    return (-math.inf, other[1] - low) if index else (low + min(other[0], 0), math.inf)


def _through_product(low: float, own: Range, other: Range, index: int) -> Range:
    """A mask is scaled by a constant, or is made from a huge constant and zeros and ones."""
    if own[0] <= MASK_LEVEL and other[0] >= 0 and other[1] > 0:
        return low / other[1], math.inf
    if own[1] >= -MASK_LEVEL and other[1] <= 0 and other[0] < 0:
        return -math.inf, low / other[0]
    return EVERYTHING


def _through_quotient(low: float, own: Range, other: Range, index: int) -> Range:
    return (low * other[1], math.inf) if index == 0 and other[0] > 0 else EVERYTHING


_BACKWARD: dict[str, Callable[[float, Range, Range, int], Range]] = {
    "ADD": _through_sum,
    "SUB": _through_difference,
    "MUL": _through_product,
    "DIV": _through_quotient,
}
