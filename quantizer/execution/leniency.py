"""How far a verdict on made-up samples can be trusted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tflite_quantizer.data.calls import Call
from tflite_quantizer.execution.evaluator import Evaluator
from tflite_quantizer.execution.findings import Finding
from tflite_quantizer.execution.outputs import Outputs, as_shipped
from tflite_quantizer.utils.decibels import MAX_DB
from tflite_quantizer.utils.graph.codes import Array
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.system.spool import Spool

# Models are less sure of made-up inputs, and scored 3 to 6 dB lower on them than on real ones.
RUINED_DB = 4.0
# Noise of this share of an input's spread is less than a photo's rounding. Outputs that mean
# something kept 37 to 59 dB under it, and landmarks without their subject 25 to 32.
DITHER, STEADY_DB = 1 / 256, 40.0


def condemning(findings: Sequence[Finding], evaluator: Evaluator) -> list[Finding]:
    """Those that show a ruin. The more an output shakes in the float model itself, the worse it
    may be. NaN is never excused."""
    # A state is judged on a step or two, which is too few to rely on.
    sure = (f for f in findings if f.kind != "state" or f.quality_db == -MAX_DB)
    if not (suspect := [finding for finding in sure if finding.quality_db < RUINED_DB]):
        return []
    shaken = evaluator.scores(evaluator.reference.model, _dithered)[0].findings
    steadiness = {(finding.output, finding.part): finding.quality_db for finding in shaken}

    def bar(finding: Finding) -> float:
        return RUINED_DB - max(
            STEADY_DB - steadiness.get((finding.output, finding.part), MAX_DB), 0
        )

    return [f for f in suspect if f.quality_db == -MAX_DB or f.quality_db < bar(f)]


def _dithered(model: Model, calls: Sequence[Call]) -> Outputs:
    rng, spool = np.random.default_rng(0), Spool()

    def shaken(values: Array) -> Array:
        if values.dtype.kind != "f" or not values.size or values.min() < -1e8:  # Ids and masks.
            return values
        noise = DITHER * values.std() * rng.standard_normal(values.shape)
        return (
            values if (values == np.rint(values)).all() else (values + noise).astype(values.dtype)
        )

    feeds = (tuple(spool.park(shaken(values)) for values in call.load()) for call in calls)
    return as_shipped(model, [replace(c, feeds=own) for c, own in zip(calls, feeds, strict=True)])
