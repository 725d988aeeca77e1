"""ADAQUANT in a recipe: each weight takes the narrowest width that holds its levels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tflite_quantizer.algorithms import adaquant
from tflite_quantizer.algorithms.grid import Floats, Spec
from tflite_quantizer.algorithms.methods import min_max
from tflite_quantizer.algorithms.registry import Algorithm, register
from tflite_quantizer.algorithms.tiling import Job


def suffices(rows: Floats, span: float, spec: Spec, options: Mapping[str, Any]) -> bool:
    """Whether the grid has the formula's levels, and its noise on `rows` clears the floor."""
    weight, floor = options["weight"], options["noise_floor"]
    adaquant.check_options(weight, floor)
    if spec.bits < adaquant.formula_bits(span, weight=weight):
        return False
    error = Job(rows.shape, 0, spec, ALGORITHM).dequantized(rows) - rows
    allowed = adaquant.measure_spread(rows).floor_step(floor) ** 2 / 12
    return bool(np.mean(np.square(error, dtype=np.float64)) <= allowed or not span)


ALGORITHM = Algorithm(
    "ADAQUANT",
    min_max.choose,
    suffices=suffices,
    asymmetric=True,
    from_extremes=True,
    plan_options={"weight": adaquant.DEFAULT_WEIGHT, "noise_floor": adaquant.NOISE_FLOOR_DB},
)
register(ALGORITHM)
