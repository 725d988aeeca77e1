"""`tflq quantize`"""

import argparse
from pathlib import Path

from tflite_quantizer.algorithms.activations.ranges import RANGE_METHODS
from tflite_quantizer.api import Quantizer
from tflite_quantizer.cli import options
from tflite_quantizer.planning.interface import IO_TYPES
from tflite_quantizer.recipe.loading import DEFAULT_RECIPE
from tflite_quantizer.utils.system.files import check_output
from tflite_quantizer.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_recipe(parser, DEFAULT_RECIPE)
    options.add_output(parser, "a file or folder (default: MODEL_RECIPE beside the model)")
    options.add_target(parser)
    options.add_calibration(parser)
    add = parser.add_argument
    what = "the type of inputs and outputs (default: float32 on cpu, else integer)"
    add("--io", metavar="|".join(IO_TYPES), help=what)
    what = "inputs and outputs that get the same parameters; repeat it for each group"
    add("--tie", nargs="+", action="append", default=[], metavar="SIGNATURE/NAME", help=what)
    what = f"how activation ranges are chosen: {', '.join(RANGE_METHODS)}"
    add("--ranges", metavar="METHOD", help=what)
    options.add_threads(parser)
    options.add_gates(parser)


def run(arguments: argparse.Namespace) -> options.Output:
    quantizer = Quantizer(arguments.model, arguments.target, threads=arguments.threads)
    output = options.output_path(arguments.output, arguments.model, Path(arguments.recipe).stem)
    inputs = [arguments.model, arguments.recipe, *(arguments.calibration or ())]
    check_output(output, arguments.overwrite, inputs)
    names = (
        "calibration",
        "samples",
        "algorithm",
        "ranges",
        "io",
        "tie",
        "exact",
        *options.GATE_NAMES,
    )
    result = quantizer.quantize(arguments.recipe, **options.keywords(arguments, *names))
    result.save(output, arguments.overwrite)
    if arguments.json:
        return {"output": str(output), **result.to_json()}
    return f"Wrote {printable(str(output))}: {result.summary()}"
