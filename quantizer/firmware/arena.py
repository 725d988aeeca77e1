"""How much memory TFLite Micro needs for a model."""

from collections.abc import Iterator

import numpy as np

from tflite_quantizer.execution.runtime import MicroRunner, micro_runtime
from tflite_quantizer.ops.table import row_of
from tflite_quantizer.utils.graph.codes import Array, scale_count
from tflite_quantizer.utils.graph.ir import Model, Subgraph, Tensor
from tflite_quantizer.utils.modelfile.schema import type_bits
from tflite_quantizer.utils.system.child import arrays_from_child

ALIGNMENT, SECONDS = 16, 60
# For the scratch buffers of vendors' kernels. A small arena has room already, in what Micro needs
# only while it loads. Round figures.
SPARE, SMALL_BYTES = 1 / 16, 1 << 14
# What the interpreter keeps for itself on a 64-bit host, rounded up: for the model, each tensor,
# each op, and each output channel of an integer layer.
BYTES_FOR_MODEL, BYTES_FOR_TENSOR, BYTES_FOR_OP, BYTES_FOR_CHANNEL = 1536, 40, 224, 8


def aligned(nbytes: float) -> int:
    return -(-int(nbytes) // ALIGNMENT) * ALIGNMENT


def needed(content: bytes, model: Model) -> int:
    can_run = micro_runtime() is not None and not any(op.custom_code for op in model.ops())
    return measured(content, model) if can_run else estimated(model)


def measured(content: bytes, model: Model) -> int:
    """The least in which the model loads, and a little more. Too small an arena crashes Micro."""

    def suffices(size: int) -> bool:
        def load() -> Iterator[Array]:
            MicroRunner(content, model, size)
            yield np.zeros(0)

        try:
            return bool(list(arrays_from_child(load, SECONDS)))
        except ChildProcessError:
            return False

    low, high = 0, estimated(model)
    while not suffices(high) and high < 1 << 30:
        low, high = high, 2 * high
    while high - low > max(ALIGNMENT, high // 256):
        middle = aligned((low + high) // 2)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return aligned(high + SPARE * max(high - SMALL_BYTES, 0))


def estimated(model: Model) -> int:
    """From the shapes, for where Micro is not installed or cannot run the model."""
    ops, tensors = list(model.ops()), list(model.tensors())
    filters = (
        op.required(1) for op in ops if row_of(op).is_convolution or row_of(op).use == "dense"
    )
    channels = sum(map(scale_count, filters))
    kept = sum(_nbytes(tensor) for tensor in tensors if tensor.is_variable)
    kept += sum(_nbytes(op.outputs[0]) for op in ops if op.kind == "READ_VARIABLE")
    kept += BYTES_FOR_MODEL + BYTES_FOR_TENSOR * len(tensors) + BYTES_FOR_OP * len(ops)
    total = kept + BYTES_FOR_CHANNEL * channels + sum(map(_peak, model.subgraphs))
    return aligned(total * (1 + SPARE))


def _nbytes(tensor: Tensor) -> int:
    return aligned(tensor.size * (type_bits(tensor.type) or 8) / 8)


def _peak(graph: Subgraph) -> int:
    """As Micro plans it: the largest buffer first, each at the lowest offset that is free."""
    lives = dict.fromkeys(graph.inputs, (0, 0))
    scratch = []
    for at, op in enumerate(graph.ops):
        for tensor in (*op.operands, *op.outputs):
            if tensor.data is None and not tensor.is_variable:
                lives[tensor] = lives.get(tensor, (at,))[0], at
        row = row_of(op)
        if row.sums or row.use in ("transposed", "recurrent"):  # They sum in a wider buffer.
            scratch.append((4 * _nbytes(op.outputs[0]), at, at))
    lives |= {tensor: (lives.get(tensor, (0,))[0], len(graph.ops)) for tensor in graph.outputs}
    placed: list[tuple[int, int, int, int]] = []
    buffers = [(_nbytes(tensor), *life) for tensor, life in lives.items()]
    for size, first, last in sorted(buffers + scratch, reverse=True):
        offset = 0
        beside = ((a, b) for a, b, born, dies in placed if born <= last and first <= dies)
        for start, end in sorted(beside):
            if start - offset < size:
                offset = max(offset, end)
        placed.append((offset, offset + size, first, last))
    return max((end for _, end, _, _ in placed), default=0)
