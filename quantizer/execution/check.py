"""A run's check of its own result, on as many of its samples as it can afford."""

import math
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from tflite_quantizer.data.calls import Call
from tflite_quantizer.data.listing import spread_over
from tflite_quantizer.execution.evaluator import Evaluator, Score
from tflite_quantizer.execution.findings import CLOSE_DB, DAMAGED_DB, Finding
from tflite_quantizer.execution.gates import Gates, lacking, missed
from tflite_quantizer.execution.leniency import condemning
from tflite_quantizer.execution.outputs import START_SECONDS, Outputs, Run, as_shipped, isolated
from tflite_quantizer.execution.runtime import RunError, micro_runtime
from tflite_quantizer.execution.verdict import verdict, verdict_json
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.targets.profile import Target
from tflite_quantizer.utils import text
from tflite_quantizer.utils.decibels import MAX_DB
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system import log
from tflite_quantizer.utils.system.spool import Spool

# More samples make the figures surer and the run slower. The budgets take about a second each.
MIN_SAMPLES, MAX_SAMPLES = 8, 128
MACS_TO_SPEND, VALUES_TO_SPEND, MICRO_MACS_TO_SPEND = 10**10, 10**7, 10**9
INT16_COST = 30  # Measured: LiteRT's int16 kernels take 20 to 35 times as long as float.
STREAM_STEPS = 64
FEW_MADE_UP = 20  # So few were made up for the check, which takes them all.
MIN_UNSEEN = 4  # Figures from fewer samples are mostly chance, so then all samples count.
SPARE_DB = 5.0  # Retries cost speed, so an SQNR that is close may have a quality this much lower.
UNSEEN_DB = 1.5  # About what a rehearsal loses by its fewer samples. A round figure.
MICRO_MACS_PER_SECOND = 10**7  # For the time limit. Its reference kernels do 50 times that.
INCONCLUSIVE = "On such samples that proves nothing, so compare it on real ones"


@dataclass(frozen=True)
class Check:
    """How a quantized model did. `output`, `sqnr_db` and `agreement` are of its worst output."""

    samples: int
    held_out: int  # Of those, how many it was neither calibrated on nor fitted to.
    findings: tuple[Finding, ...]  # The worst first.
    sqnr_db: float = -MAX_DB
    agreement: float | None = None
    margin_db: float = -MAX_DB  # The figure that retries try to raise.
    missed: tuple[str, ...] = ()  # The user's gates.
    runtime: str = "LiteRT"
    is_of_held_out: bool = False  # Whether the figures leave the other samples out.
    made_up: str = ""  # What the samples are, if they are not the user's.
    is_excused: bool = False  # It is poor on made-up samples, but not so as to prove a ruin.

    @property
    def output(self) -> str:
        return self.findings[0].output

    @property
    def quality_db(self) -> float:
        return self.findings[0].quality_db

    @property
    def is_ruined(self) -> bool:
        return self.quality_db < DAMAGED_DB and not self.is_excused

    @property
    def fails(self) -> bool:
        return self.is_ruined or bool(self.missed)

    @property
    def is_good(self) -> bool:
        return self.margin_db >= CLOSE_DB and not self.fails

    def describe(self) -> str:
        kind = {0: "calibration sample", self.samples: "held-out sample"}.get(self.held_out)
        samples = text.count(self.samples, kind or "sample")
        if self.is_of_held_out:
            samples = f"the {self.held_out} held out of {samples}"
        elif not kind:
            samples += f", {self.held_out} of them held out"
        if self.made_up:
            samples = f"{text.count(self.samples, 'made-up sample')} of {self.made_up}"
        where = f" on {samples}" + f", on {self.runtime}" * (self.runtime != "LiteRT")
        return f"{self.findings[0].describe()}{where}. {self._verdict()[1]}"

    def _verdict(self) -> tuple[str, str]:
        return ("unknown", INCONCLUSIVE) if self.is_excused else verdict(self.quality_db)

    def to_json(self) -> dict[str, Any]:
        names = ("samples", "held_out", "runtime", "output", "sqnr_db", "agreement", "is_ruined")
        figures = {name: getattr(self, name) for name in names} | {"made_up": bool(self.made_up)}
        grade, words = self._verdict()
        return figures | verdict_json(self.findings) | {"grade": grade, "verdict": words}


