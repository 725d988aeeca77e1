"""Quantized arrays for use on their own, outside a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tflite_quantizer.algorithms import grid, registry
from tflite_quantizer.algorithms.grid import Codes, Floats, Spec, UniformQuantParams
from tflite_quantizer.algorithms.tiling import Job
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.modelfile.packing import pack
from tflite_quantizer.utils.system.threads import Task, run_tasks


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Integer codes, one int8 each, and the parameters that give them their meaning."""

    codes: Codes
    params: UniformQuantParams

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def dequantize(self) -> Floats:
        return grid.dequantize(self.codes, self.params)

    def packed(self) -> bytes:
        """The codes as a model stores them."""
        if 8 % self.params.num_bits:
            raise QuantizerError(f"models store 2, 4 or 8 bits, not {self.params.num_bits}")
        return pack(np.ascontiguousarray(self.codes), self.params.num_bits).tobytes()

    def transpose(self, *axes: int | Sequence[int]) -> "QuantizedTensor":
        """Permute the axes, or reverse them if none are given, as NumPy does."""
        rank = self.codes.ndim
        order = [_axis(axis, rank) for axis in _flatten(axes)] or list(range(rank))[::-1]
        if sorted(order) != list(range(rank)):
            raise QuantizerError(f"transpose needs each of the {rank} axes once, not {order}")
        old = self.params
        channel = None if old.quantized_dimension is None else order.index(old.quantized_dimension)
        scale, zero_point = old.scale.transpose(order), old.zero_point.transpose(order)
        params = replace(old, quantized_dimension=channel, scale=scale, zero_point=zero_point)
        return QuantizedTensor(self.codes.transpose(order), params)

    def unsqueeze(self, axis: int) -> "QuantizedTensor":
        """Insert an axis of length 1."""
        axes: list[int | None] = list(range(self.codes.ndim))
        axes.insert(_axis(axis, len(axes) + 1), None)
        return self._with_axes(axes)

    def squeeze(self, axis: int | Sequence[int] | None = None) -> "QuantizedTensor":
        """Drop the given axes of length 1, or all of them. The channel axis may be among them."""
        ones = [a for a, size in enumerate(self.shape) if size == 1]
        dropped = ones if axis is None else [_axis(a, self.codes.ndim) for a in _flatten([axis])]
        if longer := sorted(set(dropped) - set(ones)):
            raise QuantizerError(f"cannot squeeze axis {longer[0]} of shape {self.shape}")
        return self._with_axes([a for a in range(self.codes.ndim) if a not in dropped])

    def reshape(self, *shape: int | Sequence[int]) -> "QuantizedTensor":
        """Change the shape. The channel axis must stay one whole axis, and blocks whole."""
        try:
            new = self.codes.reshape(_flatten(shape)).shape
        except ValueError as error:
            raise QuantizerError(str(error)) from None
        channel, scale_shape = self.params.quantized_dimension, [1] * len(new)
        refusal = f"cannot reshape {self.shape} to {new}: that would split or merge"
        if channel is not None:
            size, before = self.shape[channel], math.prod(self.shape[:channel])
            same = [a for a, n in enumerate(new) if n == size and math.prod(new[:a]) == before]
            if not same and size > 1:
                raise QuantizerError(f"{refusal} the channel axis {channel}; dequantize first")
            channel = same[0] if same else None
        if block := self.params.block_size:
            along = next(a for a, n in enumerate(self.params.scale.shape) if n != self.shape[a])
            after = math.prod(self.shape[along + 1 :])
            ends = [a for a in range(len(new)) if math.prod(new[a + 1 :]) == after]
            fits = [a for a in ends if new[a] % block == 0]
            if not fits:
                raise QuantizerError(f"{refusal} blocks of {block}; dequantize first")
            scale_shape = [n // block if a == fits[0] else n for a, n in enumerate(new)]
        elif channel is not None:
            scale_shape[channel] = new[channel]
        return self._reshaped(new, scale_shape, channel)

    def _with_axes(self, axes: Sequence[int | None]) -> "QuantizedTensor":
        """Keep the listed axes in order. None is a new one of length 1."""
        shape = [1 if axis is None else self.shape[axis] for axis in axes]
        scale_shape = [1 if axis is None else self.params.scale.shape[axis] for axis in axes]
        channel = self.params.quantized_dimension
        kept = channel is not None and channel in axes
        return self._reshaped(shape, scale_shape, axes.index(channel) if kept else None)

    def _reshaped(
        self, shape: Sequence[int], scale_shape: Sequence[int], channel: int | None
    ) -> "QuantizedTensor":
        old = self.params
        scale, zero_point = old.scale.reshape(scale_shape), old.zero_point.reshape(scale_shape)
        params = replace(old, quantized_dimension=channel, scale=scale, zero_point=zero_point)
        return QuantizedTensor(self.codes.reshape(shape), params)


def quantize_array(
    array: ArrayLike,
    bits: int = 8,
    axis: int | None = None,
    *,
    block_size: int = 0,
    symmetric: bool = True,
    algorithm: str = registry.MIN_MAX,
) -> QuantizedTensor:
    """Quantize with one scale, or one for each index of `axis`.

    With `block_size`, each channel is cut into blocks along the last of the other axes, and
    `axis` defaults to 0.
    """
    values, method = np.asarray(array), registry.find(algorithm).configured(())
    if bits not in range(2, 9):
        raise QuantizerError(f"bits must be from 2 to 8, not {bits!r}")
    if not values.size or not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise QuantizerError(f"cannot quantize a {values.dtype} array of shape {values.shape}")
    if method.needs_data or method.prepares:
        raise QuantizerError(f"{method.key} works on the layers of a model, not on a lone array")
    if not (symmetric or method.asymmetric):
        raise QuantizerError(f"{method.key} is symmetric only; use min_max for zero points")
    if axis is None and not block_size:
        spec = Spec(bits, grid.PER_TENSOR, symmetric)
        return _quantize(values.reshape(1, -1), 0, spec, method).reshape(values.shape)

    axis = _axis(axis or 0, values.ndim)
    if not block_size:
        return _quantize(values, axis, Spec(bits, (1, -1), symmetric), method)
    moved = np.moveaxis(values, axis, 0)
    if values.ndim < 2 or block_size < 2 or moved.shape[-1] % block_size:
        raise QuantizerError(
            f"blocks of {block_size} do not fit shape {values.shape} with channel axis {axis}; "
            "the block size must divide the last of the other axes"
        )
    blocked = _quantize(moved, 0, Spec(bits, (1, block_size), symmetric), method)
    return blocked.transpose([*range(1, axis + 1), 0, *range(axis + 1, values.ndim)])


def _quantize(
    values: NDArray[np.generic], axis: int, spec: Spec, method: registry.Algorithm
) -> QuantizedTensor:
    values = np.ascontiguousarray(values)
    per_tensor = spec.block == grid.PER_TENSOR
    scale_shape = [n if a == axis and not per_tensor else 1 for a, n in enumerate(values.shape)]
    if spec.block_size:
        scale_shape = [*values.shape[:-1], values.shape[-1] // spec.block_size]
    codes = np.empty(values.shape, np.int8)
    scale, zero_point = np.empty(scale_shape, np.float32), np.zeros(scale_shape, np.int64)

    job = Job(values.shape, axis, spec, method)

    def fill(run: range) -> None:
        for tile in job.tiles(values, run):
            codes.reshape(-1)[tile.start :][: tile.codes.size] = tile.codes.reshape(-1)
            if tile.params:
                groups = slice(tile.first_group, tile.first_group + tile.params.scale.size)
                scale.reshape(-1)[groups] = tile.params.scale.reshape(-1)
                if not spec.symmetric:
                    zero_point.reshape(-1)[groups] = tile.params.zero_point.reshape(-1)

    runs = job.runs()
    try:
        run_tasks([Task(values.nbytes // len(runs), partial(fill, r)) for r in runs], "Quantizing")
    except grid.WeightError as error:
        raise QuantizerError(f"the array {error}") from None
    channel = None if per_tensor else axis
    params = UniformQuantParams(
        spec.bits, channel, scale, zero_point, spec.symmetric, spec.block_size
    )
    return QuantizedTensor(codes, params)


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise QuantizerError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def _flatten(arguments: Sequence[int | Sequence[int]]) -> list[int]:
    """Takes f(1, 0) and f((1, 0)) alike."""
    return [int(n) for argument in arguments for n in np.ravel(argument)]
