"""Integer LSTM and SVDF, whose kernels each have their own idea of weights, biases and state."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.algorithms.grid import MIN_SCALE, Floats
from tflite_quantizer.planning.formats import Format
from tflite_quantizer.transformer.conversions import in_format
from tflite_quantizer.transformer.emitter import Emitter
from tflite_quantizer.transformer.encoding import BIAS_BITS
from tflite_quantizer.utils.graph.codes import from_real
from tflite_quantizer.utils.graph.ir import Op, Tensor

Seen = Mapping[Tensor, Observed]

# The LSTM's operands.
INPUT_GATES, RECURRENT_GATES, PEEPHOLES = range(1, 5), range(5, 9), range(9, 12)
GATE_BIASES, PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = range(12, 16), 16, 17, 18, 19
# Bounds on the cell state's range. The kernel's tanh takes at most 64, and a range under the round
# figure of 16 would risk clipping for little gain in precision.
CELL_RANGES = (16.0, 64.0)
SVDF_TIME_CODES = 511  # Time weights get 10 bits, so that sums over the memory fit int32.


class _Operands:
    """Collects the new operands of one op."""

    def __init__(self, op: Op, emitter: Emitter) -> None:
        self.op, self.emitter = op, emitter
        self.new: dict[int, Tensor] = {}

    def values(self, index: int) -> Floats:
        tensor = self.op.operand(index)
        return self.emitter.constants[tensor].finite_floats() if tensor else np.zeros(1, "f4")

    def put(self, index: int, given: Format) -> None:
        if (old := self.op.operand(index)) is not None:
            new = in_format(old, given, self.emitter.successor_name(old, given.type.lower()))
            codes = None if old.is_variable else from_real(self.values(index).astype("f8"), new)
            self.new[index] = replace(new, data=codes)

    def weight(
        self, index: int, source: float = 1.0, bias: int | None = None, highest: int = 127
    ) -> None:
        """A weight, and the bias that is added to its products with codes of scale `source`."""
        scale = max(float(np.abs(self.values(index)).max()) / highest, float(MIN_SCALE))
        if bias is not None:
            peak = float(np.abs(self.values(bias)).max())
            scale = max(scale, peak / source / 2.0 ** (BIAS_BITS["INT32"] - 2))
        scale = float(np.float32(scale))
        self.put(index, Format("INT8" if highest == 127 else "INT16", scale))
        if bias is not None:
            self.put(bias, Format("INT32", float(np.float32(source * scale))))


def _peak(state: Tensor | None, seen: Seen) -> float:
    observed = seen.get(state) if state else None
    return max(-observed.low, observed.high, 1e-6) if observed else 1.0


def _lstm(op: Op, seen: Seen, emitter: Emitter) -> Op:
    source, result = Format.of(op.operands[0]), Format.of(op.outputs[0])
    assert source and result
    operands = _Operands(op, emitter)
    # Without a projection the hidden values are the output. With one they are only known to be
    # a sigmoid times a tanh.
    hidden = Format("INT8", 1 / 128) if op.operand(PROJECTION) else result
    for gate, bias in zip(INPUT_GATES, GATE_BIASES, strict=True):
        operands.weight(gate, source.scale, bias)
    for gate in RECURRENT_GATES:
        operands.weight(gate)
    for peephole in PEEPHOLES:
        operands.weight(peephole, highest=32767)
    operands.weight(PROJECTION, hidden.scale, PROJECTION_BIAS)
    operands.put(OUTPUT_STATE, result)
    # Calibration sees the cell only after each sequence, hence the factor of two.
    cell_range = np.clip(2 * _peak(op.operand(CELL_STATE), seen), *CELL_RANGES)
    operands.put(CELL_STATE, Format("INT16", 2.0 ** (math.ceil(math.log2(cell_range)) - 15)))
    gates = [Format("INT16", 2.0**-12)] * 4
    intermediates = tuple(
        Tensor(emitter.new_name(op.outputs[0], "gate"), f.type, (0,), None, f.quantization())
        for f in (*gates, hidden)
    )
    return replace(op.with_operands(operands.new), intermediates=intermediates)


def _svdf(op: Op, seen: Seen, emitter: Emitter) -> Op:
    features, times, bias, memory = 1, 2, 3, 4
    operands = _Operands(op, emitter)
    state = Format("INT16", float(np.float32(2 * _peak(op.operand(memory), seen) / 32767)))
    operands.weight(features)
    operands.weight(times, state.scale, bias, SVDF_TIME_CODES)
    operands.put(memory, state)
    return op.with_operands(operands.new)


RECURRENT_REWRITES = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm, "SVDF": _svdf}
