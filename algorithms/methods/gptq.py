"""GPTQ (Frantar et al., arXiv 2210.17323): round one column at a time, and let the columns that
are still free make up for its error.

Columns go in order of importance. Scales are searched beforehand, so the order needs nothing at
run time. The groups of a grouped convolution are solved side by side, along the first axis.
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

# These two trade Python overhead against arithmetic and memory. Round figures.
BATCH = 16  # Columns that are corrected one by one. Wider runs are split and use matrix products.
MAX_VALUES = 1 << 22  # Rows are solved in slices of about this size.


def choose(rows: Floats, spec: Spec, inputs: Inputs | None) -> UniformQuantParams:
    if inputs is None or inputs.hessian is None:
        return mse.choose(rows, spec, inputs)
    hessian = inputs.hessian
    group_count, width = hessian.shape[:2]
    order = np.argsort(-np.einsum("gii->i", hessian), kind="stable")
    feedback, cost = _feedback(hessian, order)
    importance = np.empty((group_count, width), np.float32)
    importance[:, order] = cost

    def solve(part: Floats) -> UniformQuantParams:
        params = mse.search(part, spec, importance)
        steps = _Rounder(part, params, spec, order, feedback).steps()
        if spec.block == PER_CHANNEL:
            params = replace(params, scale=_refitted(part, steps, params.scale, hessian, spec))
        if not spec.symmetric:
            steps += np.repeat(params.zero_point, width // params.scale.shape[1], axis=1)
        return replace(params, quantized_data=steps.astype(np.int8))

    if group_count > 1 or spec.block[0] < 0:
        importance = np.repeat(importance, len(rows) // group_count, axis=0)
        return solve(rows)
    step = max(MAX_VALUES // width, 1)
    parts = [solve(rows[at : at + step]) for at in range(0, len(rows), step)]
    joined = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("scale", "zero_point", "quantized_data")
    }
    return replace(parts[0], **joined)  # type: ignore[arg-type]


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
        self, rows: Floats, params: UniformQuantParams, spec: Spec, order: Indices, feedback: Floats
    ) -> None:
        def by_column(values: NDArray[Any]) -> Floats:
            columns = np.broadcast_to(values, (len(rows), values.shape[1])).T
            shape = (len(columns), len(feedback), -1)
            return np.ascontiguousarray(columns, np.float32).reshape(shape)

        self.order, self.feedback = order, feedback
        self.weights, self.scales = by_column(rows)[order], by_column(params.scale)
        zeros = by_column(params.zero_point)
        self.lowest, self.highest = spec.lowest - zeros, spec.highest - zeros
        self.block_of = (order // (spec.block_size or len(order))).tolist()
        self.codes = self.weights.copy()  # What each column aims for, until it is rounded.
        self.errors = np.empty_like(self.weights)

    def steps(self) -> Floats:
        """The rows as codes, counted from the zero point."""
        self._round(0, len(self.order))
        by_column = self.codes.reshape(len(self.order), -1)
        return np.ascontiguousarray(by_column[np.argsort(self.order)].T)

    def _pass_on(self, source: slice, to: slice) -> None:
        taken = matmul(self.feedback[:, to, source], self.errors[source].swapaxes(0, 1))
        self.codes[to] += taken.swapaxes(0, 1)

    def _round(self, start: int, end: int) -> None:
        if end - start > BATCH:
            middle = (start + end) // 2
            self._round(start, middle)
            self._pass_on(slice(start, middle), slice(middle, end))
            self._round(middle, end)
            return
        for column in range(start, end):
            if column > start:
                self._pass_on(slice(start, column), slice(column, column + 1))
            block, code, error = self.block_of[column], self.codes[column], self.errors[column]
            np.rint(np.divide(code, self.scales[block], out=code), out=code)
            np.maximum(code, self.lowest[block], out=code)
            np.minimum(code, self.highest[block], out=code)
            np.multiply(code, self.scales[block], out=error)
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
)
register(GPTQ)
