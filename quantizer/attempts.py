"""Builds a model, and while its check is poor, tries what else the recipe allows."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tflite_quantizer.execution.check import Check
from tflite_quantizer.ops.macs import macs
from tflite_quantizer.pipeline import PASSES, build
from tflite_quantizer.planning.draft import Draft, RejectedError
from tflite_quantizer.planning.fragile import EFFORTS
from tflite_quantizer.utils.system import log

# A retry is taken only for this many dB, since it leaves the recipe further behind. Less is within
# the noise of a check on few samples.
MIN_GAIN_DB = 1.0
CHEAP_MACS = 10**8  # A smaller model that needs a retry gets them all, since each is quick.

Judge = Callable[[Draft, float], Check]
"""Checks a built draft. It may cut that short if the margin cannot beat the given one."""


def first_attempt(first: Draft) -> Draft:
    if first.plan.is_static and not first.request.exact:
        with suppress(RejectedError):
            return build(replace(first, effort=EFFORTS[0]))
    return build(replace(first, effort=None))


def build_like(built: Draft, first: Draft) -> Draft:
    """`first`, with the same ops kept wider as in `built`."""
    first = first.replanned(built.fragile) if built.fragile else first
    passes = [step for step in PASSES if not step.path.startswith("passes.widening")]
    return build(replace(first, effort=built.effort), passes)


def can_retry(built: Draft) -> bool:
    return built.effort is not None and not built.fitted  # Fitting is slow to repeat.


def best_attempt(first: Draft, best: Draft, judge: Judge) -> tuple[Draft, Check]:
    """`best` is the first attempt at `first`. More ops get more bits while that helps."""
    check, tried = judge(best, -math.inf), best.tried
    least = check.margin_db + MIN_GAIN_DB
    is_cheap = sum(map(macs, first.plan.model.ops())) < CHEAP_MACS
    for effort in EFFORTS[1:] if can_retry(best) and not check.is_good else ():
        if (check.is_good and not is_cheap) or (effort.is_last_resort and not check.fails):
            break
        log.info(f"retry, since {check.describe()}: {effort}")
        with suppress(RejectedError):
            other = build(replace(first, effort=effort, tried=tried))
            to_beat = max(check.margin_db + MIN_GAIN_DB * check.is_good, least)
            new, tried = judge(other, -math.inf if check.fails else to_beat), other.tried
            if (_passes(new), new.margin_db) > (_passes(check), to_beat):
                best, check = other, new
            else:
                log.info(f"rejected: it gains less than {MIN_GAIN_DB:g} dB, or less than another")
    return best, check


def _passes(check: Check) -> tuple[bool, bool]:
    return not check.is_ruined, not check.fails
