"""`tflq compare`"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from tflite_quantizer.cli import options, process
from tflite_quantizer.comparison.api import LAYER_SAMPLES, compare
from tflite_quantizer.execution import verdict
from tflite_quantizer.execution.evaluator import Score
from tflite_quantizer.execution.verdict import GATES
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.text import printable

FLAGS = {name: "--" + name.replace("_", "-") for name in GATES if name != "min_metric"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("float", type=Path, metavar="FLOAT", help="the source model")
    add("quantized", type=Path, metavar="QUANTIZED", help="a model made from it, by any tool")
    what = "sample inputs (.npz, .npy, a folder of them); without any, inputs are random"
    options.add_files(parser, "--data", what)
    what = "compare layers on the first N (default: %(default)s); 0 for outputs only"
    add("--layer-samples", type=int, default=LAYER_SAMPLES, metavar="N", help=what)
    add("--top", type=options.positive, default=5, metavar="N", help="layers to print (default: 5)")
    add("--logits", action="store_const", const=True, help="the outputs are logits")
    options.add_threads(parser)
    add("--html", type=Path, metavar="PAGE", help="write a report")
    add("--model-explorer", type=Path, metavar="JSON", help="write node data for Model Explorer")
    add("--overwrite", action="store_true", help="replace existing outputs")
    for name, flag in FLAGS.items():
        add(flag, type=float, metavar="X", help=f"fail unless {GATES[name][0]} meets this")


def run(arguments: argparse.Namespace) -> options.Output:
    page, nodes = arguments.html, arguments.model_explorer
    written = [path for path in (page, nodes) if path]
    inputs = [arguments.float, arguments.quantized, *(arguments.data or ())]
    options.check_outputs(written, arguments.overwrite, inputs)
    settings = options.keywords(arguments, "samples", "layer_samples", "logits", "threads")
    comparison = compare(arguments.float, arguments.quantized, arguments.data, **settings)
    if page:
        comparison.save_html(page, arguments.overwrite)
    if nodes:
        comparison.save_model_explorer(nodes, arguments.overwrite)
    missed = list(_missed(comparison.score, arguments))
    output: options.Output
    if arguments.json:
        output = comparison.to_json() | {"missed": missed}
    else:
        notes = (f"Wrote {printable(str(path))}" for path in written)
        output = "\n".join([comparison.summary(arguments.top), *notes])
    if missed:  # The figures are most wanted just when a pipeline fails.
        process.emit(json.dumps(output) if arguments.json else output, sys.stdout)
        raise QuantizerError("; ".join(missed))
    return output


def _missed(score: Score, arguments: argparse.Namespace) -> Iterator[str]:
    gates = {name: limit for name in FLAGS if (limit := getattr(arguments, name)) is not None}
    for name, value in verdict.missed(score, gates):
        (figure, _, lack), flag = GATES[name], FLAGS[name]
        if value is None:
            yield f"{flag} needs {lack}" + "; try --logits" * (figure == "kl")
        else:
            yield f"{figure} is {value:.4g}, which misses {flag} {gates[name]:g}"
