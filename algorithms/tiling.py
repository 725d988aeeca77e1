"""Runs an algorithm over a tensor of any size, a cache-sized tile at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms import grid
from tflite_quantizer.algorithms.float16 import to_float32
from tflite_quantizer.algorithms.grid import PER_TENSOR, Codes, Floats, Spec, UniformQuantParams
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.algorithms.registry import Algorithm
from tflite_quantizer.utils.system.mapping import release

# Values that go through all passes together: few enough to stay in cache, and enough that threads
# seldom wait for the interpreter lock. Both sizes are round figures.
TILE = 1 << 19
RUN = 1 << 21  # Values that one thread takes at a time, and that stay mapped until it is done.

Adjust = Callable[[Floats, int], Floats]
"""Computes rows from stored ones, given the index of the first."""


@dataclass(frozen=True, slots=True)
class Tile:
    """Codes from element `start` on, valid until the next tile, and the parameters of the groups
    from `first_group` on. `start` is a multiple of 4, so that packed tiles share no byte."""

    start: int
    codes: Codes
    first_group: int = 0
    params: UniformQuantParams | None = None
    mean_error: Floats | None = None  # Each channel's mean output error, for bias correction.


def _rows_in(values: int, length: int) -> int:
    """How many rows of `length` make about `values` values, and a multiple of 4 of them."""
    multiple = 4 // math.gcd(length, 4)
    return max(values // length // multiple, 1) * multiple


def float_tiles(rows: NDArray[Any]) -> Iterator[tuple[int, Floats]]:
    """(first row, float32 tile) over a matrix. Mapped pages are released along the way."""
    step = _rows_in(TILE, rows.shape[1])
    released = 0
    for at in range(0, len(rows), step):
        yield at, to_float32(rows[at : at + step])
        done = rows[released : at + step]
        if done.size >= RUN or at + step >= len(rows):
            release(done)
            released = at + step


def check_finite(values: Floats) -> None:
    if not (np.isfinite(values.max()) and np.isfinite(values.min())):
        raise grid.WeightError("holds NaN or infinite values")


@dataclass(frozen=True, slots=True)
class Job:
    """How to quantize a tensor of `shape`, whose channels lie along `axis`."""

    shape: tuple[int, ...]
    axis: int
    spec: Spec
    algorithm: Algorithm
    inputs: Inputs | None = None
    # Each channel's least scale, so that an integer bias fits. For symmetric, unblocked grids.
    floor: NDArray[np.float64] | None = None
    wants_mean_error: bool = False
    all_at_once: bool = False

    @property
    def goes_by_rows(self) -> bool:
        """Whether each run of stored rows can be done on its own."""
        is_contiguous = self.spec.block != PER_TENSOR and math.prod(self.shape[: self.axis]) == 1
        return is_contiguous and not self.all_at_once

    def runs(self) -> list[range]:
        """Ranges of channels that can be quantized at the same time."""
        channels = self.shape[self.axis]
        step = _rows_in(RUN, math.prod(self.shape) // channels) if self.goes_by_rows else channels
        return [range(at, min(at + step, channels)) for at in range(0, channels, step)]

    def tiles(
        self, values: NDArray[Any], run: range, adjust: Adjust | None = None
    ) -> Iterator[Tile]:
        """Quantize one of the `runs`. Only a job that goes by rows can take `adjust`."""
        needs_whole = self.wants_mean_error or self.all_at_once
        if self.goes_by_rows:
            rows = values.reshape(self.shape[self.axis], -1)
            for at, tile in float_tiles(rows[run.start : run.stop]):
                first = run.start + at
                yield self._rows(adjust(tile, first) if adjust else tile, first)
        elif self.algorithm.from_extremes and values.size > TILE and not needs_whole:
            yield from self._in_two_passes(values)
        else:
            yield self._at_once(values)

    def dequantized(self, rows: Floats) -> Floats:
        """A few rows after quantizing and dequantizing them."""
        tile = self._rows(rows, 0)
        assert tile.params is not None
        return grid.dequantize(tile.codes, tile.params)

    def _rows(self, rows: Floats, first: int) -> Tile:
        spec, algorithm, own = self.spec, self.algorithm, slice(first, first + len(rows))
        if not algorithm.from_extremes:  # Otherwise NaN or infinity shows up in the scale.
            check_finite(rows)
        inputs = self.inputs and self.inputs.of_rows(own)
        with np.errstate(invalid="ignore"):  # A signalling NaN, which is refused below.
            params = self._floored(algorithm.choose(rows, spec, inputs), own)
        if (codes := params.quantized_data) is None:
            scale, zero_point = params.scale.reshape(-1, 1), params.zero_point.reshape(-1, 1)
            clip = not algorithm.from_extremes
            codes = grid.round_codes(spec.groups(rows), scale, zero_point, spec, clip)
            codes = codes.reshape(rows.shape)
        mean_error = None
        if inputs and self.wants_mean_error:
            mean = np.broadcast_to(inputs.mean, rows.shape)
            exact, rounded = (np.einsum("ij,ij->i", to_float32(w), mean) for w in (rows, codes))
            mean_error = exact - rounded * params.scale.reshape(-1)
        return Tile(first * rows.shape[1], codes, first * params.scale.shape[1], params, mean_error)

    def _floored(self, params: UniformQuantParams, rows: slice) -> UniformQuantParams:
        if self.floor is None:
            return params
        least = self.floor.max() if self.spec.block == PER_TENSOR else self.floor[rows, None]
        scale, codes = np.maximum(params.scale, least, dtype=np.float32), params.quantized_data
        if codes is not None and (scale != params.scale).any():
            codes = np.rint(codes * (params.scale / scale)).astype(np.int8)
        return replace(params, scale=scale, quantized_data=codes)

    def _at_once(self, values: NDArray[Any]) -> Tile:
        """Quantize a copy of the whole tensor, for groups that are not contiguous."""
        moved = np.moveaxis(values, self.axis, 0)
        tile = self._rows(to_float32(moved).reshape(len(moved), -1), 0)
        release(values)
        codes = np.moveaxis(tile.codes.reshape(moved.shape), 0, self.axis)
        return replace(tile, codes=np.ascontiguousarray(codes))

    def _in_two_passes(self, values: NDArray[Any]) -> Iterator[Tile]:
        """Find each group's extremes, then round. This needs no copy for non-contiguous groups."""
        lines, groups = values.reshape(-1, 1), 1
        if self.spec.block != PER_TENSOR:
            lines = values.reshape(-1, math.prod(self.shape[self.axis :]))
            groups = self.shape[self.axis]
        low = high = np.zeros(lines.shape[1], np.float32)
        for _, tile in float_tiles(lines):
            low, high = np.minimum(low, tile.min(axis=0)), np.maximum(high, tile.max(axis=0))
        extremes = np.hstack([low.reshape(groups, -1), high.reshape(groups, -1)])
        params = self._floored(self.algorithm.choose(extremes, self.spec, None), slice(None))
        width = lines.shape[1] // groups
        scale, zero_point = np.repeat(params.scale, width), np.repeat(params.zero_point, width)
        for at, tile in float_tiles(lines):
            codes = grid.round_codes(tile, scale, zero_point, self.spec, clip=False)
            yield Tile(at * lines.shape[1], codes, 0, None if at else params)
