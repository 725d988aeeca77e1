"""Scores a model's outputs against the float model's a stage at a time, in bounded memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tflite_quantizer.data.samples import Call
from tflite_quantizer.execution.evaluator import Score, Speed
from tflite_quantizer.execution.metrics import Metric, OutputFigures, OutputMeter
from tflite_quantizer.execution.pairing import counterpart, feeds_for
from tflite_quantizer.execution.sweep import Sweep
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.planning.plan import Check
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.codes import Array, to_real
from tflite_quantizer.utils.graph.ir import Model, Signature, Tensor
from tflite_quantizer.utils.system.spool import Spool

RUINED_DB, RUINED_KL, RUINED_AGREEMENT = 5.0, 2.5, 0.3
HARMLESS_PROBABILITY_ERROR = 0.02  # A detector's "no" is no less a no at 0.002 than at 0.001.
MAX_SAMPLES, MACS_TO_SPEND = 32, 10**10
INT16_COST = 30  # Its kernels are this much slower.

Place = tuple[int, int]
"""The number of a call, and of an output of its signature."""


def first_calls(calls: Sequence[Call], limit: int) -> list[Call]:
    """Of each signature."""
    counts: Counter[str | None] = Counter()
    kept = []
    for call in calls:
        counts[call.entry.key] += 1
        if counts[call.entry.key] <= limit:
            kept.append(call)
    return kept


class Checker:
    """Runs the float model once, and keeps its outputs on disk."""

    def __init__(self, model: Model, calls: Sequence[Call], metric: Metric | None = None) -> None:
        self.model, self.calls, self._metric = model, calls, metric
        spool = Spool()
        self._expected = {place: spool.park(values) for place, values in _outputs(model, calls)}

    @staticmethod
    def affordable(quantized: Model, calls: Sequence[Call]) -> list[Call]:
        """As many of the calls as take about a second at most."""
        heavy = (op for op in quantized.ops() if macs(op))
        cost = sum(macs(op) * (INT16_COST if op.outputs[0].type == "INT16" else 1) for op in heavy)
        return first_calls(calls, min(max(MACS_TO_SPEND // max(cost, 1), 1), MAX_SAMPLES))

    def _pairs(self, quantized: Model) -> Iterator[tuple[int, int, Array]]:
        """The call, the output and the quantized model's values, for outputs that hold numbers."""
        entries = {c.entry: counterpart(c.entry, self.model, quantized) for c in self.calls}
        spool = Spool()
        calls = [
            replace(call, entry=entry)
            if _takes_the_same(call.entry, entry)
            else Call(entry, tuple(map(spool.park, feeds_for(call, entry))))
            for call in self.calls
            for entry in [entries[call.entry]]
        ]
        for place, actual in _outputs(quantized, calls):
            if (expected := self._expected.get(place)) and expected.dtype.kind in "biuf":
                yield *place, actual

    def _figures(self, quantized: Model, parts: int = 1) -> list[dict[Tensor, OutputFigures]]:
        """By output: on all calls, and then on each of several parts of them."""
        meters: defaultdict[int, dict[Tensor, OutputMeter]] = defaultdict(dict)
        for number, index, actual in self._pairs(quantized):
            call, expected = self.calls[number], self._expected[number, index].load()
            name, tensor = call.entry.outputs[index]
            for part in (-1, number % parts) if parts > 1 else (-1,):
                if tensor not in meters[part]:
                    meters[part][tensor] = OutputMeter(name, self._metric)
                meters[part][tensor].add(
                    expected, actual, call.label.load() if call.label else None
                )
        return [{t: m.figures() for t, m in own.items()} for own in meters.values()] or [{}]

    def scores(self, quantized: Model, parts: int = 1) -> list[Score]:
        """On all calls, and then on each of several parts of them."""
        found = self._figures(quantized, parts)
        if not found[0]:
            raise ModelError("the model has no output of real numbers to compare")
        return [Score(tuple(figures.values()), Speed(math.nan, ())) for figures in found]

    def check(self, quantized: Model) -> Check | None:
        """The worst output that holds real numbers rather than indices, if there is one."""
        squashed = {op.outputs[0] for op in self.model.ops() if op.kind == "LOGISTIC"}
        real = {
            t: f
            for t, f in self._figures(quantized)[0].items()
            if "FLOAT" in t.type or t.quantization
        }
        telling = [
            figures
            for tensor, figures in real.items()
            if tensor not in squashed or not figures.mse < HARMLESS_PROBABILITY_ERROR**2
        ]
        worst = min(telling or real.values(), key=lambda figures: figures.sqnr_db, default=None)
        if worst is None:
            return None
        # Logits can share a large offset, which keeps their SQNR high while every choice is wrong.
        is_lost = (worst.kl or 0) > RUINED_KL and (worst.agreement or 0) < RUINED_AGREEMENT
        is_ruined = bool(telling) and (worst.sqnr_db < RUINED_DB or is_lost)
        agreement = None if worst.kl is None else worst.agreement
        return Check(len(self.calls), worst.name, worst.sqnr_db, agreement, is_ruined)


def _takes_the_same(entry: Signature, other: Signature) -> bool:
    return all(a.type == b.type for (_, a), (_, b) in zip(entry.inputs, other.inputs, strict=True))


def _outputs(model: Model, calls: Sequence[Call]) -> Iterator[tuple[Place, Array]]:
    """In real numbers, as each stage makes them."""
    for subgraph in dict.fromkeys(call.entry.subgraph for call in calls):
        own = [(n, call.entry) for n, call in enumerate(calls) if call.entry.subgraph == subgraph]
        sweep = Sweep(model, subgraph, calls)
        outputs = set(sweep.graph.outputs)
        for stage in list(sweep.stages()):
            wanted = [tensor for op in stage for tensor in op.outputs if tensor in outputs]
            for (number, entry), values in zip(own, sweep.values(wanted), strict=True):
                for index, (_, tensor) in enumerate(entry.outputs):
                    if tensor in values:
                        yield (number, index), to_real(values[tensor], tensor)
