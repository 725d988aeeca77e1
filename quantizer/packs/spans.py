"""Where a model's constants lie in its file, and which of them may lose precision."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tflite_quantizer.ops.constants import find_constants
from tflite_quantizer.ops.operands import check_operands
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.planning.flow import Flow
from tflite_quantizer.planning.reasons import Reason
from tflite_quantizer.planning.weights import find_weights
from tflite_quantizer.planning.wide_values import first_layers, unevenness
from tflite_quantizer.source import open_input
from tflite_quantizer.utils.errors import ModelError
from tflite_quantizer.utils.graph.ir import Model, Tensor
from tflite_quantizer.utils.modelfile.identify import is_container
from tflite_quantizer.utils.modelfile.reader import read_model
from tflite_quantizer.utils.modelfile.schema import type_bits
from tflite_quantizer.utils.system.mapping import Bytes

# Small constants would save too little to pay for a record or for any error. Round figures.
MIN_SPAN_BYTES = 256  # Smaller constants are packed with the graph around them.
MIN_LOSSY_VALUES = 1024  # Smaller weights are kept exactly.


@dataclass(frozen=True, slots=True)
class ByteRange:
    """`size` bytes from `start` on, which hold values of `width` bytes."""

    start: int
    size: int
    name: str = ""
    width: int = 1
    is_lossy: bool = False
    model: int = 0  # Which of a container's models it belongs to.
    unevenness: float = 1.0  # How many times smaller than the rest some values that matter are.

    @property
    def end(self) -> int:
        return self.start + self.size

    def of(self, data: Bytes) -> Bytes:
        return data[self.start : self.end]


def find_spans(data: Bytes, name: str) -> list[ByteRange]:
    """The constants of a model or of a container's, in the order of the file and without overlap.

    This is all that packing knows of the file's format.
    """
    models = list(_models(data, name))
    lossy = {storage for model in models for storage in _lossy_storage(model)}
    layers = (layer for model in models for layer in first_layers(Flow(model)))
    uneven = {weight.constant.storage: unevenness(weight, sizes) for _, weight, sizes in layers}
    spans = {}
    for number, tensor in ((n, t) for n, model in enumerate(models) for t in _stored(model)):
        assert isinstance(tensor.data, np.ndarray)
        start, size = tensor.data.ctypes.data - data.ctypes.data, tensor.data.nbytes
        width = {16: 2, 32: 4, 64: 4}.get(type_bits(tensor.type) or 0, 1)
        width, is_lossy = 1 if size % width else width, id(tensor.data) in lossy
        ratio = uneven.get(id(tensor.data), 1.0)
        spans[id(tensor.data)] = ByteRange(start, size, tensor.name, width, is_lossy, number, ratio)
    ordered = sorted(spans.values(), key=lambda span: span.start)
    return [span for span in _apart(ordered) if span.size >= MIN_SPAN_BYTES]


def _models(data: Bytes, name: str) -> Iterator[Model]:
    """Files beside the input are no part of a pack, so they are not opened."""
    if not is_container(data):
        yield read_model(data, name, check=check_operands)
        return
    for section in open_input(data.data).sections:
        with suppress(ModelError):  # Such a section is kept exactly, as the tokenizer is.
            yield section.source.model


def _stored(model: Model) -> list[Tensor]:
    return [t for t in model.tensors() if t.data is not None]


def _apart(spans: list[ByteRange]) -> Iterator[ByteRange]:
    """Buffers that overlap are left to the bytes between spans, which lose nothing."""
    reached = 0
    for index, span in enumerate(spans, 1):
        if span.start >= reached and (index == len(spans) or span.end <= spans[index].start):
            yield span
        reached = max(reached, span.end)


def _lossy_storage(model: Model) -> set[int]:
    """Identifies the large float32 arrays that serve as weights and as nothing else."""
    stored = _stored(model)
    # What a quantizer left in float32, it left for a reason.
    if any(t.quantization or t.type in ("FLOAT16", "BFLOAT16") for t in stored):
        return set()
    uses = list(_uses(model))
    uses += [(id(t.data), False) for t in stored if not _is_large_float(t)]
    return {key for key, is_weight in uses if is_weight} - {key for key, w in uses if not w}


def _is_large_float(tensor: Tensor) -> bool:
    is_dense = tensor.data is not None and tensor.data.nbytes == 4 * tensor.size
    is_float = tensor.type == "FLOAT32" and not tensor.is_variable
    return is_float and is_dense and tensor.size >= MIN_LOSSY_VALUES


def _uses(model: Model) -> Iterator[tuple[int, bool]]:
    """For each use of a float constant: its storage, and whether it serves as a weight."""
    constants = find_constants(model)
    outputs = (tensor for graph in model.subgraphs for tensor in graph.outputs)
    yield from ((constants[t].storage, False) for t in outputs if t in constants)
    for op in model.ops():
        if op.outputs and op.outputs[0] in constants:  # A change of layout; its users decide.
            continue
        layout = row_of(op).weights
        weights = find_weights(op, layout, constants) if layout else ()
        operands = [] if isinstance(weights, Reason) else [weight.operand for weight in weights]
        for index, tensor in enumerate(op.inputs):
            if tensor and tensor in constants:
                yield constants[tensor].storage, index in operands
