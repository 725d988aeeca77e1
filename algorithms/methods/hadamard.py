"""Hadamard rotation, then OCTAV.

A rotation spreads each outlier over its neighbours, in the weights and in their inputs alike.
`quantizer/passes/rotation.py` does that to the float model.
"""

from functools import cache

import numpy as np

from tflite_quantizer.algorithms.grid import Floats
from tflite_quantizer.algorithms.methods import octav
from tflite_quantizer.algorithms.registry import Algorithm, register

_FACTOR = 64  # The widest Kronecker factor: wider is fewer passes but more arithmetic.


@cache
def _sylvester(size: int) -> Floats:
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = _sylvester(size // 2)
    return np.block([[half, half], [half, -half]])


@cache
def _signs(size: int) -> Floats:
    """Fixed pseudo-random signs, scaled to keep norms. They stop a row's mean becoming a spike."""
    hashed = (np.arange(1, size + 1, dtype=np.uint64) ** 3 * 2654435761 >> 17) & 1
    return np.asarray((1 - 2.0 * hashed) / size**0.5, np.float32)


@cache
def _signed(size: int) -> Floats:
    return _signs(size)[:, None] * _sylvester(size)


def rotate(values: Floats, size: int) -> Floats:
    """Rotate each run of `size` values along the last axis.

    A Hadamard matrix is a Kronecker product of smaller ones, which are applied in turn.
    """
    if size <= _FACTOR:
        return (values.reshape(-1, size) @ _signed(size)).reshape(values.shape)
    inner = _FACTOR // 2
    result = (values.reshape(-1, size) * _signs(size)).reshape(-1, inner) @ _sylvester(inner)
    while inner < size:
        factor = min(size // inner, _FACTOR)
        result = _sylvester(factor) @ result.reshape(-1, factor, inner)
        inner *= factor
    return result.reshape(values.shape)


register(
    Algorithm(
        "DECOMPOSED_HADAMARD_ROTATION",
        octav.choose,
        aliases=("HADAMARD_ROTATION", "HADAMARD"),
        prepares="rotation",
        fallback="OCTAV",
        plan_options={"max_hadamard_size": 0},  # 0 chooses it from the size of the model.
    )
)
