"""Weights that were quantized ahead of writing, because that took samples."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from tflite_quantizer.algorithms.grid import Floats, Spec, UniformQuantParams, dequantize
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.planning.weights import Weight
from tflite_quantizer.utils.graph.ir import Pending, Sink
from tflite_quantizer.utils.system.threads import Task

if TYPE_CHECKING:
    from tflite_quantizer.utils.system.spool import Parked


@dataclass(frozen=True)
class Fitted:
    """The rows of one weight, parked on disk."""

    spec: Spec
    codes: "Parked"
    scale: "Parked"
    zero_point: "Parked"

    def choose(self, rows: Floats, spec: Spec, inputs: Inputs | None) -> UniformQuantParams:
        """Stands in for the algorithm while the file is written, and gets all rows at once."""
        return self._params()

    def _params(self) -> UniformQuantParams:
        codes = self.codes.load()
        params = self.spec.params(codes, self.scale.load(), self.zero_point.load())
        return replace(params, quantized_data=codes)

    def floats(self, weight: Weight) -> Pending:
        """The values that the codes stand for, laid out like the weight's operand."""

        def write(sink: Sink) -> None:
            params = self._params()
            assert params.quantized_data is not None
            values = weight.unrowed(dequantize(params.quantized_data, params))
            sink(pending, 0, values.T if weight.flipped else values)

        pending = Pending(4 * weight.constant.size, lambda sink: [Task(0, partial(write, sink))])
        return pending
