"""Activation-aware scaling (after Lin et al., arXiv 2306.00978), then a scale search.

Columns that meet large inputs grow, so that they round more finely, and their inputs shrink to
match. `quantizer/rewrites/scaling.py` does that to the float model.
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
