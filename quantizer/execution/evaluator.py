"""The one evaluator: the check, `compare` and `auto` all score a model through it."""

import math
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.detections import (
    judge_detections,
)
from tflite_quantizer.execution.findings import Finding, broken, judge
from tflite_quantizer.execution.metrics import Metric, OutputFigures, OutputMeter
from tflite_quantizer.execution.outputs import Run, as_shipped, limited
from tflite_quantizer.execution.pairing import counterpart, translated
from tflite_quantizer.execution.reference import Output, Reference, loaded
from tflite_quantizer.execution.roles import Part, Role
from tflite_quantizer.execution.states import Stored, continued
from tflite_quantizer.utils.decibels import MAX_DB
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.system.spool import Spool


@dataclass(frozen=True)
class Score:
    """The properties give the figure of the worst output that has one."""

    outputs: tuple[OutputFigures, ...]
    findings: tuple[Finding, ...]  # For the verdict, the worst first.

    @property
    def quality_db(self) -> float:
        return self.findings[0].quality_db if self.findings else MAX_DB

    @property
    def sqnr_db(self) -> float:
        return min(output.sqnr_db for output in self.outputs)

    @property
    def kl(self) -> float | None:
        return max((o.kl for o in self.outputs if o.kl is not None), default=None)

    @property
    def agreement(self) -> float | None:
        """Of the outputs that are known to hold a choice, or else of the first."""
        scores = [o for o in self.outputs if o.has_choice] or self.outputs[:1]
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
        """What the verdict rests on, and the figures that floors go by if those say more."""
        figures = {"{:.1f} dB": self.sqnr_db, "KL {:.3g}": self.kl, "metric {:.4g}": self.metric}
        if any(output.has_choice for output in self.outputs):
            figures["{:.1%} top-1 agreement"] = self.agreement
        listed = ", ".join(form.format(x) for form, x in figures.items() if x is not None)
        if not self.findings:
            return listed
        says_more = len(self.outputs) > 1 or self.metric is not None
        return self.findings[0].describe() + f" (the worst of any output: {listed})" * says_more


class Evaluator:
    """Runs the float model once and keeps its outputs on disk, to score any number of others."""

    def __init__(
        self,
        model: Model,
        calls: Sequence[Call],
        run: Run = as_shipped,
        metric: Metric | None = None,
        logits: bool | None = None,
        sequence: Sequence[Call] = (),
    ) -> None:
        start = time.perf_counter()
        self.reference, self._metric = (
            Reference(model, calls, run, logits, sequence or calls),
            metric,
        )
        self._run = limited(time.perf_counter() - start)

    def scores(
        self, other: Model, run: Run | None = None, subsets: Sequence[Container[int]] = ()
    ) -> list[Score]:
        """On all calls, and then on each of the `subsets`, which hold the numbers of calls."""
        reference, run = self.reference, run or self._run
        entry_for = partial(counterpart, model=reference.model, other=other)
        groups = [range(len(reference.calls)), *subsets]
        tallies = [
            _Tally(reference, reference.calls, reference.expected, self._metric) for _ in groups
        ]
        kept, spool = {}, Spool()  # The outputs that are not judged by themselves.
        for number, index, actual in run(other, translated(reference.calls, entry_for)):
            if reference.parts.get((reference.calls[number].entry, index)) == []:
                kept[number, index] = spool.park(actual)
            for group, tally in zip(groups, tallies, strict=True):
                if number in group:
                    tally.add(number, index, actual)
        later = _Tally(reference, reference.later, reference.expected_later, None)
        if reference.later:
            for outcome in run(other, translated(continued(reference.steps, kept), entry_for)):
                later.add(*outcome)
        effects = [
            replace(finding, kind="state", detail=f"{finding.detail} after a step on its own state")
            for finding in later.findings()[:1]
        ]
        return [tally.score(kept, effects) for tally in tallies]


class _Tally:
    """The meters for one set of calls: one for each output, and one for each part of a join."""

    def __init__(
        self, reference: Reference, calls: Sequence[Call], expected: Stored, metric: Metric | None
    ) -> None:
        self._reference, self._calls, self._expected, self._metric = (
            reference,
            calls,
            expected,
            metric,
        )
        self._numbers: set[int] = set()
        self._wholes: dict[Output, OutputMeter] = {}
        self._parts: dict[Output, list[tuple[Part, OutputMeter]]] = {}

    def add(self, number: int, index: int, actual: Array) -> None:
        call, reference = self._calls[number], self._reference
        if (number, index) not in self._expected:
            return
        if (output := (call.entry, index)) not in self._wholes:
            name, parts = reference.name(output), reference.parts.get(output, [])
            # The name decides nothing about the verdict, but such an output always shows its KL.
            shows_kl = reference.logits is None and "logit" in name.lower() and len(parts) == 1
            role = parts[0].role if len(parts) == 1 else Role()
            whole = self._wholes[output] = OutputMeter(name, role, self._metric, shows_kl)
            self._parts[output] = [
                (p, OutputMeter(name, p.role) if parts[1:] else whole) for p in parts
            ]
        expected, whole = self._expected[number, index].load(), self._wholes[output]
        whole.add(expected, actual, call.label.load() if call.label else None)
        self._numbers.add(number)
        for part, meter in self._parts[output]:
            if meter is not whole:
                meter.add(part.of(expected), part.of(actual))

    def findings(self, *others: Finding) -> list[Finding]:
        found = [judge(meter, part.label) for own in self._parts.values() for part, meter in own]
        return sorted([*found, *others], key=lambda finding: finding.quality_db)

    def score(self, kept: Stored, effects: Sequence[Finding]) -> Score:
        reference, others = self._reference, list(effects)
        figures = {o: self._wholes[o].figures() for o in reference.numbers if o in self._wholes}
        for output, own in figures.items():
            if output in reference.states:
                figures[output] = replace(own, kind="state", agreement=None)
                others += [] if math.isfinite(own.mse) else [broken(own.name, "state")]
            elif len(reference.parts[output]) > 1:
                figures[output] = replace(own, kind="join")
        for entry, (members, layout) in reference.detections.items():
            numbers = sorted(self._numbers.intersection(reference.numbers[entry, members[0]]))
            pairs = ([loaded(s, n, members) for s in (self._expected, kept)] for n in numbers)
            name = reference.name((entry, next(iter(layout.columns))))
            finding, share = judge_detections(name, layout, pairs)
            others.append(finding)
            for output in figures.keys() & {(entry, at) for at in members}:
                figures[output] = replace(figures[output], kind="detections", agreement=share)
        return Score(tuple(figures.values()), tuple(self.findings(*others)))
