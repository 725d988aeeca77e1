"""GPTQ (Frantar et al., arXiv 2210.17323): round one column at a time, and let the columns that
are still free make up for its error.

Columns go in order of importance, a block at a time. A block's scale is searched when its turn
comes, on the values that it must then hold. The groups of a grouped convolution are solved side by
side, along the first axis.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_quantizer.algorithms.cholesky import factor
from tflite_quantizer.algorithms.grid import PER_CHANNEL, Floats, Indices, Spec, UniformQuantParams
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.algorithms.methods import mse
from tflite_quantizer.algorithms.registry import Algorithm, register
from tflite_quantizer.utils.system.threads import matmul

BATCH = 16  # Columns that are corrected one by one. Wider runs are split and use matrix products.


def choose(rows: Floats, spec: Spec, inputs: Inputs | None) -> UniformQuantParams:
    if inputs is None or inputs.hessian is None:
        return mse.choose(rows, spec, inputs)
    hessian = inputs.hessian
    group_count, width = hessian.shape[:2]
    order = _order(np.einsum("gii->i", hessian), spec.block_size or width)
    feedback, cost = _feedback(hessian, order)
    importance = np.empty((group_count, width), np.float32)
    importance[:, order] = cost

    if group_count > 1:
        importance = np.repeat(importance, len(rows) // group_count, axis=0)
    steps, params = _Rounder(rows, spec, importance, order, feedback, inputs.grid).solved()
    if spec.block == PER_CHANNEL and not inputs.grid:
        params = replace(params, scale=_refitted(rows, steps, params.scale, hessian, spec))
    if not spec.symmetric:
        steps += np.repeat(params.zero_point, width // params.scale.shape[1], axis=1)
    return replace(params, quantized_data=steps.astype(np.int8))


def _order(energy: Floats, size: int) -> Indices:
    """The loudest block first, and in each block the loudest column."""
    blocks = energy.reshape(-1, size)
    within = np.argsort(-blocks, kind="stable") + size * np.arange(len(blocks))[:, None]
    return within[np.argsort(-blocks.sum(axis=1), kind="stable")].ravel()


def _feedback(hessian: Floats, order: Indices) -> tuple[Floats, Floats]:
    """How much of column i's error column j > i takes over, and what each error then costs.

    With H = U D U^T for a unit upper triangular U, the loss is the sum over j of
    D[j] * (e[j] + sum over i < j of e[i] U[i, j])^2. This is GPTQ's update, without inverting H.
    """
    upper = factor(hessian.take(order[::-1], axis=1).take(order[::-1], axis=2))[0][:, ::-1, ::-1]
    diagonal = np.einsum("gii->gi", upper)
    return np.ascontiguousarray((upper / diagonal[:, None, :]).swapaxes(1, 2)), diagonal**2


class _Rounder:
    """Its arrays are [columns in order, groups, rows of a group], so a column is contiguous."""

    def __init__(
        self,
        rows: Floats,
        spec: Spec,
        importance: Floats,
        order: Indices,
        feedback: Floats,
        grid: UniformQuantParams | None,
    ) -> None:
        self.spec, self.order, self.feedback, self.grid = spec, order, feedback, grid
        self.size, self.importance = spec.block_size or len(order), importance[:, order]
        self.weights = self._by_column(rows)[order]
        self.codes = self.weights.copy()  # What each column aims for, until it is rounded.
        self.errors = np.empty_like(self.weights)
        self.found: dict[int, UniformQuantParams] = {}  # By block.

    def solved(self) -> tuple[Floats, UniformQuantParams]:
        """The rows as codes, counted from the zero point, and their parameters."""
        self._round_blocks(0, len(self.order))
        by_column = self.codes.reshape(len(self.order), -1)
        steps = np.ascontiguousarray(by_column[np.argsort(self.order)].T)
        blocks = [self.found[at] for at in range(len(self.found))]
        scale, zero_point = (
            np.hstack([getattr(b, n) for b in blocks]) for n in ("scale", "zero_point")
        )
        return steps, replace(blocks[0], scale=scale, zero_point=zero_point)

    def _by_column(self, values: NDArray[Any]) -> Floats:
        shape = (values.shape[1], len(self.feedback), -1)
        return np.ascontiguousarray(values.T, np.float32).reshape(shape)

    def _pass_on(self, source: slice, to: slice) -> None:
        taken = matmul(self.feedback[:, to, source], self.errors[source].swapaxes(0, 1))
        self.codes[to] += taken.swapaxes(0, 1)

    def _round_blocks(self, start: int, end: int) -> None:
        if end - start > self.size:
            middle = start + (end - start) // self.size // 2 * self.size
            self._round_blocks(start, middle)
            self._pass_on(slice(start, middle), slice(middle, end))
            self._round_blocks(middle, end)
            return
        rows = self.codes[start:end].reshape(self.size, -1).T
        rows = rows if self.spec.block_size else np.ascontiguousarray(rows)
        params = self.grid or mse.search(rows, self.spec, self.importance[:, start:end])
        self.found[int(self.order[start]) // self.size] = params
        scale, zero = (
            self._by_column(np.broadcast_to(own, (len(rows), 1)))[0]
            for own in (params.scale, params.zero_point)
        )
        self._round(start, end, (scale, self.spec.lowest - zero, self.spec.highest - zero))

    def _round(self, start: int, end: int, grid: tuple[Floats, Floats, Floats]) -> None:
        if end - start > BATCH:
            middle = (start + end) // 2
            self._round(start, middle, grid)
            self._pass_on(slice(start, middle), slice(middle, end))
            self._round(middle, end, grid)
            return
        scale, lowest, highest = grid
        for column in range(start, end):
            if column > start:
                self._pass_on(slice(start, column), slice(column, column + 1))
            code, error = self.codes[column], self.errors[column]
            np.rint(np.divide(code, scale, out=code), out=code)
            np.maximum(code, lowest, out=code)
            np.minimum(code, highest, out=code)
            np.multiply(code, scale, out=error)
            np.subtract(self.weights[column], error, out=error)


def _refitted(rows: Floats, steps: Floats, scale: Floats, hessian: Floats, spec: Spec) -> Floats:
    """The best scale of each row for the codes that it ended with."""
    weighted = matmul(steps.reshape(len(hessian), -1, steps.shape[1]), hessian).reshape(steps.shape)
    fit, norm = (np.einsum("ij,ij->i", weighted, other)[:, None] for other in (rows, steps))
    return spec.storable(np.where(fit > 0, fit / np.maximum(norm, 1e-30), scale))


GPTQ = Algorithm(
    "GPTQ",
    choose,
    uses="hessian",
    needs_data=True,
    prepares="scaling",
    fallback="MSE",
    asymmetric=True,
    full_range=True,
    plan_options={"int8_rows": 0},
)
register(GPTQ)
