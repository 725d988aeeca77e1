"""What a layer's weights should aim for, given the inputs that it will really get.

The layers before it are quantized, so its inputs y differ from the float model's x. The weights
that best turn y into the float model's outputs W x undo part of that error.
"""

from dataclasses import dataclass

import numpy as np

from tflite_quantizer.algorithms.cholesky import factor
from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.algorithms.inputs import Inputs
from tflite_quantizer.utils.system.threads import in_order, matmul

# These three trade a close fit to the samples against overfitting. No tuning of them is recorded.
UNDONE = 0.7  # The share of the input error x - y that the weights try to undo.
MAX_ENERGY = 16.0  # One vector's energy is capped at this many times the median.
DOUBT = 0.7  # Extra damping of the Hessian's diagonal, multiplied by columns / vectors.
MAX_PENDING_VALUES = 1 << 22  # Samples pool to this round size, since small products are slow.


def _tempered(energy: Floats) -> Floats:
    """A factor for each vector that caps its energy at MAX_ENERGY times the median."""
    typical = np.median(energy[energy > 0]) if energy.any() else np.float32(1)
    factors: Floats = np.sqrt(np.minimum(1, MAX_ENERGY * typical / np.maximum(energy, 1e-30)))
    return factors


class Moments:
    """Sums over the vectors that a weight multiplies, as [groups, vectors, columns]."""

    def __init__(self) -> None:
        self.count, self._pending_values = 0.0, 0
        self._pending: list[tuple[Floats, Floats]] = []
        self._sums: list[Floats] = []
        # Sums are taken around an early mean. Around zero, float32 would lose a small spread.
        self._origin: Floats | None = None

    def add(self, exact: Floats, actual: Floats) -> None:
        self._pending.append((exact, actual))
        self._pending_values += exact.size
        if self._pending_values > MAX_PENDING_VALUES:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        exact, actual = (np.concatenate(side, axis=1) for side in zip(*self._pending, strict=True))
        self._pending, self._pending_values = [], 0
        # A few vectors, such as a language model's first token, can outweigh all the others.
        exact -= actual
        energies = [np.einsum("gnk,gnk->n", side, side) for side in (actual, exact)]
        usable = np.isfinite(sum(energies))
        if not usable.all():
            exact, actual = exact[:, usable], actual[:, usable]
        shrink = np.minimum(*(_tempered(energy[usable]) for energy in energies))[:, None]
        if self._origin is None:
            shares = shrink.T**2
            self._origin = shares / max(shares.sum(), np.float32(1e-30)) @ actual
        actual -= self._origin
        drift = np.multiply(exact, shrink * np.float32(UNDONE), out=exact)
        actual *= shrink
        transposed = actual.swapaxes(1, 2)
        # BLAS halves the work of a symmetric product, so that one is not split among threads.
        products = in_order(
            lambda side: transposed @ side if side is actual else matmul(transposed, side),
            (actual, drift),
        )
        sums = [shrink.T @ actual, shrink.T @ drift, *products]
        self._sums = [a + b for a, b in zip(self._sums, sums, strict=True)] if self._sums else sums
        self.count += float((shrink**2).sum())

    def regression(self, centred: bool, damping: float) -> "Regression":
        """Set `centred` if a bias will correct the means. `damping` is relative to E[y²]."""
        self._flush()
        assert self._origin is not None
        count = np.float32(self.count or 1)
        mean, mean_drift, hessian, cross = (total / count for total in self._sums)
        hessian -= mean.swapaxes(1, 2) * mean
        cross -= mean.swapaxes(1, 2) * mean_drift
        mean = mean + self._origin
        if not centred:
            hessian += mean.swapaxes(1, 2) * mean
            cross += mean.swapaxes(1, 2) * mean_drift
        diagonal = np.einsum("gii->gi", hessian)
        np.maximum(diagonal, 0, out=diagonal)
        level = np.maximum(diagonal.mean(axis=1, keepdims=True), 1e-5 * (mean**2).mean(axis=2))
        level = np.where(level > 1e-30, level, 1)  # Inputs that were always zero.
        # With few vectors for each column, the correlations are mostly chance.
        doubt = DOUBT * hessian.shape[1] / max(self.count, 1)
        diagonal += np.float32(doubt) * diagonal + np.float32(damping) * level
        return Regression(mean, mean_drift, hessian, cross)


@dataclass(frozen=True)
class Regression:
    mean: Floats  # E[y], as [groups, 1, columns].
    mean_drift: Floats  # E[x - y].
    hessian: Floats  # E[y y^T], damped.
    cross: Floats  # E[y (x - y)^T].

    def inputs(self) -> Inputs:
        return Inputs(self.mean[:, 0], np.einsum("gii->gi", self.hessian), self.hessian)

    def aim(self, rows: Floats) -> Floats:
        """The float weights to quantize in place of `rows`."""
        change = rows.reshape(len(self.hessian), -1, rows.shape[1])
        inverse = factor(self.hessian)[1]
        for matrix in (self.cross.swapaxes(1, 2), inverse.swapaxes(1, 2), inverse):
            change = matmul(change, matrix)
        result: Floats = rows + change.reshape(rows.shape)
        return result

    def mean_error(self, rows: Floats, quantized: Floats) -> Floats:
        """What a bias must add so that each output keeps its mean."""
        shape = (len(self.hessian), -1, rows.shape[1])
        exact = rows.reshape(shape) @ (self.mean + self.mean_drift).swapaxes(1, 2)
        actual = quantized.reshape(shape) @ self.mean.swapaxes(1, 2)
        return np.asarray(exact - actual).reshape(-1)
