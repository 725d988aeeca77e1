"""Post-training quantization for TFLite/LiteRT models."""

import importlib
from typing import TYPE_CHECKING

# Each name is imported on first use, so that the command can take over signals before the slow
# imports, and loads only what it needs.
_MODULES = {
    "algorithms": "UniformQuantParams",
    "api": "Quantizer",
    "calibration.recorder": "Recorder",
    "calibration.statistics": "Statistics",
    "comparison.api": "Comparison compare",
    "firmware.exporter": "export",
    "packs.format": "PackError",
    "packs.packer": "pack",
    "packs.unpacker": "unpack",
    "planning.params_generator": "ParamsGenerator",
    "planning.plan": "Plan",
    "recipe.loading": "load_recipe recipe_names",
    "recipe.rule": "Rule",
    "result": "Result",
    "utils.errors": "AccuracyError DataError ModelError OutputExistsError QuantizerError "
    "QuantizerWarning RecipeError TargetError",
}

if TYPE_CHECKING:
    from tflite_quantizer.algorithms import UniformQuantParams
    from tflite_quantizer.api import Quantizer
    from tflite_quantizer.calibration.recorder import Recorder
    from tflite_quantizer.calibration.statistics import Statistics
    from tflite_quantizer.comparison.api import Comparison, compare
    from tflite_quantizer.firmware.exporter import export
    from tflite_quantizer.packs.format import PackError
    from tflite_quantizer.packs.packer import pack
    from tflite_quantizer.packs.unpacker import unpack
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
else:

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in (module, *names.split()):
                found = importlib.import_module(f"{__name__}.{module}")
                return found if name == module else getattr(found, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "AccuracyError", "Comparison", "DataError", "ModelError", "OutputExistsError", "PackError",
    "ParamsGenerator", "Plan", "Quantizer", "QuantizerError", "QuantizerWarning", "RecipeError",
    "Recorder", "Result", "Rule", "Statistics", "TargetError", "UniformQuantParams",
    "compare", "export", "load_recipe", "pack", "recipe_names", "unpack",
]  # fmt: skip
