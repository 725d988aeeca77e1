"""`tflq pack`"""

import argparse
from pathlib import Path

from tflite_quantizer.algorithms.adaquant import DEFAULT_WEIGHT, NOISE_FLOOR_DB
from tflite_quantizer.cli import options
from tflite_quantizer.packs.packer import pack
from tflite_quantizer.packs.report import PackReport, UnpackReport
from tflite_quantizer.utils.text import printable


def add_shared_arguments(parser: argparse.ArgumentParser, output: str) -> None:
    """Add the arguments that `pack` and `unpack` share."""
    options.add_output(parser, output, required=True)
    what = "for an update, the very file on the device: if it came in a pack, the unpacked one"
    parser.add_argument("--base", type=Path, metavar="OLD", help=what)
    options.add_threads(parser)


def describe(arguments: argparse.Namespace, report: PackReport | UnpackReport) -> options.Output:
    if arguments.json:
        return {"output": arguments.output, **report.to_json()}
    return f"Wrote {printable(arguments.output)}: {report.summary()}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add_shared_arguments(parser, "the pack to write")
    add = parser.add_argument
    what = "ADAQUANT's trade-off; a smaller one gives more levels (default: %(default)s)"
    add("--weight", type=float, default=DEFAULT_WEIGHT, metavar="W", help=what)
    what = "the least signal-to-noise ratio of a weight; 6 dB cost a bit (default: %(default)s)"
    add("--noise-floor", type=float, default=NOISE_FLOOR_DB, metavar="DB", help=what)


def run(arguments: argparse.Namespace) -> options.Output:
    settings = options.keywords(arguments, "base", "weight", "noise_floor", "overwrite", "threads")
    return describe(arguments, pack(arguments.model, arguments.output, **settings))
