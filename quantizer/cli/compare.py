"""`tflq compare`"""

import argparse
from pathlib import Path

from tflite_quantizer.cli import options
from tflite_quantizer.comparison.api import LAYER_SAMPLES, compare
from tflite_quantizer.execution.gates import lacking, missed, read_gates
from tflite_quantizer.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("float", type=Path, metavar="FLOAT", help="the source model")
    add("quantized", type=Path, metavar="QUANTIZED", help="a model made from it, by any tool")
    what = "without any, inputs are random"
    options.add_files(parser, "--data", what)
    what = "compare layers on the first N (default: %(default)s); 0 for outputs only"
    add("--layer-samples", type=int, default=LAYER_SAMPLES, metavar="N", help=what)
    add("--top", type=options.positive, default=5, metavar="N", help="layers to print (default: 5)")
    add("--logits", action="store_const", const=True, help="the outputs are logits")
    options.add_threads(parser)
    add("--html", type=Path, metavar="PAGE", help="write a report")
    add("--model-explorer", type=Path, metavar="JSON", help="write node data for Model Explorer")
    add("--overwrite", action="store_true", help="replace existing outputs")
    options.add_gates(parser)


def run(arguments: argparse.Namespace) -> options.Output:
    gates = read_gates(**options.keywords(arguments, *options.GATE_NAMES))
    page, nodes = arguments.html, arguments.model_explorer
    written = [path for path in (page, nodes) if path]
    inputs = [arguments.float, arguments.quantized, *options.sample_paths(arguments)]
    options.check_outputs(written, arguments.overwrite, inputs)
    settings = options.keywords(arguments, "layer_samples", "logits", "threads")
    settings |= options.reading(arguments)
    comparison = compare(arguments.float, arguments.quantized, arguments.data, **settings)
    if page:
        comparison.save_html(page, arguments.overwrite)
    if nodes:
        comparison.save_model_explorer(nodes, arguments.overwrite)
    lacks = (
        text + "; try --logits" * ("max_kl" in text) for text in lacking(comparison.score, gates)
    )
    failures = [*lacks, *missed(comparison.score, gates)]
    output: options.Output
    if arguments.json:
        output = comparison.to_json() | {"missed": failures}
    else:
        notes = (f"Wrote {printable(str(path))}" for path in written)
        output = "\n".join([comparison.summary(arguments.top), *notes])
    if failures:
        raise options.MissedGatesError("; ".join(failures), output)
    return output
