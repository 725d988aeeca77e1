"""A run with samples: it doubts them, checks the model on them, and hands over nothing ruined."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.attempts import best_attempt, build_like, first_attempt
from tflite_quantizer.calibration.calibrate import Calibration
from tflite_quantizer.data.doubts import doubts, input_ranges
from tflite_quantizer.data.listing import spread_over
from tflite_quantizer.execution.check import MIN_SAMPLES, MIN_UNSEEN, Check, Checker, calls_for
from tflite_quantizer.execution.runtime import RunError
from tflite_quantizer.execution.timing import Timing, timing
from tflite_quantizer.pipeline import planner, start
from tflite_quantizer.planning.draft import Draft, RejectedError, Request
from tflite_quantizer.planning.interface import dead_inputs
from tflite_quantizer.planning.speed import slow_ops
from tflite_quantizer.planning.unseen import with_no_more_room
from tflite_quantizer.targets.costs import read_costs
from tflite_quantizer.utils.errors import (
    AccuracyError,
    DataError,
    RecipeError,
    TargetError,
    UnfitError,
)
from tflite_quantizer.utils.graph.ir import Tensor
from tflite_quantizer.utils.grouping import group_by
from tflite_quantizer.utils.system import log

Seen = Mapping[Tensor, Observed]

# Fitted weights are not fitted again for the check, so they go without some samples for good.
MAX_WITHHELD_SHARE = 1 / 8
EXACT = "--exact (exact=True in Python)"


def run_checked(request: Request, calibration: Calibration) -> Draft:
    is_stream = any(call.carried for call in calibration.calls)
    if is_stream and not any(rule.is_static for rule in request.rules):
        request = replace(request, tie=())  # They have served to read a stream.
    run = _Run(request, calibration)
    real = () if calibration.made_up else calibration.calls
    warnings = run.doubt(doubts(request.source.model, real))
    try:
        draft = run.finished(request)
    except RunError as error:  # Of the float model. A quantized one that fails is judged ruined.
        if calibration.made_up and run.uses_data:
            raise UnfitError(error) from None
        if run.uses_data or request.gates:
            raise
        draft = first_attempt(run.start(request, {})).remarked(f"Not checked: {error}.")
    warnings += run.doubt(dead_inputs(draft.plan, draft.formats, draft.bounds))
    if (check := draft.plan.check) and check.is_ruined and request.exact:
        warnings.append(f"the output is ruined: {check.describe()}; see `tflq compare`")
    elif check and check.is_ruined:
        from tflite_quantizer.mending import mended  # It imports all of `compare`.

        draft = mended(draft, run.finished, run.checker.calls)
        check = draft.plan.check
    if check and check.missed:
        raise AccuracyError(
            f"{'; '.join(check.missed)}, so nothing was written: {check.describe()}"
        )
    ranges = input_ranges(request.source.model, real)
    plan = draft.plan.reported(inputs=tuple(ranges), timing=run.time(draft))
    return replace(draft, plan=plan).warned(*warnings)


class _Run:
    def __init__(self, request: Request, calibration: Calibration) -> None:
        self.request, self.calibration = request, calibration
        self.calls = calls_for(request.target, calibration.calls)
        made_up, model = calibration.made_up, request.source.model
        self.checker = Checker(model, request.target, self.calls, request.gates, made_up)
        self.uses_data = any(r.needs_data if made_up else r.uses_data for r in request.rules)
        self.seen: Seen = {}
        self.seen_in_rehearsal: Seen = {}

    def doubt(self, found: Iterable[str]) -> list[str]:
        """Samples that only check the model cannot harm it, so then a doubt is a warning."""
        sentences = list(found)
        if sentences and self.uses_data and not self.request.exact:
            raise DataError(f"{sentences[0]}. To go on all the same, pass {EXACT}")
        return sentences

    def start(self, request: Request, seen: Seen) -> Draft:
        first = start(request, planner(request, seen), self.calls if self.uses_data else ())
        units = list(
            group_by(self.calls, lambda c: c.passage if c.passage is not None else -id(c)).values()
        )
        spare = min(int(len(units) * MAX_WITHHELD_SHARE), MIN_SAMPLES)
        if spare < MIN_UNSEEN or not (request.check and _fits_weights(first)):
            return first
        count = max(MIN_UNSEEN, min(len(units) // 16, spare))
        some = spread_over([own for own in units if own[0].is_held_out], count)
        withheld = {id(call) for own in some for call in own}
        return replace(first, calls=[call for call in self.calls if id(call) not in withheld])

    def finished(self, request: Request) -> Draft:
        """The best model that the recipe allows, with its check."""
        if self.uses_data and not self.seen:
            fits = any(rule.form and "hessian" in rule.form.steps for rule in request.rules)
            statistics = self.calibration.statistics(any(r.is_static for r in request.rules), fits)
            self.seen = statistics.bind(request.source)
            fewer = statistics.without_held_out.bind(request.source)
            self.seen_in_rehearsal = with_no_more_room(fewer, self.seen)
        first = self.start(request, self.seen)
        if not (self.calls and request.check):
            why = "that takes samples, and saved statistics hold none"
            why = why if request.check else "--no-check was given"
            if request.gates:
                raise DataError(f"a quality floor cannot be checked: {why}")
            return first_attempt(first).remarked(f"Not checked: {why}.")
        draft, check = best_attempt(
            first, first_attempt(first), partial(self._judge, self._blind(first))
        )
        check, remark = self.checker.on_target(draft.output, check)
        draft = draft.remarked(remark) if remark else draft
        return replace(draft, plan=draft.plan.reported(check=check))

    def time(self, draft: Draft) -> Timing | None:
        """Only where this machine is like the target, and the model is known to come to an end."""
        plan, source = draft.plan, self.request.source.model
        if not (plan.target.costs and plan.check) or plan.check.findings[0].kind == "run":
            return None
        costs, call = read_costs(plan.target.costs), self.checker.calls[-1]
        with suppress(RunError), log.step("time"):  # A call may need those before it.
            return timing(source, draft.output, call, costs, bool(slow_ops(plan)))
        return None

    def _blind(self, first: Draft) -> Draft | None:
        """The same start without the held-out samples, if a rehearsal can do without them."""
        known = [call for call in self.calls if not call.is_held_out]
        if not first.plan.is_static or _fits_weights(first) or len(known) == len(self.calls):
            return None
        if self.seen_in_rehearsal.keys() != self.seen.keys():  # Only they reach some branch.
            return None
        with suppress(RecipeError):  # The full statistics may still do.
            return replace(self.start(first.request, self.seen_in_rehearsal), calls=known)
        return None

    def _judge(self, blind: Draft | None, draft: Draft, to_beat: float) -> Check:
        """Ranges fit the samples that they come from better than any others. So the same plan is
        built without the held-out samples too, and scored on those."""

        def rehearse() -> Check | None:
            with (
                suppress(DataError, RejectedError, TargetError),
                log.step("rehearse without held-out samples"),
            ):
                assert blind is not None
                return self.checker.check(build_like(draft, blind).output, blind.calls)
            return None

        if blind is None:
            return self.checker.check(draft.output, draft.calls)
        return self.checker.check_with(draft.output, rehearse, to_beat)


def _fits_weights(draft: Draft) -> bool:
    return any("hessian" in decision.steps for decision in draft.plan.decisions)
