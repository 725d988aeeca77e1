"""One run on one model: the passes in their order, and the loop that checks and retries."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tflite_quantizer.ops.macs import macs
from tflite_quantizer.planning.draft import Draft, RejectedError, Request
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.utils.errors import AccuracyError, DataError
from tflite_quantizer.utils.system import log

if TYPE_CHECKING:
    from tflite_quantizer.calibration.calibrate import Calibration
    from tflite_quantizer.data.samples import Call


@dataclass(frozen=True)
class Pass:
    """A function from a draft to a draft. It is imported when first needed, because imports are
    most of a small job."""

    path: str
    is_needed: Callable[[Draft], object] = lambda draft: True

    def __call__(self, draft: Draft) -> Draft:
        module, _, name = self.path.rpartition(".")
        with log.step(name) as outcome:
            run = getattr(importlib.import_module(f"tflite_quantizer.{module}"), name)
            new: Draft = run(draft)
            outcome.append(new.changes_from(draft))
        return new


def _protects(draft: Draft) -> bool:
    return draft.effort is not None


def _asks_for(step: str, static: bool = False) -> Callable[[Draft], bool]:
    return lambda draft: any(
        step in d.steps and d.is_static >= static for d in draft.plan.decisions
    )


PASSES = (
    # Static rules: keep fragile ops wider, and make the rest easier to quantize.
    Pass("passes.widening.widen_elementwise_ops", _protects),
    Pass("passes.fusion.fuse_activations", _protects),
    Pass("passes.absorption.absorb_biases", _protects),
    Pass("passes.balancing.balance_channels", _protects),
    Pass("passes.widening.widen_products", _protects),
    Pass("passes.widening.reject_repeats", _protects),
    # What the target and the algorithms ask for.
    Pass("passes.lowering.lower_ops", lambda draft: draft.bounds.seen and draft.plan.is_static),
    Pass("passes.scaling.scale_columns", _asks_for("scaling")),
    Pass("passes.rotation.rotate_columns", _asks_for("rotation")),
    Pass("passes.rotation.observe_rotations", _asks_for("rotation", static=True)),
    Pass("passes.fitting.fit_weights", _asks_for("hessian")),
    # From the float model to the quantized one.
    Pass("passes.activation_scales.solve_scales", lambda d: d.bounds.seen or d.request.tie),
    Pass("transformer.transform.transform"),
    Pass("passes.batch.pin_batch", lambda draft: draft.plan.target.fixed_shapes),
    Pass("passes.verifier.verify"),
)

# A retry is taken only for this many dB, since it leaves the recipe further behind. Less is within
# the noise of a check on few samples.
MIN_GAIN_DB = 1.0
# Beyond this many multiply-accumulates a retry takes seconds, and only a poor result gets one.
LARGE_MACS, GOOD_DB_IF_LARGE = 10**10, 12.0


def build(draft: Draft, passes: Sequence[Pass] = PASSES) -> Draft:
    """Run the passes. One that finds fragile ops has planned afresh, so the others start over."""
    for step in passes:
        if step.is_needed(draft):
            before, draft = draft, step(draft)
            if draft.fragile is not before.fragile:
                return build(draft, [other for other in passes if other is not step])
    return draft


def start(request: Request, generator: ParamsGenerator, calls: "Sequence[Call]" = ()) -> Draft:
    with log.step("plan") as outcome:
        draft = Draft.of(request, generator, calls)
        outcome.append(f"{sum(bool(d.form) for d in draft.plan.decisions)} ops to quantize")
    return draft


def best_attempt(first: Draft, only_to_improve: bool = False) -> Draft:
    """Build and check, and give more ops more bits while that helps. With `only_to_improve`, a
    model that no retry could change is not checked."""
    from tflite_quantizer.execution.check import Checker
    from tflite_quantizer.execution.verdict import GOOD_DB
    from tflite_quantizer.planning.fragile import EFFORTS

    protects = first.plan.is_static and not first.request.exact
    best = (protects and _attempt(replace(first, effort=EFFORTS[0]))) or build(first)
    efforts = EFFORTS[1:] if best.effort and not best.fitted else ()  # Fitting is slow to repeat.
    if not first.calls or (only_to_improve and not efforts):
        return best
    checker, tried = Checker(first.plan.model, best.output, first.calls), best.tried
    check = checker.check(best.output)
    good = GOOD_DB_IF_LARGE if sum(map(macs, first.plan.model.ops())) > LARGE_MACS else GOOD_DB
    for effort in efforts:
        if not check or not (
            check.is_ruined or (check.sqnr_db < good and not effort.is_last_resort)
        ):
            break
        log.info(f"retry, since {check.describe()}: {effort}")
        if other := _attempt(replace(first, effort=effort, tried=tried)):
            new, tried = checker.check(other.output), other.tried
            if new and (
                new.sqnr_db > check.sqnr_db + MIN_GAIN_DB or new.is_ruined < check.is_ruined
            ):
                best, check = other, new
            else:
                log.info(f"rejected: it gains less than {MIN_GAIN_DB:g} dB")
    return replace(best, plan=best.plan.reported(check=check))


def _attempt(draft: Draft) -> Draft | None:
    try:
        return build(draft)
    except RejectedError:
        return None


def run(request: Request, calibration: "Calibration | None") -> Draft:
    """The finished draft, unless the model would be ruined."""
    model, rules = request.source.model, request.rules
    if not (calibration and any(rule.uses_data for rule in rules)):
        if needy := next((rule.form for rule in rules if rule.needs_data), None):
            what = "a static recipe" if needy.activations else needy.algorithm
            raise DataError(
                f"{what} needs sample inputs: pass --calibration (calibration= in Python)"
            )
        draft = build(start(request, ParamsGenerator(model, request.target)))
        unused = "the calibration data was not used: this recipe needs none"
        return draft.warned(unused) if calibration else draft
    statistics = calibration.statistics(everything=any(rule.is_static for rule in rules))
    generator = ParamsGenerator(model, request.target, statistics.bind(request.source))
    draft = best_attempt(start(request, generator, calibration.calls))
    if not draft.calls:
        return draft.remarked("Not checked: that takes samples, and saved statistics hold none.")
    if (check := draft.plan.check) and check.is_ruined:
        if request.exact:
            return draft.warned(
                f"the output is ruined ({check.sqnr_db:.1f} dB); see `tflq compare`"
            )
        from tflite_quantizer.refusal import explain_refusal

        raise AccuracyError(explain_refusal(draft))
    return draft
