"""Per-channel gains for an activation: its producer applies them, and its readers undo them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.algorithms.activations.observer import Channels, Doubles
from tflite_quantizer.algorithms.grid import Floats

# Gains are powers of 2^(1/4), so that `compare` can recover them by rounding; finer steps would fit
# better and be harder to recover. This and the floors and limits below are round figures.
STEPS_PER_OCTAVE = 4


@dataclass(frozen=True)
class Reader:
    """Some rows of a weight that multiplies the activation, as [rows, taps, channels]."""

    rows: Floats
    levels: int  # The highest code of the quantized weight.
    has_one_scale: bool = False


def _median(values: Doubles) -> float:
    ordered = np.sort(values)  # NumPy's own imports its masked arrays, which takes 15 ms.
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def _snapped(gains: Doubles, limit: float) -> Doubles:
    octaves = np.log2(gains)
    octaves = np.clip(octaves - _median(octaves), -np.log2(limit), np.log2(limit))
    snapped: Doubles = np.exp2(np.rint(octaves * STEPS_PER_OCTAVE) / STEPS_PER_OCTAVE)
    return snapped


def _floored(sizes: Doubles, share: float) -> Doubles:
    """Raise each size to at least `share` of the median: a channel that was idle during
    calibration may still be active on other data."""
    typical = _median(sizes[sizes > 0]) if sizes.any() else 1.0
    floored: Doubles = np.maximum(sizes, share * typical)
    return floored


def _column_sizes(readers: Sequence[Reader]) -> Doubles:
    """The root mean square of each column, after each row is normalized to unit power."""
    total: Doubles = np.zeros(readers[0].rows.shape[2])
    for reader in readers:
        rows = reader.rows.astype(np.float64)
        shares = rows.shape[2] / len(rows) / np.maximum(np.einsum("rtc,rtc->r", rows, rows), 1e-290)
        total += np.einsum("rtc,rtc,r->c", rows, rows, shares)
    return _floored(np.sqrt(total), 0.05)


def for_weights(mean_square: Doubles, readers: Sequence[Reader], strength: float) -> Doubles:
    """Gains that shrink large inputs and let small columns grow, for the least weight error."""
    sizes = _floored(np.sqrt(mean_square), 0.05)
    return _snapped(np.sqrt(_column_sizes(readers)) / sizes**strength, limit=8)


def unevenness(mean_square: Doubles) -> float:
    """By what factor the best gains cut the noise of a rotated product with even columns."""
    return float(mean_square.mean() / max(np.sqrt(mean_square).mean() ** 2, 1e-300))


def for_activations(
    seen: Sequence[Channels],
    readers: Sequence[Reader],
    has_other_readers: bool,
    min_improvement: float,
    limits: Doubles,
) -> Doubles | None:
    """Gains for tensors that are each quantized with one scale, or None if none help enough.

    Full equalization is best for the activations, but moves their unevenness into the readers'
    columns. The candidates lie between, and the least predicted noise wins. Where there are finite
    `limits`, gains stay between 1 and those.
    """
    ranges = [channels.likely_range() for channels in seen]
    below = np.max([-low for low, _ in ranges], axis=0).clip(0)
    above = np.max([high for _, high in ranges], axis=0).clip(0)
    variance = np.mean([channels.variance for channels in seen], axis=0)
    if not variance.any():
        return None
    # What a unit of noise on each channel costs, relative to the signal.
    powers = [np.square(reader.rows, dtype=np.float64).mean(axis=(0, 1)) for reader in readers]
    signals = [max(power @ variance, 1e-300) for power in powers]
    costs = [power / signal for power, signal in zip(powers, signals, strict=True)]
    if has_other_readers or not readers:
        costs.append(1 / _floored(variance, 0.25) / len(variance))
    magnitudes = [np.abs(reader.rows).max(axis=1) / reader.levels for reader in readers]

    def noise(gains: Doubles) -> float:
        widths = [(hi * gains).max(initial=0) - (lo * gains).min(initial=0) for lo, hi in ranges]
        total = np.mean(np.square(widths)) / 255**2 * sum(cost @ gains**-2 for cost in costs)
        for steps, signal, reader in zip(magnitudes, signals, readers, strict=True):
            largest = (steps / gains).max(axis=None if reader.has_one_scale else 1)
            total += np.mean(largest**2) * (variance @ gains**2) / signal
        return float(total)

    def candidate(strength: float, pull: float, lean: float = 1) -> Doubles:
        """`lean` is the intended ratio of the range above zero to the range below it."""
        peak = _floored(np.maximum(below * lean, above), 0.1)
        gains = _snapped(columns**pull / peak**strength, limit=256)
        if np.isinf(limits).all():
            return gains
        most = np.exp2(np.floor(np.log2(limits) * STEPS_PER_OCTAVE) / STEPS_PER_OCTAVE)
        return np.asarray(np.clip(gains / gains[np.argmax(peak * gains)], 1, most))

    columns = _column_sizes(readers) if readers else np.ones_like(above)
    mixes = ((0.3, 0), (0.5, 0), (0.5, 0.5), (0.7, 0.3), (0.8, 0))
    mix = min(mixes, key=lambda mix: noise(candidate(*mix)))
    leans = (1, 2, 4, 0.5) if below.any() else (1,)
    best = min((candidate(*mix, lean) for lean in leans), key=noise)
    return best if noise(best) * min_improvement < noise(np.ones_like(above)) else None
