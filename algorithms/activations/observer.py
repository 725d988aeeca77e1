"""A running summary of the values of an activation, whatever their shapes and however many."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.grid import Floats

MASK_LEVEL = -9000.0  # Masks stand in for minus infinity with -10,000 or less.
AVERAGE_MEMORY = 0.95  # Decay of the moving averages: higher is steadier but slower. Not tuned.
# `likely_range` aims to clip this share of unseen values, and reaches between MIN_LEAP and MAX_LEAP
# standard deviations from the mean. Wider ranges clip less and round more coarsely. Round figures.
CLIPPED_SHARE = 1e-4
MIN_LEAP, MAX_LEAP = 4.0, 12.0
# The same for channels whose extremes still grow. Chosen on the calibration data of four networks,
# with 16 to 32 samples calibrating and the others scoring.
UNSETTLED_SHARE, UNSETTLED_LEAP = 1e-5, 30.0

# A value's bin is its sign, its exponent and four more bits. Bins are thus at most 6% wide at any
# magnitude, need no range in advance, and merge exactly.
BIN_SHIFT = 19
BINS = 1 << 32 - BIN_SHIFT
MAX_COUNTED = 1 << 13  # Values binned per tensor and sample: speed against detail. A round figure.
_WIDE_ROW = 1024  # Reductions over many short rows are slow, so short rows are laid side by side.

Doubles = NDArray[np.float64]


@dataclass
class Channels:
    """Running statistics for each channel, that is, each index of the last axis."""

    low: Doubles
    high: Doubles
    total: Doubles
    squares: Doubles
    count: int
    is_likely: bool = False  # Whether `low` and `high` have been widened already.
    growth: float = 0.0  # The share by which more samples are expected to move the extremes.

    @property
    def mean(self) -> Doubles:
        return self.total / self.count

    @property
    def mean_square(self) -> Doubles:
        return self.squares / self.count

    @property
    def variance(self) -> Doubles:
        return np.maximum(self.mean_square - self.mean**2, 0)

    def likely_range(self) -> tuple[Doubles, Doubles]:
        """Each channel's range, widened where few values were seen: a spike that one channel had
        by chance, such as the logit of a sample's class, may come in another channel next time."""
        if self.is_likely:
            return self.low, self.high
        low, high = self._likely_end(self.low), self._likely_end(self.high)
        ends = np.clip(low, self.low.min(), self.low), np.clip(high, self.high, self.high.max())
        low, high = (end + self.growth * (end - self.mean) * (end != 0) for end in ends)
        return low, high

    def _likely_end(self, end: Doubles) -> Doubles:
        # Each extreme's distance from the mean of the channel's other values, in their deviations.
        others = max(self.count - 1, 1)
        mean = (self.total - end) / others
        deviation = np.sqrt(np.maximum((self.squares - end**2) / others - mean**2, 1e-60))
        share, most = (
            (UNSETTLED_SHARE, UNSETTLED_LEAP) if self.growth else (CLIPPED_SHARE, MAX_LEAP)
        )
        leaps = np.minimum(np.abs(end - mean) / deviation, most)
        leap = np.quantile(leaps, max(1 - self.count * share, 0))
        reach: Doubles = max(leap, MIN_LEAP) * np.sqrt(self.variance)
        return self.mean + reach * (1 if end is self.high else -1)

    def merged(self, other: "Channels") -> "Channels | None":
        if self.low.shape != other.low.shape:
            return None  # The last axis is no channel axis: its length varies.
        return Channels(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
        )


@dataclass
class Observed:
    """`low` and `high` may be infinite. `bins` lists the bins that `counts` is for."""

    samples: int = 0
    low: float = math.inf
    high: float = -math.inf
    unmasked_low: float = math.inf  # The lowest value above MASK_LEVEL.
    average_low: float = 0.0  # Moving averages of each sample's finite extremes.
    average_high: float = 0.0
    bins: NDArray[np.uint16] = field(default_factory=lambda: np.zeros(0, np.uint16))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    channels: Channels | None = None
    # For the default range method. Neither is observed or saved: see `planning/unseen.py`.
    room: float = 0.0  # From 0 to 1: how much of the expected growth of its range to allow for.
    keeps_extremes: bool = False

    @classmethod
    def spanning(cls, low: float, high: float, channels: Channels | None = None) -> "Observed":
        """Statistics for a tensor of which only the range is known."""
        return cls(1, low, high, low, low, high, channels=channels)

    def merged(self, other: "Observed") -> "Observed":
        """As if one observer had seen both, except that the moving averages are averaged."""
        samples = self.samples + other.samples
        share = other.samples / samples
        counts = np.zeros(BINS, np.int64)
        if self.bins.size and other.bins.size:
            counts[self.bins] = self.counts
            counts[other.bins] += other.counts
        return Observed(
            samples,
            min(self.low, other.low),
            max(self.high, other.high),
            min(self.unmasked_low, other.unmasked_low),
            self.average_low + share * (other.average_low - self.average_low),
            self.average_high + share * (other.average_high - self.average_high),
            *_sparse(counts),
            self.channels and other.channels and self.channels.merged(other.channels),
        )


