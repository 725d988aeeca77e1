"""Ways to choose the range of an activation from what was observed."""

import math
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.algorithms.activations.observer import Doubles, Observed, bin_edges

Range = tuple[float, float]

PERCENTILE = 99.999  # Lower clips more outliers and rounds the rest more finely. Not tuned.
# Clipping error counts this many times rounding error: it does not average out in the next layer,
# and unseen data reaches further than the samples. A weight of 1 clipped the rare large outputs of
# GELU, which cost a speech encoder 5 dB. The 8 itself is a round figure.
CLIPPING_WEIGHT = 8.0
# The extreme of this many normal values is near 3.9 deviations, the best end for an 8-bit grid.
ENOUGH_VALUES, FEWEST_VALUES = 10_000, 16
# The resolution of the searches, which trades time for precision. Round figures.
_SHRINK = np.geomspace(1, 1 / 64, 64)  # Candidate ends, as fractions of the observed extreme.
_ENTROPY_CELLS = 8  # Histogram cells for each quantization step.


@dataclass(frozen=True)
class Histogram:
    """Bins in ascending order, cut to a range. Exact zeros are left out: they round exactly."""

    lefts: Doubles
    rights: Doubles
    counts: Doubles
    low: float
    high: float

    @classmethod
    def of(cls, seen: Observed, low: float, high: float) -> "Histogram":
        inner, outer = bin_edges(seen.bins)
        order = np.argsort(inner)
        order = order[(inner[order] != 0) & np.isfinite(outer[order])]
        lefts, rights = np.minimum(inner, outer)[order], np.maximum(inner, outer)[order]
        counts = seen.counts[order].astype(np.float64)
        return cls(lefts.clip(low, high), rights.clip(low, high), counts, low, high)

    @property
    def centres(self) -> Doubles:
        return (self.lefts + self.rights) / 2

    def below(self, points: Doubles) -> Doubles:
        """How many values lie below each point."""
        after = np.cumsum(self.counts)
        edges = np.stack([self.lefts, self.rights], axis=1).ravel()
        totals = np.stack([after - self.counts, after], axis=1).ravel()
        return np.asarray(np.interp(points, edges, totals))


def _percentile(histogram: Histogram, levels: int) -> Range:
    share = np.cumsum(histogram.counts) / histogram.counts.sum()
    first, last = np.searchsorted(share, [1 - PERCENTILE / 100, PERCENTILE / 100])
    return float(histogram.lefts[first]), float(histogram.rights[min(last, len(share) - 1)])


def _mse(histogram: Histogram, levels: int) -> Range:
    """The two ends that together give the least squared error."""
    centres, counts = histogram.centres, histogram.counts
    lows, highs = min(histogram.low, 0) * _SHRINK, max(histogram.high, 0) * _SHRINK
    below = np.maximum(lows[:, None] - centres, 0) ** 2 @ counts
    above = np.maximum(centres - highs[:, None], 0) ** 2 @ counts
    # A value below the rounding noise becomes zero, so its error is only its own square.
    order = np.argsort(np.abs(centres))
    power, weights = centres[order] ** 2, counts[order]
    noise = ((highs - lows[:, None]) / levels) ** 2 / 12
    small = np.searchsorted(power, noise)
    lost, passed = (np.cumsum(np.append(0, terms)) for terms in (weights * power, weights))
    rounding = lost[small] + (passed[-1] - passed[small]) * noise
    error = CLIPPING_WEIGHT * (below[:, None] + above) + rounding
    i, j = np.unravel_index(np.argmin(error), error.shape)
    return float(lows[i]), float(highs[j])


def with_room(seen: Observed, chosen: Range) -> Range:
    """The extremes of few values fall short of those to come. For a normal distribution they grow
    with the root of the logarithm of the count. An end at zero stays there."""
    if not (seen.room and 0 < (count := int(seen.counts.sum())) < ENOUGH_VALUES):
        return chosen
    growth = math.sqrt(math.log(ENOUGH_VALUES) / math.log(max(count, FEWEST_VALUES))) - 1
    (low, high), growth = chosen, growth * seen.room
    room = growth * (min(high, seen.high) - max(low, seen.low)) / (2 if seen.low * seen.high else 1)
    return low - room * (seen.low < 0), high + room * (seen.high > 0)


def _entropy(histogram: Histogram, levels: int) -> Range:
    """The limit on magnitudes whose grid loses the least information (KL divergence)."""
    levels, total = min(levels, 255), histogram.counts.sum()
    peak = max(-histogram.low, histogram.high)
    candidates = [
        (max(min(histogram.low, 0), -limit), min(max(histogram.high, 0), limit))
        for limit in (peak * _SHRINK[:40]).tolist()
    ]

    def divergence(ends: Range) -> float:
        below = histogram.below(np.linspace(*ends, levels * _ENTROPY_CELLS + 1))
        cells = np.diff(below).reshape(levels, _ENTROPY_CELLS)
        filled = cells > 0
        mean = cells.sum(axis=1, keepdims=True) / np.maximum(filled.sum(axis=1, keepdims=True), 1)
        coarse, fine = (mean * filled).ravel(), cells.ravel()
        fine[0] += below[0]  # Clipped values pile up at the ends, where the grid has no room.
        fine[-1] += total - below[-1]
        fine, coarse = fine[fine > 0], np.maximum(coarse[fine > 0], 1e-3)
        return float(fine @ np.log(fine / total / (coarse / coarse.sum())))

    return min(candidates, key=divergence)


_FROM_HISTOGRAM = {"percentile": _percentile, "mse": _mse, "entropy": _entropy}
RANGE_METHODS = ("min_max", "moving_average", *_FROM_HISTOGRAM)
DEFAULT_RANGE_METHOD = "mse"


def choose_range(seen: Observed, method: str, bits: int, bounds: Range) -> Range:
    """A range within the finite `bounds`. Statistics without a histogram give the bounds."""
    low, high = bounds
    if method == "moving_average":
        return max(seen.average_low, low), min(seen.average_high, high)
    if method in _FROM_HISTOGRAM and seen.bins.size and low < high:
        histogram = Histogram.of(seen, low, high)
        if histogram.counts.size:
            return _FROM_HISTOGRAM[method](histogram, (1 << bits) - 1)
    return bounds
