"""Signal-to-noise ratios."""

import math

MAX_DB = 200.0  # Stands for no error at all, and its negative for NaN. JSON has no infinity.


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers."""
    if not math.isfinite(noise):
        return -MAX_DB
    if not noise:
        return MAX_DB
    return max(-MAX_DB, min(10 * (math.log10(signal + 1e-60) - math.log10(noise)), MAX_DB))
