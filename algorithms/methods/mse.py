"""A search for the scale with the least squared error, weighted by the inputs where known."""

import numpy as np

from tflite_quantizer.algorithms.grid import Floats, Spec, UniformQuantParams
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.algorithms.registry import Algorithm, register
from tflite_quantizer.utils.system.scratch import scratch

# Candidate scales, as fractions of the min-max scale. More of them fit better and take longer, and
# no tuning of these is recorded. A block holds so few values that a slightly larger scale can
# happen to fit them better.
BLOCK_SHARES = (1.0, 0.96, 0.92, 0.88, 0.83, 0.77, 1.04, 1.09)
LEAST_SHARE = {2: 0.15, 3: 0.25, 4: 0.3}  # By bit width, the low end of the search without blocks.
COARSE_STEPS, FINE_STEPS = 7, 2  # A geometric sweep, then refinements around its best scale.


def choose(rows: Floats, spec: Spec, inputs: Inputs | None) -> UniformQuantParams:
    return search(rows, spec, inputs.importance if inputs else None)


def search(rows: Floats, spec: Spec, importance: Floats | None) -> UniformQuantParams:
    trial = _Trial(rows, spec, importance)
    if spec.block_size and spec.bits > 2:
        for share in BLOCK_SHARES:
            trial.attempt(np.float32(share))
    else:
        ratio = LEAST_SHARE.get(spec.bits, 0.7) ** (1 / (COARSE_STEPS - 1))
        for step in range(COARSE_STEPS):
            trial.attempt(np.float32(ratio**step))
        for step in range(1, FINE_STEPS + 1):
            centre, nudge = trial.share, np.float32(ratio ** (0.5**step))
            trial.attempt(centre * nudge)
            trial.attempt(np.minimum(centre / nudge, 1))
    return spec.params(rows, trial.spanning * trial.share, trial.zero)


class _Trial:
    """Tries fractions of the min-max scale, and keeps the best one for each group."""

    def __init__(self, rows: Floats, spec: Spec, importance: Floats | None) -> None:
        self.spec, groups = spec, spec.groups(rows)
        # NumPy is slow along short rows, so each block becomes a column.
        self.axis = 0 if spec.block_size else 1
        self.values = self._arranged(groups, "values")
        self.weights = None
        if importance is not None:
            relative = importance / max(float(importance.max()), 1e-30) + np.float32(1e-9)
            by_group = spec.groups(np.broadcast_to(relative, rows.shape))
            self.weights = self._arranged(by_group, "weights")
        low = np.minimum(self.values.min(self.axis, keepdims=True), 0)
        high = np.maximum(self.values.max(self.axis, keepdims=True), 0)
        self.zero = None
        if spec.symmetric:
            self.spanning = np.maximum(high / spec.highest, low / spec.lowest)
        else:
            levels = spec.highest - spec.lowest
            self.spanning = high / levels - low / levels
            # Both ends shrink alike, so zero keeps its place on the grid.
            self.zero = np.rint(spec.lowest - low / spec.storable(self.spanning))
        self.spanning = spec.storable(self.spanning)
        self.share = np.ones_like(self.spanning)
        self.least = np.full_like(self.spanning, np.inf)

    def _arranged(self, groups: Floats, name: str) -> Floats:
        if self.axis:
            return groups
        columns = scratch(name, groups.shape[::-1], np.float32)
        columns[...] = groups.T
        return columns

    def attempt(self, share: Floats | np.float32) -> None:
        spec, shape = self.spec, self.values.shape
        scale = spec.storable(self.spanning * share)
        steps = np.divide(self.values, scale, out=scratch("steps", shape, np.float32))
        error = np.rint(steps, out=scratch("error", shape, np.float32))
        if self.zero is None:
            error.clip(spec.lowest, spec.highest, out=error)
        else:
            error.clip(spec.lowest - self.zero, spec.highest - self.zero, out=error)
        error -= steps
        weighted = error if self.weights is None else np.multiply(error, self.weights, out=steps)
        total = np.einsum("ij,ij->i" if self.axis else "ij,ij->j", error, weighted)
        loss = total.reshape(scale.shape) * np.square(scale / self.spanning)
        self.share = np.where(loss < self.least, share, self.share)
        np.minimum(self.least, loss, out=self.least)


register(Algorithm("MSE", choose, uses="importance", asymmetric=True, full_range=True))
