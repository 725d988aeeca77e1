"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tflite_quantizer.data.reading import NORMALIZATIONS, RESIZES, ReadingOptions
from tflite_quantizer.execution.gates import GATES, flag
from tflite_quantizer.planning.io import IO_TYPES
from tflite_quantizer.targets.loading import DEFAULT_TARGET, target_names
from tflite_quantizer.utils.errors import QuantizerError
from tflite_quantizer.utils.system.files import StrPath, check_output

Output = str | dict[str, Any]
"""What a command returns: text, or under --json an object."""

GATE_NAMES = [name for name in GATES if name != "min_metric"]  # That one takes a function.


class MissedGatesError(QuantizerError):
    """The figures are most wanted just when a pipeline fails, so they are still printed."""

    def __init__(self, message: str, output: Output) -> None:
        super().__init__(message)
        self.output = output


def positive(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a positive whole number")
    return int(word)


def keywords(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The named arguments, for an API function whose keywords have the same names."""
    return {name: getattr(arguments, name) for name in names}


def add_files(parser: argparse.ArgumentParser, flag: str, what: str, **settings: Any) -> None:
    """An argument for samples, and those that say how to read them."""
    add = parser.add_argument_group("samples").add_argument
    kinds = "photos, WAV, CSV, text, chat JSONL, .npz or .npy, or a folder of such"
    add(flag, nargs="+", action="extend", metavar="FILE", help=f"{kinds}; {what}", **settings)
    add("--samples", type=positive, metavar="N", help="use only N of them")
    what = f"for photos: {', '.join(NORMALIZATIONS)}, or MEAN/DEVIATION (default: the metadata's)"
    add("--normalize", metavar="HOW", help=what)
    add(
        "--resize", choices=RESIZES, help=f"how photos get the input's size (default: {RESIZES[0]})"
    )
    add("--bgr", action="store_true", help="the model takes blue, green and red, in that order")
    add("--sample-rate", type=positive, metavar="HZ", help="that the model takes sound at")
    add("--labels", metavar="NAME", help="the array or column that holds labels")
    add("--tokenizer", metavar="PATH", help="for a model without one: a file or a checkpoint")
    what = "an output and the inputs that it is fed back to; repeat it for each state"
    add("--tie", nargs="+", action="append", default=[], metavar="SIGNATURE/NAME", help=what)


def reading(arguments: argparse.Namespace) -> dict[str, Any]:
    return keywords(arguments, "samples", "tie", *ReadingOptions.__annotations__)


def sample_paths(arguments: argparse.Namespace) -> list[StrPath]:
    """What the samples are read from, which no output may replace."""
    files = vars(arguments).get("calibration") or vars(arguments).get("data") or ()
    return [*files, *filter(None, [arguments.tokenizer])]


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a .tflite, .litertlm or .task file"
    )


def add_output(parser: argparse.ArgumentParser, what: str, required: bool = False) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", required=required, help=what)
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="default: up to 4")


def add_recipe(parser: argparse.ArgumentParser, default: str | None) -> None:
    add = parser.add_argument
    what = "int8, int4, another name from `tflq recipes`, or a JSON file"
    what += f" (default: {default})" * bool(default)
    add("--recipe", metavar="NAME|FILE", help=what)
    add("--algorithm", metavar="KEY", help="replace the weight algorithm of every rule")
    what = "follow the recipe even where that costs accuracy, speed or size"
    add("--exact", action="store_true", help=what)


def add_target(parser: argparse.ArgumentParser) -> None:
    what = f"where it will run: {', '.join(target_names())}, or a profile (default: %(default)s)"
    parser.add_argument("--target", default=DEFAULT_TARGET, metavar="NAME|FILE", help=what)


def add_io(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs and outputs").add_argument
    what = f"their type: {', '.join(IO_TYPES)} (default: integer for NPUs and micro, else float32)"
    add("--io", metavar="TYPE", help=what)
    add("--input-type", metavar="TYPE", help="that of the inputs alone")
    add("--output-type", metavar="TYPE", help="that of the outputs alone")
    what = "fix the grid of an integer input, such as 1/255,-128; repeat it for each name"
    add("--input-scale", type=_grid, action="append", metavar="[NAME=]SCALE,ZERO", help=what)


def _grid(word: str) -> tuple[str | None, tuple[float, float]]:
    name, _, numbers = word.rpartition("=")
    try:
        scale, zero_point = numbers.split(",")
        above, _, below = scale.partition("/")
        return name or None, (float(above) / float(below or 1), float(zero_point))
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(
            f"{word!r} is not like 0.5,-128 or image=1/255,0"
        ) from None


def io_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    grids = dict(arguments.input_scale or ())
    return keywords(arguments, "io", "input_type", "output_type") | {"input_scale": grids}


def add_calibration(parser: argparse.ArgumentParser, required: bool = False) -> None:
    what = "or a recording, or statistics from `tflq calibrate`"
    add_files(parser, "--calibration", what, required=required)


def add_gates(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("gates", "limits that the worst output must meet")
    for name in GATE_NAMES:
        group.add_argument(
            flag(name), type=float, metavar="X", help=f"fail unless {GATES[name][0]} meets this"
        )


def output_path(given: str | None, model: Path, tag: str) -> Path:
    """The file that was named, or one named after the model: in a given folder, or beside it."""
    name = f"{model.stem}_{tag}{model.suffix}"
    if given is None:
        return model.with_name(name)
    is_folder = given.endswith(("/", "\\")) or Path(given).is_dir()
    return Path(given, name) if is_folder else Path(given)


def check_outputs(paths: Sequence[Path], overwrite: bool, inputs: Sequence[StrPath]) -> None:
    """Fail on a bad output path before the slow work starts."""
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise QuantizerError("two outputs name the same file; give each its own")
    for path in paths:
        check_output(path, overwrite, inputs)
