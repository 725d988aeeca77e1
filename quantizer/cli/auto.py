"""`tflq auto`"""

import argparse
import json
from pathlib import Path

from tflite_quantizer.api import Quantizer
from tflite_quantizer.cli import options
from tflite_quantizer.utils.system.files import atomic_texts
from tflite_quantizer.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_calibration(parser)
    options.add_output(parser, "a file or folder (default: MODEL_auto beside the model)")
    options.add_target(parser)
    options.add_threads(parser)
    options.add_io(parser)
    what = "budgets for the best model, or a floor for the smallest"
    goals = parser.add_argument_group("goal", what)
    goals.add_argument("--max-size", metavar="80MB", help="1 MB is 10^6 bytes")
    goals.add_argument("--max-latency", type=float, metavar="0.7", help="of the float model's time")
    goals.add_argument("--max-arena", metavar="64kB", help="on TFLite Micro")
    goals.add_argument("--min-accuracy", type=float, metavar="0.9", help="against the labels")
    goals.add_argument("--min-sqnr", type=float, metavar="DB", help="of the worst output")
    goals.add_argument("--min-agreement", type=float, metavar="0.98", help="top-1, with float")
    goals.add_argument("--max-kl", type=float, metavar="X", help="in nats")
    parser.add_argument("--html", type=Path, metavar="PAGE", help="write a report")


def run(arguments: argparse.Namespace) -> options.Output:
    quantizer = Quantizer(arguments.model, arguments.target, threads=arguments.threads)
    output = options.output_path(arguments.output, arguments.model, "auto")
    recipe = output.with_suffix(".recipe.json")
    written = [path for path in (output, recipe, arguments.html) if path]
    inputs = [arguments.model, arguments.target, *options.sample_paths(arguments)]
    options.check_outputs(written, arguments.overwrite, inputs)
    goal = options.keywords(arguments, "max_size", "max_latency", "max_arena", *options.GATE_NAMES)
    settings = goal | options.io_keywords(arguments)
    result = quantizer.auto(arguments.calibration, **settings, **options.reading(arguments))
    texts = {recipe: json.dumps(result.recipe, indent=2) + "\n"}
    texts |= {arguments.html: result.to_html()} if arguments.html else {}
    with atomic_texts(texts, arguments.overwrite):
        result.save(output, arguments.overwrite)
    if arguments.json:
        return {"output": str(output), "recipe_file": str(recipe), **result.to_json()}
    others = (f"Wrote {printable(str(path))}" for path in written[1:])
    return "\n".join([f"Wrote {printable(str(output))}: {result.summary()}", *others])
