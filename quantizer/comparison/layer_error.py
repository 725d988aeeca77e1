"""The error in a tensor, measured so that a few huge values cannot hide it.

In transformers one token or one channel can hold nearly all of a tensor's energy. A format that
keeps that and wipes out the rest has a fine SQNR and ruins the model. So each row and each channel
counts for at most CAP times a typical one, and masks do not count.
"""

import math

import numpy as np

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL, Observer, thinned
from tflite_quantizer.comparison.matching import Segment
from tflite_quantizer.comparison.rescaling import Rescaling
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.bounds import EVERYTHING
from tflite_quantizer.utils.decibels import decibels
from tflite_quantizer.utils.graph.codes import Array, real_range
from tflite_quantizer.utils.system.scratch import scratch

# Round figures, not tuned.
CAP = 10.0  # Higher comes closer to plain SQNR, and lower weighs all rows and channels alike.
HISTOGRAM_VALUES = 1 << 13  # Values binned from each sample: detail against speed.
MAX_RATIO = 1e6  # Stands for a value that became zero ahead of a logarithm.
_TILE = 1 << 16  # Values processed at a time, to stay in cache.


def typical(energies: Array) -> float:
    """The upper quartile of the non-zero energies."""
    alive = energies[energies > 0]
    at = (alive.size - 1) * 3 // 4
    return float(np.partition(alive, at)[at]) if alive.size else 0.0


def _weights(energies: Array) -> Array:
    weights: Array = np.fmin(CAP * typical(energies) / energies, 1)
    return weights


class Tally:
    """Sums of signal and error. `plain` turns the caps off, where the largest values matter."""

    def __init__(self, plain: bool) -> None:
        self.plain = plain
        self.count = 0
        self.signal: Array = np.zeros(1)  # Squares, by channel.
        self.error: Array = np.zeros(1)

    def add(self, expected: Array, actual: Array) -> None:
        if not expected.size or expected.size != actual.size:
            return
        width = expected.shape[-1] if expected.ndim else 1
        want, got = (np.asarray(a, np.float32).reshape(-1, width) for a in (expected, actual))
        with np.errstate(all="ignore"):
            rows = np.einsum("ij,ij->i", want, want)
            if not rows.max() < MASK_LEVEL**2:  # Only then can there be a mask, or NaN.
                kept = (want > MASK_LEVEL) & (want < np.inf)
                want, got = np.where(kept, want, 0), np.where(kept, got, 0)
                rows = np.einsum("ij,ij->i", want, want)
            self._add_rows(want, got, np.ones_like(rows) if self.plain else _weights(rows))

    def _add_rows(self, want: Array, got: Array, weights: Array) -> None:
        signal, error = np.zeros((2, want.shape[1]))
        step = max(_TILE // want.shape[1], 1)
        for at in range(0, len(want), step):
            a, b, weight = want[at : at + step], got[at : at + step], weights[at : at + step]
            difference = np.subtract(a, b, out=scratch("difference", a.shape, np.float32))
            if weight.min() < 1:
                root = np.sqrt(weight)[:, None]
                a, difference = a * root, difference * root
            signal += np.einsum("ij,ij->j", a, a)
            error += np.einsum("ij,ij->j", difference, difference)
        if self.count and signal.shape != self.signal.shape:  # The last axis varies in length.
            signal, error = signal.sum(keepdims=True), error.sum(keepdims=True)
            self.signal, self.error = self.signal.sum(keepdims=True), self.error.sum(keepdims=True)
        self.signal, self.error = self.signal + signal, self.error + error
        self.count += want.size

    def sqnr_db(self, signal: Array | None = None) -> float:
        signal = self.signal if signal is None else signal
        with np.errstate(all="ignore"):
            weights = 1 if self.plain else _weights(signal)
            return decibels(float((signal * weights).sum()), float((self.error * weights).sum()))

    def outlier(self) -> tuple[int, float]:
        """The largest channel, and how many times a typical one it is."""
        usual = typical(self.signal)
        ratio = math.sqrt(float(self.signal.max()) / usual) if usual else 1.0
        return int(self.signal.argmax()), ratio


class Coverage:
    """Where a tensor's values lie, and what the ends of its range cut off."""

    def __init__(self, limits: tuple[float, float] | None) -> None:
        self.limits = limits
        self.low, self.high = math.inf, -math.inf
        self.count = 0
        self.clipped = 0  # The values that lose more than rounding would take.
        self.clipping_error = 0.0
        self.observer = Observer(histogram=True, channels=False)

    def add(self, values: Array) -> None:
        if not values.size:
            return
        low, high = float(values.min()), float(values.max())
        if not MASK_LEVEL < low <= high < math.inf:
            self.add(values[(values > MASK_LEVEL) & (values < np.inf)])
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.count += values.size
        self.observer.observe(thinned(values, HISTOGRAM_VALUES)[0])
        if self.limits:
            bottom, top = self.limits
            slack = (top - bottom) / 255
            if low < bottom - slack or high > top + slack:
                cut = values[(values < bottom - slack) | (values > top + slack)].astype(np.float64)
                self.clipped += cut.size
                self.clipping_error += float(np.square(cut - cut.clip(bottom, top)).sum())


class Measured:
    """All that is tallied for a layer. `own` and `coverage` stay empty if it was not changed."""

    def __init__(self, segment: Segment, is_output: bool) -> None:
        plain = is_output or row_of(segment.ops[-1]).yields == "probability"
        self.segment, self.accumulated, self.own = segment, Tally(plain), Tally(plain)
        self.coverage = Coverage(real_range(segment.coded))
        self.input_coverage = Coverage(segment.input[1] if segment.input else None)

    def own_db(self) -> float:
        """The layer's own SQNR. If earlier errors shrank the signal, the float model's is used."""
        signal, true = self.own.signal, self.accumulated.signal
        return self.own.sqnr_db(np.maximum(signal, true) if signal.shape == true.shape else None)

    def add(
        self, expected: Array, actual: Array, ideal: Array | None, gain: Rescaling | None
    ) -> None:
        """`ideal` is what the float layer makes of the quantized layer's inputs."""
        low, high = self.segment.useful
        if self.segment.useful != EVERYTHING:
            expected, actual = expected.clip(low, high), actual.clip(low, high)
        self.accumulated.add(*self._as_read(expected, actual))
        if ideal is None:
            return
        if (limits := self.coverage.limits) and expected.size and not gain:
            # What lies beyond both the range and the float model's values is earlier layers' fault.
            low = max(low, min(limits[0], float(expected.min())))
            high = min(high, max(limits[1], float(expected.max())))
        if (low, high) != EVERYTHING:
            ideal = ideal.clip(low, high)
        self.own.add(*self._as_read(ideal, actual))
        self.coverage.add(gain.apply(ideal) if gain else ideal)

    def _as_read(self, expected: Array, actual: Array) -> tuple[Array, Array]:
        """Ahead of a logarithm the relative error counts, which this gives as an absolute one."""
        offset = self.segment.log_offset
        if offset is None or expected.shape != actual.shape or not expected.min(initial=0) >= 0:
            return expected, actual
        level = float(expected.mean()) if expected.size else 0.0
        with np.errstate(all="ignore"):
            ratio = ((actual + offset) / (expected + offset)).clip(1 / MAX_RATIO, MAX_RATIO)
            return np.full_like(expected, level), level * (1 + np.log(np.nan_to_num(ratio, nan=1)))
