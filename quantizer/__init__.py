"""Post-training quantization for TFLite/LiteRT models."""

import importlib
from typing import TYPE_CHECKING

from tflite_quantizer.algorithms import UniformQuantParams
from tflite_quantizer.api import Quantizer
from tflite_quantizer.calibration.statistics import Statistics
from tflite_quantizer.planning.params_generator import ParamsGenerator
from tflite_quantizer.planning.plan import Plan
from tflite_quantizer.recipe.loading import load_recipe, recipe_names
from tflite_quantizer.recipe.rule import Rule
from tflite_quantizer.result import Result
from tflite_quantizer.utils.errors import (
    AccuracyError,
    DataError,
    ModelError,
    OutputExistsError,
    QuantizerError,
    QuantizerWarning,
    RecipeError,
    TargetError,
)

# Imported on first use, so that they do not slow the start of other commands.
_LAZY = {
    "Comparison": "comparison.api",
    "compare": "comparison.api",
    "PackError": "packs.format",
    "Recorder": "calibration.recorder",
    "pack": "packs.packer",
    "unpack": "packs.unpacker",
}

if TYPE_CHECKING:
    from tflite_quantizer.calibration.recorder import Recorder
    from tflite_quantizer.comparison.api import Comparison, compare
    from tflite_quantizer.packs.format import PackError
    from tflite_quantizer.packs.packer import pack
    from tflite_quantizer.packs.unpacker import unpack
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


__all__ = [
    "AccuracyError", "Comparison", "DataError", "ModelError", "OutputExistsError", "PackError",
    "ParamsGenerator", "Plan", "Quantizer", "QuantizerError", "QuantizerWarning", "RecipeError",
    "Recorder", "Result", "Rule", "Statistics", "TargetError", "UniformQuantParams",
    "compare", "load_recipe", "pack", "recipe_names", "unpack",
]  # fmt: skip