def _cost(model: Model, without: Container[int] = ()) -> int:
    """Of all subgraphs but some."""
    graphs = (graph for index, graph in enumerate(model.subgraphs) if index not in without)
    products = (op for graph in graphs for op in graph.ops if macs(op))
    return sum(macs(op) * (INT16_COST if op.outputs[0].type == "INT16" else 1) for op in products)


def affordable(
    model: Model, calls: Sequence[Call], least: int = MIN_SAMPLES, most: int = MAX_SAMPLES
) -> list[Call]:
    """For each signature, calls from all over the set, in their order. Held-out ones come first,
    and those with the largest inputs next, since rare events tend to be among them."""
    chosen, entries = set[int](), {call.entry.subgraph for call in calls}
    for own in group_by(calls, lambda call: call.entry.key).values():
        cost = len(entries) * _cost(model, entries - {own[0].entry.subgraph})
        values = len(entries) * sum(tensor.size for _, tensor in own[0].entry.outputs)
        count = min(MACS_TO_SPEND // max(cost, 1), VALUES_TO_SPEND // max(values, 1))
        count = min(max(count, least), most)
        if any(call.carried for call in own):  # Errors in a state add up over many steps.
            length = min(count, STREAM_STEPS)
            starts = spread_over(range(0, max(len(own) - length, 0) + 1, length), count // length)
            chosen.update(id(call) for start in starts for call in own[start : start + length])
            continue
        held_out = spread_over([call for call in own if call.is_held_out], count)
        largest = sorted(own, key=lambda call: -call.peak)[: count // 8]
        others = spread_over([call for call in own if not call.is_held_out], count)
        kept = dict.fromkeys(map(id, [*held_out, *largest]))
        more = [call for call in others if id(call) not in kept]
        chosen.update(islice(kept, count), map(id, spread_over(more, count - len(kept))))
    return [call for call in calls if id(call) in chosen]


class Checker:
    """Runs the float model for the first check, whose model also sets the number of samples."""

    def __init__(
        self, model: Model, target: Target, calls: Sequence[Call], gates: Gates, made_up: str = ""
    ) -> None:
        self.model, self.target, self.gates, self.made_up = model, target, gates, made_up
        self._sequence = calls
        self._evaluator: Evaluator | None = None
        self.calls: Sequence[Call] = ()

    def check(self, quantized: Model, seen: Sequence[Call]) -> Check:
        """`seen` are the calls that the model was calibrated on or fitted to."""
        if self._evaluator is None:
            is_few = self.made_up and len(self._sequence) <= FEW_MADE_UP
            self.calls = self._sequence if is_few else affordable(quantized, self._sequence)
            with log.step(f"run the float model on {len(self.calls)} samples"):
                self._evaluator = Evaluator(self.model, self.calls, sequence=self._sequence)
        known = set(map(id, seen))
        unseen = {n for n, c in enumerate(self.calls) if id(c) not in known}
        return self._check(quantized, None, len(self.calls), unseen)

    def check_with(
        self, finished: Model, rehearse: Callable[[], Check | None], to_beat: float
    ) -> Check:
        """The check of a rehearsal, unless the finished model does worse. Where runs are costly,
        two samples must do to show that nothing broke in that one."""
        if _cost(finished) * MIN_SAMPLES > 10 * MACS_TO_SPEND and (rehearsed := rehearse()):
            if rehearsed.is_ruined or rehearsed.margin_db <= to_beat:
                return rehearsed
            check = self._check(finished, as_shipped, 2, ())
            return check if check.quality_db < DAMAGED_DB / 2 else rehearsed
        check = self.check(finished, self._sequence)
        if check.fails or check.margin_db <= to_beat or not (rehearsed := rehearse()):
            return check
        return replace(rehearsed, margin_db=min(check.margin_db, rehearsed.margin_db + UNSEEN_DB))

    def on_target(self, finished: Model, check: Check) -> tuple[Check, str]:
        """The worse of `check` and one on the target's own runtime, and what to say about that."""
        if self.target.runtime != "micro":
            return check, ""
        count = min(
            MICRO_MACS_TO_SPEND // (work := sum(map(macs, finished.ops())) + 1), len(self.calls)
        )
        is_plain = all(call.entry.subgraph == 0 and call.has_stored_shapes for call in self.calls)
        obstacles = {
            "the package tflite-micro is not installed": micro_runtime() is None,
            "the model has custom ops": any(op.custom_code for op in finished.ops()),
            "it runs only the main subgraph, at its stored shapes": not is_plain,
            "the model is too large for its reference kernels": not count,
        }
        if why := next((text for text, holds in obstacles.items() if holds), None):
            return check, f"Not checked on TFLite Micro: {why}."

        def run(model: Model, calls: Sequence[Call]) -> Outputs:
            seconds = 2 * START_SECONDS + len(calls) * (work / MICRO_MACS_PER_SECOND + 0.1)
            return isolated(model, calls, seconds, on_micro=True)

        own = replace(self._check(finished, run, count, ()), runtime="TFLite Micro")
        if own.is_ruined > check.is_ruined:
            return own, ""
        return check, f"Checked: {own.describe()}."

    def _check(self, model: Model, run: Run | None, count: int, unseen: Collection[int]) -> Check:
        """On the first `count` calls."""
        assert self._evaluator is not None
        count = min(count, len(self.calls))
        is_stream = any(call.carried for call in self.calls)  # Its steps are much alike.
        subsets = [unseen] if MIN_UNSEEN * (1 + 3 * is_stream) <= len(unseen) < count else []
        with log.step("check") as outcome:
            try:
                first = (lambda m, calls: run(m, calls[:count])) if run else None
                scores = self._evaluator.scores(model, first, subsets)
            except RunError as error:
                check = Check(count, len(unseen), (Finding("", "run", -MAX_DB, str(error)),))
            else:
                # The held-out samples speak, unless only the others show a ruin.
                hides_ruin = scores[0].quality_db < DAMAGED_DB <= scores[-1].quality_db
                is_unseen = bool(subsets) and not hides_ruin
                check = self._judged(scores[-is_unseen], count, len(unseen))
                margin = (
                    _margin(scores[0]) + _margin(scores[-is_unseen])
                ) / 2  # Steadier than either.
                check = replace(check, is_of_held_out=is_unseen, margin_db=margin)
                if self.made_up and check.is_ruined:
                    proof = condemning(check.findings, self._evaluator)
                    findings = tuple(dict.fromkeys([*proof, *check.findings]))
                    check = replace(check, findings=findings, is_excused=not proof)
            outcome.append((check := replace(check, made_up=self.made_up)).describe())
        return check

    def _judged(self, score: Score, samples: int, held_out: int) -> Check:
        if lacks := lacking(score, self.gates):
            raise QuantizerError(lacks[0])
        worst = next(output for output in score.outputs if output.name == score.findings[0].output)
        agreement = worst.agreement if worst.has_choice else None
        gates = tuple(missed(score, self.gates))
        return Check(samples, held_out, score.findings, worst.sqnr_db, agreement, missed=gates)


def _margin(score: Score) -> float:
    if score.quality_db < DAMAGED_DB:
        return score.quality_db
    signals = (o for o in score.outputs if o.kind in ("scores", "regression", "join") and o.cosine)
    return min([score.quality_db + SPARE_DB, *(output.sqnr_db for output in signals)])


def calls_for(target: Target, calls: Sequence[Call]) -> Sequence[Call]:
    """Where the target goes by the stored batch size, larger batches are cut to it."""
    spool = Spool()

    def cut(call: Call) -> Call:
        feeds = list(call.feeds)
        for at, (_, tensor) in enumerate(call.entry.inputs):
            if tensor.signature[:1] == (-1,) and math.prod(feeds[at].shape[:1]) > tensor.shape[0]:
                feeds[at] = spool.park(feeds[at].load()[: tensor.shape[0]])
        return replace(call, feeds=tuple(feeds))

    if not target.reads_stored_shapes:
        return calls
    return [call if call.has_stored_shapes else cut(call) for call in calls]
