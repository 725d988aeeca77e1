"""OCTAV (Sakr et al., arXiv 2206.06501): the clipping value s that balances clipping and rounding.

    s <- sum(|x| where |x| > s) / (4^-bits / 3 * count(0 < |x| <= s) + count(|x| > s))

This is Newton's method on a convex error, so one step from anywhere lands below the answer and
later steps climb to it. Only the few values above a lower bound take part, and each step drops
some of them.
"""

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms import grid
from tflite_quantizer.algorithms.grid import Floats, Indices, Spec, UniformQuantParams
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.algorithms.registry import Algorithm, register
from tflite_quantizer.utils.system.scratch import scratch

MAX_STEPS = 10  # A round cap on time. The iteration stops sooner once it has converged.


def choose(rows: Floats, spec: Spec, inputs: Inputs | None) -> UniformQuantParams:
    magnitudes = grid.absolute(spec.groups(rows))
    group_count, length = magnitudes.shape
    noise = 4.0**-spec.bits / 3
    nonzero = length if magnitudes.min() > 0 else np.count_nonzero(magnitudes, axis=1)

    def step(owners: Indices, tail: Floats) -> NDArray[np.float64]:
        clipped = np.bincount(owners, minlength=group_count)
        total = np.bincount(owners, tail, group_count)
        return np.asarray(total / (noise * np.maximum(nonzero - clipped, 0) + clipped))

    peak = grid.peaks(magnitudes)
    bound = peak / np.float32(1 + noise * (length - 1))  # The step that clips the peak alone.
    start = bound
    if noise * length > 0.25:
        # In a long group that bound is loose. Guess just under the answer for Gaussian data.
        mean = np.einsum("ij->i", magnitudes) / np.float32(length)
        guess = np.minimum(mean * np.float32(0.9 + 0.45 * spec.bits), np.float32(0.85) * peak)
        start = np.maximum(bound, guess)
    owners, tail = _tail(magnitudes, start)
    clip = step(owners, tail)
    if start is not bound and (clip < start).any():  # The guess was too high.
        owners, tail = _tail(magnitudes, np.maximum(bound, np.minimum(clip, start), dtype="f4"))
        clip = step(owners, tail)
    for _ in range(MAX_STEPS - 1):
        kept = np.flatnonzero(tail >= clip.take(owners))
        if len(kept) == len(tail):
            break
        owners, tail = owners.take(kept), tail.take(kept)
        clip = step(owners, tail)
    return spec.params(rows, clip / spec.highest)


def _tail(magnitudes: Floats, threshold: Floats) -> tuple[Indices, Floats]:
    """The group and the value of everything at or above its group's threshold."""
    above = scratch("mask", magnitudes.shape, np.bool_)
    at = np.flatnonzero(np.greater_equal(magnitudes, threshold[:, None], out=above))
    return at // magnitudes.shape[1], magnitudes.take(at)


register(Algorithm("OCTAV", choose))
