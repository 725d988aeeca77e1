"""Activation-aware scaling (after Lin et al., arXiv 2306.00978), then a scale search.

Weight columns that multiply large inputs are scaled up, so that they round more finely, and those
inputs are scaled down to match. `quantizer/passes/scaling.py` does that to the float model.
"""

from tflite_quantizer.algorithms.methods import mse
from tflite_quantizer.algorithms.registry import Algorithm, register

register(
    Algorithm(
        "AWQ",
        mse.choose,
        aliases=("OSCAR",),
        uses="importance",
        needs_data=True,
        prepares="scaling",
        fallback="MSE",
        asymmetric=True,
        full_range=True,
    )
)
