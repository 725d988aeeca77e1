"""`tflq pack`"""

import argparse
from pathlib import Path

from tflite_quantizer.algorithms.adaquant import DEFAULT_WEIGHT, NOISE_FLOOR_DB
from tflite_quantizer.cli import options
from tflite_quantizer.packs.packer import pack
from tflite_quantizer.packs.report import PackReport, UnpackReport
from tflite_quantizer.utils.text import printable


def add_shared_arguments(parser: argparse.ArgumentParser, output: str) -> None:
    """Those that `unpack` has too."""
    options.add_output(parser, output, required=True)
    parser.add_argument(
        "--base",
        type=Path,
        metavar="OLD",
        help="for an update, the very file on the device: if it came in a pack, the unpacked one",
    )
    options.add_threads(parser)


def describe(arguments: argparse.Namespace, report: PackReport | UnpackReport) -> options.Output:
    if arguments.json:
        return {"output": arguments.output, **report.to_json()}
    return f"Wrote {printable(arguments.output)}: {report.summary()}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add_shared_arguments(parser, "the pack to write")
    parser.add_argument(
        "--weight",
        type=float,
        default=DEFAULT_WEIGHT,
        metavar="W",
        help="ADAQUANT's trade-off; a smaller one gives more levels (default: %(default)s)",
    )
    parser.add_argument(
        "--noise-floor",
        type=float,
        default=NOISE_FLOOR_DB,
        metavar="DB",
        help="the least signal-to-noise ratio of a weight; 6 dB cost a bit (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> options.Output:
    report = pack(
        arguments.model,
        arguments.output,
        base=arguments.base,
        weight=arguments.weight,
        noise_floor=arguments.noise_floor,
        overwrite=arguments.overwrite,
        threads=arguments.threads,
    )
    return describe(arguments, report)
