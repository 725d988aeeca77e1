"""TFLite's sparse layout, in which each level of a traversal is dense or compressed like CSR."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DENSE = 0
_VECTORS = ("array_segments", "array_indices")


def stored_count(shape: tuple[int, ...], sparsity: Mapping[str, Any]) -> int:
    """How many values the layout stores, or -1 if it does not fit the shape."""
    order, levels = sparsity.get("traversal_order", ()), sparsity.get("dim_metadata", ())
    blocked_axes, lengths = sparsity.get("block_map", ()), list(shape)
    if not shape or not len(order) == len(levels) == len(shape) + len(blocked_axes):
        return -1
    if sorted(order) != list(range(len(order))) or len(blocked_axes) > len(shape):
        return -1
    for axis in blocked_axes:
        block = levels[order.index(len(lengths))].get("dense_size", 0)
        if not 0 <= axis < len(shape) or block < 1 or lengths[axis] % block:
            return -1
        lengths[axis] //= block
        lengths.append(block)
    count = 1
    for axis, level in zip(order, levels, strict=True):
        if (count := _count_after(level, count, lengths[axis])) < 0:
            return -1
    return count if count <= math.prod(shape) else -1


def _count_after(level: Mapping[str, Any], count: int, length: int) -> int:
    if level.get("format", _DENSE) == _DENSE:
        return count * length if level.get("dense_size", 0) == length else -1
    if not all(level.get(name) and "values" in level[name][1] for name in _VECTORS):
        return -1
    segments, indices = (level[name][1]["values"] for name in _VECTORS)
    if len(segments) != count + 1 or (segments[0], segments[-1]) != (0, len(indices)):
        return -1
    inside = not len(indices) or 0 <= int(indices.min()) <= int(indices.max()) < length
    return len(indices) if inside and (segments[:-1] <= segments[1:]).all() else -1


def densify(
    values: NDArray[Any], shape: tuple[int, ...], sparsity: Mapping[str, Any]
) -> NDArray[Any]:
    """The full tensor. Raises LookupError or ValueError if the description does not fit."""
    order, levels = sparsity["traversal_order"], sparsity["dim_metadata"]
    blocked_axes = sparsity.get("block_map", ())
    # Axes beyond the tensor's own run inside a block, each along one of the blocked axes.
    block = [levels[order.index(len(shape) + i)]["dense_size"] for i in range(len(blocked_axes))]
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    strides += [strides[axis] for axis in blocked_axes]
    for axis, length in zip(blocked_axes, block, strict=True):
        strides[axis] *= length

    dense = np.zeros(shape, values.dtype)
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.get("format", _DENSE) == _DENSE:
            lengths = np.full(len(positions), level.get("dense_size", 0))
            indices = None
        else:
            lengths = np.diff(level["array_segments"][1]["values"].astype(np.int64))
            indices = level["array_indices"][1]["values"].astype(np.int64)
        if lengths.sum() > dense.size:
            raise ValueError("more entries than the tensor has elements")
        if indices is None:
            indices = np.tile(np.arange(lengths.max(initial=0)), len(positions))
        positions = np.repeat(positions, lengths) + indices * strides[axis]
    dense.reshape(-1)[positions] = values[: len(positions)]
    return dense


def index_bytes(sparsity: Mapping[str, Any]) -> int:
    """What the description adds to the stored values."""
    return sum(
        level[name][1]["values"].nbytes
        for level in sparsity.get("dim_metadata", ())
        for name in _VECTORS
        if level.get(name) and "values" in level[name][1]
    )
