"""Runs a command line. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import json
import sys
import warnings
from collections.abc import Sequence

from absl.flags import argparse_flags

from tflite_quantizer.cli import process
from tflite_quantizer.utils.errors import QuantizerError, QuantizerWarning, unknown
from tflite_quantizer.utils.system.progress import Progress
from tflite_quantizer.version import VERSION

COMMANDS = {
    "quantize": "quantize a model by a recipe",
    "auto": "find the best model of a size, or the smallest of a quality",
    "calibrate": "save the statistics of a model on sample inputs, or merge saved ones",
    "compare": "show what quantization did to the outputs, and which layers hurt",
    "inspect": "list a model's ops and scopes, or what a recipe would do to them",
    "recipes": "list the named recipes, or print one",
    "targets": "list the targets, or print one's profile",
    "export": "write a model as C source for firmware",
    "pack": "make a small download of a model, or of an update to one",
    "unpack": "turn a pack back into a model",
}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    class Parser(argparse_flags.ArgumentParser):  # type: ignore[misc]
        def error(self, message: str) -> None:
            if "--json" in argv:
                process.emit(process.error_object("UsageError", message), sys.stdout)
            super().error(message)

    parser = Parser(
        prog="tflq",
        description="Post-training quantization for TFLite/LiteRT models.",
        inherited_absl_flags=None,
    )
    parser.add_argument("--version", action="version", version=f"tflq {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        parser.error(unknown("command", argv[0], COMMANDS))
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose.capitalize()}.", inherited_absl_flags=None
        )
        if name in argv[:1]:  # The others' imports would only slow the start.
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print one JSON object")
            command.add_argument("-v", "--verbose", action="store_true", help="log each step")
            command.set_defaults(run=module.run)
    # argparse would take this value for an option. With a space ahead, it does not.
    words = [" -1..1" if word == "-1..1" else word for word in argv]
    arguments: argparse.Namespace = parser.parse_args(words or ["--help"])
    return arguments


def run(argv: Sequence[str], owns_process: bool = False) -> int:
    arguments = _parse(argv)
    if owns_process:
        process.end_imports()
    if arguments.verbose:
        process.start_log()
    try:
        with warnings.catch_warnings(), Progress():
            warnings.simplefilter("always", QuantizerWarning)
            warnings.showwarning = lambda message, *_, **__: process.tell("warning", message)
            output = arguments.run(arguments)
        process.emit(json.dumps(output, allow_nan=False) if arguments.json else output, sys.stdout)
    except QuantizerError as error:
        output = getattr(error, "output", None)
        return process.fail(type(error).__name__, error, arguments.json, output)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        return process.fail("OSError", cause, arguments.json)
    except MemoryError:
        cause = "there is not enough memory for this model and its inputs"
        return process.fail("MemoryError", cause, arguments.json)
    except KeyboardInterrupt:
        process.tell("error", "interrupted")
        return 130
    return 0
