"""A run's check of its own result, on as many of its samples as it can afford."""

from collections.abc import Sequence

from tflite_quantizer.data.samples import Call, first_calls
from tflite_quantizer.execution.evaluator import Evaluator
from tflite_quantizer.execution.verdict import Check, judge
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.system import log

# More samples make the check's figure surer and the run slower. This work takes about a second.
MAX_SAMPLES, MACS_TO_SPEND = 32, 10**10
INT16_COST = 30  # Measured: LiteRT's int16 kernels take 20 to 35 times as long as float.


def affordable(quantized: Model, calls: Sequence[Call]) -> list[Call]:
    products = (op for op in quantized.ops() if macs(op))
    cost = sum(macs(op) * (INT16_COST if op.outputs[0].type == "INT16" else 1) for op in products)
    return first_calls(calls, min(max(MACS_TO_SPEND // max(cost, 1), 1), MAX_SAMPLES))


class Checker:
    def __init__(self, model: Model, quantized: Model, calls: Sequence[Call]) -> None:
        with log.step("run the float model"):
            self.evaluator = Evaluator(model, affordable(quantized, calls))

    def check(self, quantized: Model) -> Check | None:
        if not (evaluator := self.evaluator).has_outputs:
            return None
        with log.step("check") as outcome:
            check = judge(evaluator.scores(quantized)[0], evaluator.model, len(evaluator.calls))
            outcome.append(check.describe() if check else "no output to judge")
        return check
