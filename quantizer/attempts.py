"""Builds a model, and while its check is poor, tries what else the recipe allows."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import compress

from tflite_quantizer.algorithms.grid import PER_TENSOR
from tflite_quantizer.execution.check import Check
from tflite_quantizer.execution.findings import CLOSE_DB
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.pipeline import PASSES, build
from tflite_quantizer.planning.draft import Draft, RejectedError
from tflite_quantizer.planning.efforts import ROOMS, Effort, efforts
from tflite_quantizer.utils.system import log

# A retry is taken only for this many dB, since it leaves the recipe further behind. Less is within
# the noise of a check on few samples.
MIN_GAIN_DB = 1.0
FREE_DB = 0.3  # The same for a retry that costs the model nothing.
CHEAP_MACS = 10**8  # A smaller model that needs a retry gets them all, since each is quick.
MAX_FITTED_MACS = 2 * 10**9  # Fitting a larger one unasked would take minutes.

Judge = Callable[[Draft, float], Check]
"""Checks a built draft. It may cut that short if the margin cannot beat the given one."""


def first_attempt(first: Draft) -> Draft:
    if first.plan.is_static and not first.request.exact:
        with suppress(RejectedError):
            return build(replace(first, effort=efforts(first.plan.target)[0]))
    return build(replace(first, effort=None))


def build_like(built: Draft, first: Draft) -> Draft:
    """`first`, with the same ops kept wider as in `built`."""
    first = first.replanned(built.fragile) if built.fragile else first
    passes = [step for step in PASSES if not step.path.startswith("passes.widening")]
    return build(replace(first, effort=built.effort), passes)


def can_retry(built: Draft) -> bool:
    return built.effort is not None and not built.fitted  # Fitting is slow to repeat.


def best_attempt(first: Draft, best: Draft, judge: Judge) -> tuple[Draft, Check]:
    """`best` is the first attempt at `first`. More ops get more bits while that helps. Where they
    cannot be float, ranges and weights are then chosen by their effect on the outputs."""
    check, tried = judge(best, -math.inf), best.tried
    if not can_retry(best):
        return best, check
    least, target = check.margin_db + MIN_GAIN_DB, first.plan.target
    size = sum(map(macs, first.plan.model.ops()))

    def improves(effort: Effort, gain: float) -> bool:
        nonlocal best, check, tried
        log.info(f"retry, since {check.describe()}: {effort}")
        with suppress(RejectedError):
            other = build(replace(first, effort=effort, tried=tried))
            to_beat = max(check.margin_db + gain, least)
            new, tried = judge(other, -math.inf if check.fails else to_beat), other.tried
            if (_passes(new), new.margin_db) > (_passes(check), to_beat):
                best, check = other, new
                return True
            log.info("rejected: it gains too little, or less than another")
        return False

    for effort in () if check.is_good else efforts(target)[1:]:
        if (check.is_good and size >= CHEAP_MACS) or (effort.is_last_resort and not check.fails):
            break
        improves(effort, MIN_GAIN_DB * check.is_good)
    if target.fallback.fragile == "float":
        return best, check
    least = -math.inf  # These cost no speed, so less of a gain will do.
    for room in ROOMS:
        if check.is_good or not best.effort:
            break
        if not improves(replace(best.effort, room=room), FREE_DB):
            break
    is_poor = check.quality_db < CLOSE_DB or check.fails
    most = MAX_FITTED_MACS if is_poor else CHEAP_MACS if _has_one_scale(best) else -1
    if best.effort and first.calls and size <= most:
        improves(replace(best.effort, fits=True), FREE_DB)
    return best, check


def _has_one_scale(draft: Draft) -> bool:
    """Whether most weights lost their scales for each channel, of which fitting makes up some."""
    layers = [d for d in draft.plan.decisions if d.is_static and d.weights and d.form]
    sizes = [d.weights[0].constant.size for d in layers]
    coarse = (d.reason and d.form and d.form.block == PER_TENSOR for d in layers)
    return 2 * sum(compress(sizes, coarse)) > sum(sizes)


def _passes(check: Check) -> tuple[bool, bool]:
    return not check.is_ruined, not check.fails
