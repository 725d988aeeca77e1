"""How long a quantized model takes beside its source, for the summary. No choice depends on it."""

import time
from dataclasses import dataclass

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.outputs import MAX_WHOLE_BYTES, fitted_to
from tflite_quantizer.execution.pairing import counterpart, translated
from tflite_quantizer.execution.runtime import Runner
from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.macs import kernel, macs
from tflite_quantizer.targets.costs import Costs
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model, Op
from tflite_quantizer.utils.system.threads import thread_limit

MIN_RUNS, MAX_RUNS, SECONDS = 2, 30, 0.03  # The first run only sets the model up.
MODES = {"static": "a8", "dynamic": "dynamic", "float": "float"}


@dataclass(frozen=True)
class Timing:
    """On one thread. A model too large to load whole gets an estimate from the table of costs."""

    milliseconds: float
    float_milliseconds: float
    is_estimate: bool = False

    def describe(self) -> str:
        ratio = f"{self.milliseconds / self.float_milliseconds:.2f} times the float model's"
        if self.is_estimate:
            return f"about {ratio}, estimated from its shapes"
        times = f"{self.milliseconds:.3g} ms against {self.float_milliseconds:.3g}"
        return f"{ratio}, {times} on one thread here"


def timing(
    source: Model, quantized: Model, call: Call, costs: Costs, has_slow_ops: bool
) -> Timing | None:
    if source.constant_bytes() > MAX_WHOLE_BYTES:  # The table knows only the fast kernels.
        return (
            None
            if has_slow_ops
            else Timing(_estimate(quantized, costs), _estimate(source, costs), True)
        )
    (own,) = translated([call], lambda entry: counterpart(entry, source, quantized))
    with thread_limit(1):
        sides = [
            (Runner(fitted_to(m, [c])), c.entry, _in_order(m, c), list[float]())
            for m, c in ((quantized, own), (source, call))
        ]
    end = time.perf_counter() + SECONDS
    for number in range(MAX_RUNS):
        for runner, entry, feeds, times in sides:  # In turns, so that both meet the same load.
            start = time.perf_counter()
            runner.run(entry, feeds)
            times.append(1000 * (time.perf_counter() - start))
        if number + 1 >= MIN_RUNS and time.perf_counter() > end:
            break
    return Timing(min(sides[0][3]), min(sides[1][3]))


def _in_order(model: Model, call: Call) -> list[Array]:
    """Without a signature, a runner goes by the subgraph's order."""
    given = dict(zip((tensor for _, tensor in call.entry.inputs), call.load(), strict=True))
    return [given[t] for t in (given if call.entry.key else model.subgraphs[0].inputs)]


def _estimate(model: Model, costs: Costs) -> float:
    known = find_constants(model)
    computing = (op for op in model.ops() if op.outputs and op.outputs[0] not in known)
    return sum(costs.of(op, _mode(op)) for op in computing if not _unpacks_weights(op)) / 1e6


def _unpacks_weights(op: Op) -> bool:
    return op.kind == "DEQUANTIZE" and op.operands[0].data is not None


def _mode(op: Op) -> str:
    return MODES[kernel(op)] if macs(op) else "a8" if op.outputs[0].type == "INT8" else "float"
