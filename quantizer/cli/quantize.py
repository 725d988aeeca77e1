"""`tflq quantize`"""

import argparse
from pathlib import Path

from tflite_quantizer.algorithms.activations.ranges import RANGE_METHODS
from tflite_quantizer.api import Quantizer
from tflite_quantizer.cli import options
from tflite_quantizer.passes.checkpoints import kept_until_done
from tflite_quantizer.recipe.loading import DEFAULT_RECIPE, DEFAULT_STATIC_RECIPE
from tflite_quantizer.targets.loading import find_target
from tflite_quantizer.utils.system.files import check_output
from tflite_quantizer.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_recipe(parser, f"{DEFAULT_RECIPE}, or for integers only {DEFAULT_STATIC_RECIPE}")
    options.add_output(parser, "a file or folder (default: MODEL_RECIPE beside the model)")
    options.add_target(parser)
    options.add_calibration(parser)
    add = parser.add_argument
    what = f"how activation ranges are chosen: {', '.join(RANGE_METHODS)}"
    add("--ranges", metavar="METHOD", help=what)
    add("--no-check", dest="check", action="store_false", help="do not run the result to check it")
    options.add_threads(parser)
    options.add_io(parser)
    options.add_gates(parser)


def run(arguments: argparse.Namespace) -> options.Output:
    target = find_target(arguments.target)
    quantizer = Quantizer(arguments.model, target, threads=arguments.threads)
    recipe = target.default_recipe if arguments.recipe is None else arguments.recipe
    output = options.output_path(arguments.output, arguments.model, Path(recipe).stem)
    inputs = [arguments.model, recipe, arguments.target, *options.sample_paths(arguments)]
    check_output(output, arguments.overwrite, inputs)
    names = ("calibration", "algorithm", "ranges", "exact", "check", *options.GATE_NAMES)
    settings = options.keywords(arguments, *names) | options.io_keywords(arguments)
    with kept_until_done():
        result = quantizer.quantize(recipe, **settings, **options.reading(arguments))
        result.save(output, arguments.overwrite)
    if arguments.json:
        return {"output": str(output), **result.to_json()}
    return f"Wrote {printable(str(output))}: {result.summary()}"
