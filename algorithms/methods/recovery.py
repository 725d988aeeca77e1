"""Finds the grid of weights that lie on one already, as after quantization-aware training."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.grid import Floats, Spec, UniformQuantParams, WeightError
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.algorithms.registry import Algorithm, register

# How far a value may be from a code. Looser limits would accept weights that lie on no grid.
TOLERANCE = 2.0**-10  # As a share of the group's peak: the precision of float16 weights.
MAX_OFFSET = 0.15  # As a share of a step. A round figure.
GLANCE = 16  # For speed, this many values are tested before the whole group. Not tuned.


def choose(rows: Floats, spec: Spec, inputs: Inputs | None) -> UniformQuantParams:
    groups = spec.groups(rows)
    peak = np.abs(groups).max(axis=1, keepdims=True)
    scale = np.zeros_like(peak)
    unsolved = np.flatnonzero(peak)
    # Try each code for the peak value. The coarsest grid that fits the group is the original.
    for tolerance in (2.0**-20, TOLERANCE):
        for top_code in range(1, -spec.lowest + 1):
            glance = groups[unsolved, :GLANCE]
            likely = unsolved[_fits(glance, peak[unsolved], top_code, tolerance, spec)]
            solved = likely[_fits(groups[likely], peak[likely], top_code, tolerance, spec)]
            scale[solved] = peak[solved] / top_code
            unsolved = np.setdiff1d(unsolved, solved, assume_unique=True)
    if unsolved.size:
        raise WeightError(
            f"does not lie on a symmetric grid of codes {spec.lowest} to {spec.highest} at this "
            "granularity; check the bits and granularity, or give it another algorithm"
        )
    codes = np.rint(groups / np.maximum(scale, np.finfo(np.float32).tiny))
    exact = scale
    for neighbour in (np.nextafter(scale, np.float32(0)), np.nextafter(scale, np.float32(np.inf))):
        misses = [(codes * s != groups).sum(axis=1, keepdims=True) for s in (neighbour, exact)]
        exact = np.where(misses[0] < misses[1], neighbour, exact)  # The division may have rounded.
    params = spec.params(rows, exact)
    # A scale too small to store was raised, so its codes must be found again.
    raised = params.scale.reshape(-1, 1) > 1.01 * exact
    codes = np.where(raised, np.rint(groups / params.scale.reshape(-1, 1)), codes)
    if spec.block_size:  # The file holds any float16. Only XNNPACK rounds it further.
        stored = np.where(raised, params.scale.reshape(-1, 1), exact.astype(np.float16))
        params = replace(params, scale=stored.reshape(params.scale.shape))
    return replace(params, quantized_data=codes.astype(np.int8).reshape(rows.shape))


def _fits(
    groups: Floats, peak: Floats, top_code: int, tolerance: float, spec: Spec
) -> NDArray[np.bool_]:
    steps = groups / peak * np.float32(top_code)
    codes = np.rint(steps)
    near = np.abs(steps - codes) <= min(tolerance * top_code, MAX_OFFSET)
    return np.asarray((near & (codes <= spec.highest)).all(axis=1))


register(Algorithm("dequantized_weight_recovery", choose, full_range=True, keeps_values=True))
