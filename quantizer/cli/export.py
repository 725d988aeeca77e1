"""`tflq export`"""

import argparse
from dataclasses import asdict
from pathlib import Path

from tflite_quantizer.cli import options
from tflite_quantizer.firmware.exporter import export
from tflite_quantizer.utils import text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a .tflite file")
    options.add_output(parser, "the folder to write into", required=True)
    parser.add_argument(
        "--name", help="begins the files' and symbols' names (default: the model's)"
    )


def run(arguments: argparse.Namespace) -> options.Output:
    done = export(
        arguments.model, arguments.output, **options.keywords(arguments, "name", "overwrite")
    )
    if arguments.json:
        return asdict(done) | {"files": list(map(str, done.files))}
    how = "measured" if done.is_measured else "estimated"
    sizes = (
        f"The model takes {done.model_bytes:,} bytes, and its arena {done.arena_bytes:,} ({how})."
    )
    return "\n".join([*(f"Wrote {text.printable(str(path))}" for path in done.files), sizes])
