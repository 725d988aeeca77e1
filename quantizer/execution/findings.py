"""The figures that count for each role of an output, on one scale.

That scale is a signal-to-noise ratio in dB, with whatever the output is for as the signal.
"""

import math
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.execution.metrics import OutputMeter
from tflite_quantizer.utils import text
from tflite_quantizer.utils.decibels import MAX_DB, decibels

DAMAGED_DB, CLOSE_DB, VERY_CLOSE_DB, INEXACT_DB = 10.0, 20.0, 30.0, 99.0
# Shares of agreement, and the dB that count as equally good. They line up about so for the
# classifiers and the language model in the benchmarks.
SHARES = (0, 0.6, 0.95, 0.99, 1), (0, DAMAGED_DB, CLOSE_DB, VERY_CLOSE_DB, 40)
BENEFIT = 2  # Imagined hits, so that one or two misses among few cases condemn no model.
# Scores whose best class is wrong about every other time are damaged, unless near ties explain it.
LOST_AGREEMENT, LOST_KL = 0.56, 0.5


@dataclass(frozen=True)
class Finding:
    """How one output, or one part of it, came through."""

    output: str
    kind: str  # scores, indices, regression, peaks, detections, state, or run if that fails
    quality_db: float
    detail: str  # The figures in words, after the output's name.
    part: str = ""

    def describe(self) -> str:
        if self.kind == "run":
            return f"the model does not run ({self.detail})"
        part = f"the part {text.quoted(self.part)} of " if self.part else ""
        return f"{part}{text.quoted(self.output)} {self.detail}"


def share_db(hits: float, total: float) -> float:
    return float(np.interp((hits + BENEFIT) / (total + BENEFIT), *SHARES))


def broken(output: str, kind: str) -> Finding:
    return Finding(output, kind, -MAX_DB, "holds NaN or infinity, or has another shape")


def judge(meter: OutputMeter, part: str = "") -> Finding:
    role, figures, sums = meter.role, meter.figures(), meter.sums
    kind: str = role.kind
    if not math.isfinite(sums["error"]):
        return broken(figures.name, kind)
    words = ["no error" if figures.sqnr_db == MAX_DB else f"{figures.sqnr_db:.1f} dB"]
    agreement, rows = figures.agreement or 0, meter.counts["agreement"]
    if kind == "indices":
        quality, words = share_db(sums["agreement"], rows), [f"{agreement:.0%} agreement"]
    elif kind == "scores":
        # The share of the scores' information that is lost. For flat scores this is their SQNR.
        quality = decibels(max(sums["information"], 0), max(sums["lost"], 0))
        is_lost = (sums["agreement"] + BENEFIT) < LOST_AGREEMENT * (rows + BENEFIT)
        if is_lost and (figures.kl or 0) > LOST_KL:
            quality = min(quality, share_db(sums["agreement"], rows))
        words += [f"KL {figures.kl or 0:.3g}", f"{agreement:.0%} top-1 agreement"]
    else:
        quality = decibels(sums["spread"], sums["unmasked error"])
        varying = decibels(sums["variation"], sums["error"]) if sums["variation"] else quality
        if (least := min(quality, varying)) < figures.sqnr_db - 1:
            words.append(f"{least:.1f} dB against its spread")
        # Landmarks and embeddings also vary little over like samples, so this alone condemns none.
        quality = min(quality, max(varying, DAMAGED_DB))
    kept, peaks = sums["peaks kept"], sums["peaks"]
    if kept < peaks and share_db(kept, peaks) < quality:
        kind, quality = "peaks", share_db(kept, peaks)
        words.append(f"{peaks - kept:,.0f} of {peaks:,.0f} peaks lost or false")
    quality = min(quality, INEXACT_DB) if sums["error"] else MAX_DB
    return Finding(figures.name, kind, quality, f"has {', '.join(words)}", part)
