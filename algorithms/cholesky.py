"""Cholesky factors in float32, by halving. NumPy's own works in float64 and has no triangular
solver, which makes it several times slower on large matrices."""

import numpy as np

from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.utils.system.threads import matmul

SMALL = 96  # Up to this size, one NumPy call replaces further halving. A round figure.


def factor(matrices: Floats) -> tuple[Floats, Floats]:
    """For a stack of positive definite A: the lower triangular L of A = L L^T, and L^-1."""
    lower, inverse = np.zeros(matrices.shape, np.float32), np.zeros(matrices.shape, np.float32)
    try:
        _factor(matrices, lower, inverse)
    except np.linalg.LinAlgError:  # Definite, but too nearly singular for float32.
        exact = np.linalg.cholesky(matrices.astype(np.float64))
        lower[...], inverse[...] = exact, np.linalg.inv(exact)
    return lower, inverse


def _factor(a: Floats, lower: Floats, inverse: Floats) -> None:
    if a.shape[1] <= SMALL:
        lower[...] = np.linalg.cholesky(a)
        inverse[...] = np.linalg.inv(lower)
        return
    half = a.shape[1] // 2
    first, second = np.s_[:, :half, :half], np.s_[:, half:, half:]
    _factor(a[first], lower[first], inverse[first])
    below = lower[:, half:, :half] = matmul(a[:, half:, :half], inverse[first].swapaxes(1, 2))
    _factor(a[second] - below @ below.swapaxes(1, 2), lower[second], inverse[second])
    inverse[:, half:, :half] = matmul(-inverse[second], matmul(below, inverse[first]))
