"""What each column of a weight multiplies. A weight's rows are its output channels."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.activations.observer import Observed
from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.ops.table import SAME_PADDING, row_of
from tflite_quantizer.planning.plan import Decision
from tflite_quantizer.utils.graph.ir import Op, Tensor

Shape = tuple[int, ...]


def source_of(decision: Decision) -> Tensor | None:
    """The activation whose last axis the op's one weight multiplies, if it is that simple."""
    op, layout = decision.op, row_of(decision.op).weights
    if not layout or layout.is_table or len(decision.weights) != 1:
        return None
    (weight,), source = decision.weights, op.required(layout.source)
    if row_of(op).is_convolution:
        return source if len(source.shape) == len(weight.constant.shape) == 4 else None
    width = weight.constant.size // weight.channels
    is_plain = layout.use in ("dense", "matmul") and not op.options.get("adj_x")
    return source if is_plain and source.shape[-1:] == (width,) else None


def group_count(decision: Decision, source: Tensor) -> int:
    """The groups of a grouped convolution, each of which reads its own input channels."""
    if (use := row_of(decision.op).use) == "convolution":
        return source.shape[-1] // decision.weights[0].constant.shape[-1]
    return source.shape[-1] if use == "depthwise" else 1


def _taps(op: Op, axis: int, size: int, kernel: int) -> NDArray[np.intp]:
    """[outputs, kernel]: the input position under each tap along one side, or -1 for none."""
    side = "h" if axis == 1 else "w"
    stride = op.options.get(f"stride_{side}", 1)
    dilation = op.options.get(f"dilation_{side}_factor", 1)
    reach, offsets = (kernel - 1) * dilation + 1, np.arange(kernel) * dilation
    is_same = op.options.get("padding", SAME_PADDING) == SAME_PADDING
    if row_of(op).use == "transposed":
        count = size * stride if is_same else (size - 1) * stride + reach
        stored = op.outputs[0].shape[axis:][:1]
        if is_same and stored and -(-stored[0] // stride) == size:  # It may end between strides.
            count = stored[0]
        before = max((size - 1) * stride + reach - count, 0) // 2 if is_same else 0
        at, between = np.divmod(np.arange(count)[:, None] + before - offsets, stride)
        at[between != 0] = -1
    else:
        count = -(-size // stride) if is_same else max((size - reach) // stride + 1, 1)
        before = max((count - 1) * stride + reach - size, 0) // 2 if is_same else 0
        at = np.arange(count)[:, None] * stride - before + offsets
    return np.where((at >= 0) & (at < size), at, -1)


def _both_taps(decision: Decision, image: Shape) -> list[NDArray[np.intp]]:
    kernel = decision.weights[0].constant.shape
    return [_taps(decision.op, axis, image[axis], kernel[axis]) for axis in (1, 2)]


def vectors(decision: Decision, source: Tensor, values: Floats, most: int, seed: int) -> Floats:
    """[groups, vectors, columns]: up to `most` of the vectors that the rows are multiplied by."""
    if not row_of(decision.op).is_convolution:
        flat = values.reshape(-1, source.shape[-1])
        return flat[None, _some(len(flat), most, seed)]
    down, across = _both_taps(decision, values.shape)
    grid = (len(values), len(down), len(across))
    image, y, x = np.unravel_index(_some(math.prod(grid), most, seed), grid)
    rows, columns = down[y][:, :, None], across[x][:, None, :]
    patches = values[image[:, None, None], rows, columns]
    patches[(rows < 0) | (columns < 0)] = 0
    groups = group_count(decision, source)
    grouped = patches.reshape(len(patches), -1, groups, source.shape[-1] // groups)
    return grouped.transpose(2, 0, 1, 3).reshape(groups, len(patches), -1)


def _some(count: int, most: int, seed: int) -> NDArray[np.intp]:
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, most, replace=False))


def known_inputs(decision: Decision, observed: Mapping[Tensor, Observed]) -> Inputs | None:
    """The mean and mean square of what each column multiplies, if calibration saw them."""
    source = source_of(decision)
    seen = observed.get(source) if source else None
    if not (source and seen and seen.channels and len(seen.channels.low) == source.shape[-1]):
        return None
    coverage = np.ones((1, 1))  # How often each tap lies on the image rather than on padding.
    if row_of(decision.op).is_convolution:
        down, across = ((taps >= 0).mean(axis=0) for taps in _both_taps(decision, source.shape))
        coverage = np.outer(down, across).reshape(-1, 1)
        if -1 in source.signature[1:]:  # The image may have any size.
            coverage[:] = 1
    groups = group_count(decision, source)

    def by_column(per_channel: NDArray[np.float64]) -> Floats:
        columns = (coverage * per_channel.reshape(groups, 1, -1)).reshape(groups, -1)
        repeats = decision.weights[0].channels // groups if groups > 1 else 1
        return np.repeat(columns, repeats, axis=0).astype(np.float32)

    return Inputs(by_column(seen.channels.mean), by_column(seen.channels.mean_square))
