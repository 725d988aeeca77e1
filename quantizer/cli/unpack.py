"""`tflq unpack`"""

import argparse
from pathlib import Path

from tflite_quantizer.cli import options
from tflite_quantizer.cli.pack import add_shared_arguments, describe
from tflite_quantizer.packs.unpacker import unpack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packed", type=Path, metavar="PACKED", help="a file from `tflq pack`")
    add_shared_arguments(parser, "the model to write")


def run(arguments: argparse.Namespace) -> options.Output:
    settings = options.keywords(arguments, "base", "overwrite", "threads")
    return describe(arguments, unpack(arguments.packed, arguments.output, **settings))
