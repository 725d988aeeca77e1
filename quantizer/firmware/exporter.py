"""Checks a model for TFLite Micro, measures it there, and writes its C files."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tflite_quantizer.comparison.random_inputs import random_calls
from tflite_quantizer.execution.runtime import MicroRunner, Runner, micro_runtime
from tflite_quantizer.execution.sweep import nameless_entry
from tflite_quantizer.firmware import arena
from tflite_quantizer.firmware.c_source import C_TYPES, VELA_OP, Firmware, method
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.passes.verifier import verify_file
from tflite_quantizer.planning.boundaries import variables
from tflite_quantizer.source import ModelLike, open_source
from tflite_quantizer.targets.loading import find_target
from tflite_quantizer.utils.errors import QuantizerError, QuantizerWarning, TargetError, shown
from tflite_quantizer.utils.graph.codes import Array, scale_count
from tflite_quantizer.utils.graph.ends import End, ends
from tflite_quantizer.utils.graph.ir import Model
from tflite_quantizer.utils.modelfile.metadata import OFFLINE_PLAN
from tflite_quantizer.utils.modelfile.writer import lay_out
from tflite_quantizer.utils.system.child import arrays_from_child
from tflite_quantizer.utils.system.files import StrPath, as_path, atomic_texts, check_output
from tflite_quantizer.utils.text import quoted

FIRMWARE_TARGET = "micro"
IDENTIFIER = "[A-Za-z][A-Za-z0-9_]*"
SECONDS = 600  # For one call on the reference kernels.


@dataclass(frozen=True)
class Export:
    files: tuple[Path, ...]
    model_bytes: int
    arena_bytes: int
    is_measured: bool  # Whether the arena's size is from TFLite Micro itself.
    warnings: tuple[str, ...]


def export(
    model: ModelLike, folder: StrPath, *, name: str | None = None, overwrite: bool = False
) -> Export:
    """Write a .tflite model into `folder` as C source for TFLite Micro. `name` begins the names of
    the files and of all that they define. By default it comes from the model's file."""
    source, folder = open_source(model), as_path(folder, "the folder")
    name = _identifier(source.path.stem if source.path else "model") if name is None else name
    if not (isinstance(name, str) and re.fullmatch(IDENTIFIER, name)):
        raise QuantizerError(f"the name must be a letter, then letters, digits or _: {shown(name)}")
    firmware, is_measured, doubts = _prepared(source.model, name)
    files = {folder / file: text for file, text in firmware.files().items()}
    for path in files:
        check_output(path, overwrite, source.paths)
    with atomic_texts(files, overwrite):
        pass
    for doubt in doubts:
        warnings.warn(doubt, QuantizerWarning, stacklevel=2)
    sizes = len(firmware.content), firmware.arena_bytes
    return Export(tuple(files), *sizes, is_measured, tuple(doubts))


def _identifier(stem: str) -> str:
    words = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def _prepared(named: Model, name: str) -> tuple[Firmware, bool, list[str]]:
    verify_file(named, find_target(FIRMWARE_TARGET))
    kept = tuple(entry for entry in named.metadata if entry[0] == OFFLINE_PLAN)
    model = Model(named.subgraphs, metadata=kept)
    content, listed = lay_out(model, has_names=False).to_bytes(), _main_ends(named)
    ops = sorted({op.label: op for op in model.ops()}.values(), key=lambda op: op.label)
    strangers = [op.label for op in ops if not method(op)]
    doubts = [f"the application must register the custom op {quoted(op)}" for op in strangers]
    doubts += _per_channel_matrices(model)
    can_run = not (strangers or any(op.label == VELA_OP for op in ops))
    on_micro = can_run and micro_runtime() is not None
    vector: list[Array] = []
    try:
        vector = _test_vector(model, content, on_micro) if can_run else []
    except ChildProcessError as error:
        if on_micro:
            raise TargetError(f"the model does not run on TFLite Micro: {error}") from None
        doubts.append(f"there is no test vector: {error}")
    if not can_run:
        doubts.append("there is no test vector, since the model's custom ops cannot run here")
    firmware = Firmware(
        name,
        content,
        listed,
        ops,
        len(set(variables(model).values())),
        arena.measured(content, model) if on_micro else arena.estimated(model),
        "Measured on Micro's reference kernels." if on_micro else "Estimated from the shapes.",
        vector,
        "on Micro's reference kernels" if on_micro else "on LiteRT, which may round otherwise",
    )
    return firmware, on_micro, doubts


def _main_ends(model: Model) -> list[End]:
    """Micro calls the first subgraph, and goes by positions. A signature has the better names."""
    names = {(end.side, end.tensor): end.name for end in ends(model)}
    found = ends(Model(model.subgraphs))
    if odd := next((end for end in found if end.tensor.type not in C_TYPES), None):
        what = f"the {odd.side} {quoted(odd.name)} is {odd.tensor.type.lower()}"
        raise TargetError(f"{what}, which TFLite Micro does not take")
    return [replace(end, name=names.get((end.side, end.tensor), end.name)) for end in found]


def _per_channel_matrices(model: Model) -> list[str]:
    if not any(row_of(op).use == "dense" and scale_count(op.required(1)) > 1 for op in model.ops()):
        return []
    return [
        "its dense layers have a scale for each channel, which some vendors' kernels get wrong; "
        "quantize the float model with --target micro"
    ]


def _test_vector(model: Model, content: bytes, on_micro: bool) -> list[Array]:
    (call,), entry = random_calls(model, model, 1), nameless_entry(0, model.subgraphs[0])
    inputs = call.load()

    def run() -> Iterator[Array]:
        yield from (MicroRunner(content, model) if on_micro else Runner(content)).run(entry, inputs)

    return [*inputs, *arrays_from_child(run, SECONDS)]
