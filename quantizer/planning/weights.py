"""Finds an op's weights, or says why it has none that can be quantized."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tflite_quantizer.algorithms.activations.observer import MASK_LEVEL
from tflite_quantizer.algorithms.grid import PER_TENSOR, Floats
from tflite_quantizer.ops.constants import Constant
from tflite_quantizer.ops.row import Weights
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.recipe.rule import Form
from tflite_quantizer.utils.graph.ir import Op, Tensor
from tflite_quantizer.utils.modelfile.packing import packed_size


@dataclass(frozen=True, slots=True)
class Weight:
    operand: int
    constant: Constant
    axis: int
    # The operand was `constant` with its last two axes swapped, which the op can do by itself.
    flipped: bool = False
    is_dynamic: bool = False  # The op reads codes already. A tool rounded those, and not training.

    @property
    def channels(self) -> int:
        return self.constant.shape[self.axis]

    def peak(self) -> float:
        """The largest magnitude."""
        low, high = self.constant.extent()
        if not math.isfinite(high - low):
            raise self.constant.not_finite()
        return max(-low, high)

    def span(self) -> float:
        low, high = self.constant.extent()
        return high - low if self.peak() else 0.0

    def rows(self) -> Floats:
        """A copy with one row for each output channel."""
        return np.moveaxis(self.constant.finite_floats(), self.axis, 0).reshape(self.channels, -1)

    def unrowed(self, rows: Floats) -> Floats:
        shape = list(self.constant.shape)
        return np.moveaxis(rows.reshape(shape.pop(self.axis), *shape), 0, self.axis)

    def trained_scales(self, form: Form) -> Floats | None:
        """The scales of the grid that the values lie on already, if `form` can keep that grid."""
        constant, grid = self.constant, self.constant.grid
        if (
            grid is None
            or self.is_dynamic
            or form.block_size
            or not form.symmetric
            or form.is_float16
        ):
            return None
        scales = np.asarray(grid.scale, np.float32)
        if scales.size > 1 and (constant.grid_axis != self.axis or form.block == PER_TENSOR):
            return None
        with np.errstate(all="ignore"):
            fits = (np.abs(self.rows()).max(axis=1) / scales < form.spec.highest + 0.5).all()
        return scales if fits and scales.min() > 0 else None

    def key(self, form: Form) -> Hashable:
        """Equal for weights that `form` turns into the same bytes."""
        if form.is_float16:
            return self.constant.key
        grouping = None
        # An algorithm that uses statistics of the columns depends on the axis, even per tensor.
        if form.block != PER_TENSOR or form.method.uses:
            grouping = (math.prod(self.constant.shape[: self.axis]), self.channels)
        return (self.constant.key, grouping, form.spec, form.algorithm, form.options)

    def nbytes(self, form: Form) -> int:
        """Its size in `form`: codes, scales and zero points."""
        size = self.constant.size
        if form.is_float16:
            return 2 * size
        if form.block_size:
            return packed_size(size, form.stored_bits) + 2 * size // form.block_size
        return packed_size(size, form.stored_bits) + 12 * (
            self.channels if form.block[0] > 0 else 1
        )


def find_weights(
    op: Op, layout: Weights, constants: Mapping[Tensor, Constant]
) -> tuple[Weight, ...] | Reason:
    """The weights of `op`, or the reason why it has none."""
    axis = layout.axis(op) if callable(layout.axis) else layout.axis
    weights = []
    for index in layout.operands + layout.vectors:
        if (tensor := op.operand(index)) is None:
            continue
        if (constant := constants.get(tensor)) is None:
            if tensor.extra.get("external_buffer"):
                return Reason.EXTERNAL
            return Reason.QUANTIZED if tensor.quantization else Reason.COMPUTED
        if op.outputs[0].type != "FLOAT32" and not layout.is_table:
            return Reason.QUANTIZED if op.outputs[0].quantization else Reason.NOT_FLOAT32
        if layout.is_table and op.outputs[0].quantization:
            return Reason.QUANTIZED
        rank = len(constant.shape)
        if rank < (1 if index in layout.vectors else 2) or not -rank <= axis < rank:
            return Reason.COMPUTED if layout.is_table else Reason.NOT_A_MATRIX
        if layout.is_table and (constant.sample(8) <= MASK_LEVEL).mean() > 0.1:
            return Reason.MASK_TABLE
        weight = _unswapped(index, constant, axis % rank, op)
        weights.append(replace(weight, is_dynamic=True) if tensor.quantization else weight)
    return tuple(weights) or Reason.COMPUTED


def _unswapped(index: int, constant: Constant, axis: int, op: Op) -> Weight:
    """Undo a transpose ahead of BATCH_MATMUL, so that a tied table is stored once."""
    if op.kind == "BATCH_MATMUL" and constant.transposes and op.options_type:
        *earlier, (shape, order) = constant.transposes
        if order == (1, 0) and constant.shape == shape[::-1]:
            return Weight(
                index, replace(constant, shape=shape, transposes=tuple(earlier)), 1 - axis, True
            )
    return Weight(index, constant, axis)
