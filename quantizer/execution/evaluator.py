"""The one evaluator: the check, `compare` and `auto` all score a model through it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tflite_quantizer.data.samples import Call
from tflite_quantizer.execution.metrics import Metric, OutputFigures, OutputMeter
from tflite_quantizer.execution.outputs import Outputs, in_stages
from tflite_quantizer.execution.pairing import counterpart, translated
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.system.spool import Spool

Run = Callable[[Model, Sequence[Call]], Outputs]


@dataclass(frozen=True)
class Score:
    """The properties give the figure of the worst output that has one."""

    outputs: tuple[OutputFigures, ...]
    tensors: tuple[Tensor, ...] = field(repr=False)  # The float model's, for each output.

    @property
    def sqnr_db(self) -> float:
        return min(output.sqnr_db for output in self.outputs)

    @property
    def kl(self) -> float | None:
        return max((o.kl for o in self.outputs if o.kl is not None), default=None)

    @property
    def agreement(self) -> float | None:
        """Of the outputs that are known to hold class scores, or else of the first."""
        scores = [o for o in self.outputs if o.kl is not None] or self.outputs[:1]
        return min((o.agreement for o in scores if o.agreement is not None), default=None)

    @property
    def metric(self) -> float | None:
        return min((o.metric for o in self.outputs if o.metric is not None), default=None)

    @property
    def accuracy(self) -> float | None:
        """Of the first output that the labels fit."""
        return next((o.accuracy for o in self.outputs if o.accuracy is not None), None)

    @property
    def float_accuracy(self) -> float | None:
        return next((o.float_accuracy for o in self.outputs if o.accuracy is not None), None)

    def describe(self) -> str:
        figures = {"{:.1f} dB": self.sqnr_db, "KL {:.3g}": self.kl, "metric {:.4g}": self.metric}
        if self.kl is not None:
            figures["{:.1%} top-1 agreement"] = self.agreement
        return ", ".join(form.format(value) for form, value in figures.items() if value is not None)


class Evaluator:
    """Runs the float model once and keeps its outputs on disk, to score any number of others."""

    def __init__(
        self,
        model: Model,
        calls: Sequence[Call],
        run: Run = in_stages,
        metric: Metric | None = None,
        logits: bool | None = None,
    ) -> None:
        self.model, self.calls, self._options, spool = model, calls, (metric, logits), Spool()
        self._expected = {
            (number, index): spool.park(values)
            for number, index, values in run(model, calls)
            if values.dtype.kind in "biuf"
        }

    @property
    def has_outputs(self) -> bool:
        """Whether any output holds numbers."""
        return bool(self._expected)

    def scores(self, other: Model, run: Run = in_stages, parts: int = 1) -> list[Score]:
        """On all calls, and then on each of several parts of them, if asked."""
        if not self.has_outputs:
            raise ModelError("the model has no output of real numbers to compare")
        calls = translated(self.calls, lambda entry: counterpart(entry, self.model, other))
        entries = list(dict.fromkeys(call.entry for call in self.calls))
        meters: defaultdict[int, dict[tuple[int, int], OutputMeter]] = defaultdict(dict)
        for number, index, actual in run(other, calls):
            if (parked := self._expected.get((number, index))) is None:
                continue
            call, expected = self.calls[number], parked.load()
            key, name = (entries.index(call.entry), index), call.entry.outputs[index][0]
            name = f"{call.entry.key}/{name}" if len(self.model.signatures) > 1 else name
            for part in (-1, number % parts) if parts > 1 else (-1,):
                if key not in meters[part]:
                    meters[part][key] = OutputMeter(name, *self._options)
                meters[part][key].add(expected, actual, call.label.load() if call.label else None)
        return [
            Score(
                tuple(own[key].figures() for key in sorted(own)),
                tuple(entries[entry].outputs[index][1] for entry, index in sorted(own)),
            )
            for own in meters.values()
        ]
