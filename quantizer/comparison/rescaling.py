"""Recovers the gain and the offset that an exact rewrite gave each channel of a tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.algorithms.activations.gains import STEPS_PER_OCTAVE
from tflite_quantizer.utils.graph.codes import Array

# An offset counts as a rewrite's only if its energy is this many times the noise. Lower would hide
# real errors, and higher would miss small offsets. A round figure.
MIN_OFFSET = 10.0


@dataclass(frozen=True)
class Rescaling:
    """stored = gain * value + offset, along the last axis."""

    gain: Array
    offset: Array

    def apply(self, values: Array) -> Array:
        return np.asarray(values * self.gain + self.offset)

    def undo(self, stored: Array) -> Array:
        return np.asarray((stored - self.offset) / self.gain)


def _stepped(slope: Array) -> Array:
    """Gains come in steps, so rounding takes the noise out of a fit."""
    octaves = np.log2(np.where(slope > 0, slope, 1))
    return np.asarray(np.exp2(np.rint(octaves * STEPS_PER_OCTAVE) / STEPS_PER_OCTAVE))


def fit(pairs: Iterable[tuple[Array, Array]]) -> Rescaling:
    """A least-squares fit to pairs of float values and what the model stored for them."""
    sums: Array = np.zeros((6, 1))
    with np.errstate(all="ignore"):
        for values, stored in pairs:
            x, y = (a.reshape(-1, values.shape[-1]).astype(np.float64) for a in (values, stored))
            terms = (np.ones_like(x), x, y, x * x, x * y, y * y)
            sums = sums + np.array([term.sum(0) for term in terms])
        _, mean_x, mean_y, mean_xx, mean_xy, mean_yy = sums / sums[0]
        variance = mean_xx - mean_x**2
        # Where a channel hardly varies, only the line through zero tells its gain.
        plain = _stepped(mean_xy / mean_xx)
        gain = np.where(
            variance > 1e-10 * mean_xx, _stepped((mean_xy - mean_x * mean_y) / variance), plain
        )
        offset = mean_y - gain * mean_x
        noise = mean_yy - 2 * gain * mean_xy + gain**2 * mean_xx - offset**2
        plain_noise = mean_yy - 2 * plain * mean_xy + plain**2 * mean_xx
        # Rounded weights shift channels a little too, and that must stay this layer's error.
        if (plain_noise - noise).sum() < MIN_OFFSET * noise.sum():
            gain, offset = plain, np.zeros_like(offset)
        return Rescaling(gain.astype(np.float32), offset.astype(np.float32))