class Observer:
    def __init__(self, histogram: bool, channels: bool) -> None:
        self._seen = Observed()
        self._counts = np.zeros(BINS if histogram else 0, np.int64)
        self._wants_channels = channels

    def observe(self, values: Floats, *others: "Observer") -> None:
        """`others` see the same values, at next to no further cost."""
        if not values.size:
            return
        wants_channels = any(observer._wants_channels for observer in (self, *others))
        width = values.shape[-1] if wants_channels and values.ndim else 1
        abreast = math.gcd(values.size // width, 1 << max((_WIDE_ROW // width).bit_length() - 1, 0))
        rows = values.reshape(-1, abreast * width)
        lows, highs = rows.min(axis=0), rows.max(axis=0)
        low, high = float(lows.min()), float(highs.max())
        new = _channels(rows, lows, highs, width) if wants_channels else None
        for observer in (o for o in (self, *others) if new and o._wants_channels):
            observer._add_channels(new if values.ndim else None)
        if math.isnan(low):  # Fully masked rows give NaN that the model then discards.
            self.observe(values[~np.isnan(values)], *others)
            return
        unmasked = low
        if low <= MASK_LEVEL:
            unmasked = float(np.where(values > MASK_LEVEL, values, np.inf).min())
        counts = _counted(values, np.concatenate([lows, highs])) if self._counts.size else 0
        for observer in (self, *others):
            observer._add_extremes(low, high, unmasked)
            observer._counts += counts

    def _add_channels(self, new: Channels | None) -> None:
        seen = self._seen
        seen.channels = seen.channels.merged(new) if seen.channels and new else new
        if not (seen.channels and math.isfinite(seen.channels.squares.sum())):
            seen.channels, self._wants_channels = None, False

    def _add_extremes(self, low: float, high: float, unmasked: float) -> None:
        seen = self._seen
        seen.low, seen.high = min(seen.low, low), max(seen.high, high)
        seen.unmasked_low = min(seen.unmasked_low, unmasked)
        low, high = (end if abs(end) < 3e38 else 0.0 for end in (low, high))
        memory = AVERAGE_MEMORY if seen.samples else 0.0
        seen.average_low = memory * seen.average_low + (1 - memory) * low
        seen.average_high = memory * seen.average_high + (1 - memory) * high
        seen.samples += 1

    def result(self) -> Observed:
        self._seen.bins, self._seen.counts = _sparse(self._counts)
        return self._seen


def _counted(values: Floats, extremes: Floats) -> NDArray[np.intp]:
    """The histogram. A large tensor is subsampled, which would miss rare outliers, so the
    `extremes` of its columns are counted too."""
    some, step = thinned(values, MAX_COUNTED)
    counts = _binned(some)
    if step > 1:
        rare = _binned(extremes)
        counts[(counts == 1) & (rare > 0)] = 0  # Do not multiply a lone outlier by the step.
        counts = np.maximum(counts * step, rare)
    return counts


def _sparse(counts: NDArray[np.int64]) -> tuple[NDArray[np.uint16], NDArray[np.int64]]:
    bins = np.flatnonzero(counts)
    return bins.astype(np.uint16), counts[bins]


def thinned(values: NDArray[Any], count: int) -> tuple[Floats, int]:
    """About `count` values from all over an array, and the step between them."""
    step = max(values.size // count, 1)
    while math.gcd(step, values.size) > 1:  # A shared factor would always skip the same channels.
        step += 1
    return np.ascontiguousarray(values.reshape(-1)[::step], np.float32), step


def _binned(values: Floats) -> NDArray[np.intp]:
    return np.bincount(values.view(np.uint32) >> np.uint32(BIN_SHIFT), minlength=BINS)


def _channels(rows: Floats, lows: Floats, highs: Floats, width: int) -> Channels:
    def fold(by_column: NDArray[Any]) -> Doubles:
        return by_column.astype(np.float64).reshape(-1, width)

    with np.errstate(all="ignore"):
        return Channels(
            fold(lows).min(axis=0),
            fold(highs).max(axis=0),
            fold(np.einsum("ij->j", rows)).sum(axis=0),
            fold(np.einsum("ij,ij->j", rows, rows)).sum(axis=0),
            rows.size // width,
        )


def bin_edges(bins: NDArray[np.uint16]) -> tuple[Doubles, Doubles]:
    """The edge of each bin that is nearer to zero, and the other one."""
    bits = bins.astype(np.uint32) << np.uint32(BIN_SHIFT)
    with np.errstate(invalid="ignore"):
        inner = bits.view(np.float32).astype(np.float64)
        outer = (bits | np.uint32((1 << BIN_SHIFT) - 1)).view(np.float32).astype(np.float64)
    return inner, outer
